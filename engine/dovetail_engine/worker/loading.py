"""Loads a worker: it chooses kernels, reads a stage's weights, and sizes the KV cache."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from dovetail_engine import machine
from dovetail_engine.cache import sizing
from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.layer_range import LayerRange
from dovetail_engine.layers.lora import LoraLimits
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.mtp import MTP_MARK
from dovetail_engine.layers.share import Share
from dovetail_engine.layers.vision.tower import Tower
from dovetail_engine.layers.weights import TensorSource
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.loader.lora.experts import highest_expert_rank
from dovetail_engine.loader.quantisation_config import QuantisationConfig
from dovetail_engine.models.vision.common import Vision
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY, ModelError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.ranks import numa
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.sampling.host.paths import SamplerPool
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.device import (
    choose_device,
    choose_dtype,
    device_parts,
    uses_host_memory,
)
from dovetail_engine.worker.pooler import Pooler
from dovetail_engine.worker.sampler import Sampler
from dovetail_engine.worker.tower_runner import feature_rows
from dovetail_engine.worker.updating import LoadedTower, LoadedWeights
from dovetail_engine.worker.worker import LoadedDraft, ModelShard, Worker
from dovetail_kernels.backends import new_kernels
from dovetail_kernels.interface import Kernels

log = logging.getLogger(__name__)

_NO_LORA = LoraLimits(slots=0, rank=0)
_SCREENED_WEIGHTS = 1 << 24  # A smaller head is read in less time than screening it takes.


@dataclass(frozen=True)
class ModelSource:
    """A model that is ready to be loaded. Loading uses it up, so each worker needs its own."""

    model: Model
    weights: TensorSource
    vocabulary: Vocabulary
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    draft: "ModelSource | None" = None
    """A small model that drafts for this one. The first rank of the first stage loads it whole."""
    quantisation: QuantisationConfig | None = None
    """That of its safetensors files, and so of any that update it."""
    vision: Vision | None = None
    tower_weights: TensorSource | None = None
    """It has these if it has `vision`. The first rank of the first stage loads them whole."""

    @classmethod
    def open(cls, checkpoint: Checkpoint, options: EngineOptions) -> Self:
        choose_device(options)  # A missing GPU is reported before the weights are downloaded.
        checkpoint.check_ranks(options.tensor_parallel_size)
        weights = checkpoint.open_weights(options.quantize)
        vocabulary = checkpoint.tokenizer.vocabulary
        files = checkpoint.files
        tower_weights = None if options.language_model_only else checkpoint.open_tower()
        return cls(
            checkpoint.new_model(),
            weights,
            vocabulary,
            checkpoint.sampling_defaults,
            quantisation=files.quantisation if isinstance(files, ModelFiles) else None,
            vision=None if tower_weights is None else checkpoint.vision,
            tower_weights=tower_weights,
        )


@dataclass(frozen=True)
class _LoadPlan:
    """Which layers of a model go on a device, and in what form."""

    model: Model
    layer_range: LayerRange
    weights: TensorSource
    kernels: Kernels
    dtype: torch.dtype
    lora_limits: LoraLimits

    @functools.cached_property
    def layout(self) -> CacheLayout:
        return CacheLayout(self.model.cache_specs)

    def memory_needs(self) -> sizing.MemoryNeeds:
        loras = self.model.adaptable(self.layer_range)
        lora_bytes = sum(lora.num_weights(self.lora_limits) for lora in loras) * self.dtype.itemsize
        weight_bytes = self.model.weight_bytes(self.layer_range, self.weights, self.dtype)
        caches = self.model.caches_of(self.layer_range)
        return sizing.MemoryNeeds(
            weight_bytes=weight_bytes + lora_bytes,
            token_bytes=self.layout.token_bytes(caches, self.kernels.attention, self.dtype),
            state_bytes=self.layout.state_bytes(caches),
        )

    def load(self, capacity: Capacity) -> LoadedWeights:
        loaded = LoadedWeights(
            self.model, self.layer_range, self.weights, self.kernels, self.dtype, capacity
        )
        for lora in self.model.adaptable(self.layer_range):
            lora.allocate(self.kernels, self.lora_limits, self.dtype)
        return loaded


@dataclass(frozen=True)
class _TowerPlan:
    tower: Tower
    weights: TensorSource
    kernels: Kernels
    dtype: torch.dtype
    lora_limits: LoraLimits

    def added_to(self, needs: sizing.MemoryNeeds, capacity: Capacity) -> sizing.MemoryNeeds:
        assert capacity.images is not None
        lora_weights = sum(lora.num_weights(self.lora_limits) for lora in self.tower.loras())
        weight_bytes = self.weights.bytes_of("", self.dtype) + lora_weights * self.dtype.itemsize
        activations = self.kernels.runtime.activation_dtype(self.dtype)
        rows = feature_rows(self.tower, activations, capacity.images.longest_run)
        return needs._replace(
            weight_bytes=needs.weight_bytes + weight_bytes,
            feature_bytes=rows * self.tower.config.out_size * activations.itemsize,
        )

    def load(self) -> LoadedTower | None:
        try:
            loaded = LoadedTower(self.tower, self.weights, self.kernels, self.dtype)
        except ModelError as error:
            log.warning("The vision tower cannot be loaded, so only text is served: %s", error)
            return None
        for lora in loaded.tower.loras():
            lora.allocate(self.kernels, self.lora_limits, self.dtype)
        return loaded


def load_shard(
    source: ModelSource,
    options: EngineOptions,
    stage: int,
    pool: SamplerPool | None,
    ranks: RankGroup | None = None,
) -> tuple[ModelShard, Capacity]:
    """One stage's weights on its device, and the capacity that it has room for.

    With `ranks`, all of them call it together, and each loads its share.
    """
    device = choose_device(options)
    if ranks:
        options = _with_own_cores(options, ranks, device)
        ranks.exchange(None)  # The kernels would wait in vain for a rank that has already failed.
    kernels = new_kernels(
        device,
        options.threads or 1,
        options.batch_invariant,
        options.precision,
        options.tuning_dir,
        options.kv_cache_dtype,
        rendezvous=ranks.rendezvous if ranks else None,
    )
    dtype = choose_dtype(options, source.model.config.dtype)
    model = _with_chosen_heads(source, options, kernels)
    limits = _lora_limits(model, options)
    if ranks:
        assert kernels.collectives is not None
        ranks.when_closed(kernels.collectives.abort)
        model.split(Share(ranks.rank, ranks.size))
    plan = _LoadPlan(
        model, model.stage(stage, options.stages), source.weights, kernels, dtype, limits
    )
    needs = plan.memory_needs()
    wanted = sizing.wanted_capacity(
        model.config.max_positions, plan.layout, options, kernels, model.window, model.bidirectional
    )
    wanted = replace(
        wanted,
        short_window=model.short_window(wanted.max_model_len),
        expert_lora_rank=limits.expert_rank,
    )
    if source.vision:
        wanted = wanted.with_images(source.vision.spec)
    tower_plan = None
    if source.vision and source.tower_weights and stage == 0 and (ranks is None or ranks.leads):
        tower_plan = _TowerPlan(source.vision.tower, source.tower_weights, kernels, dtype, limits)
        needs = tower_plan.added_to(needs, wanted)
    memory = sizing.measure_memory(device)
    draft = None
    if source.draft:
        draft = _load_draft(source.draft, options, kernels, dtype, wanted)
        memory = memory._replace(free=sizing.measure_memory(device).free - draft.cache_bytes)
    if ranks:
        # This also holds each rank until all have measured the memory.
        _check_alike(ranks, kernels, device_parts(options, model.config.dtype))
        needs = needs._replace(sharers=ranks.local_size if uses_host_memory(device) else 1)
    sizing.check_fit(needs, options, memory.free)

    with explaining_out_of_memory():
        weights = plan.load(wanted)
        shard = ModelShard(
            model=model,
            weights=weights,
            quantisation=source.quantisation,
            kernels=kernels,
            dtype=dtype,
            options=options,
            vocab_size=source.vocabulary.size,
            sampler=_new_sampler(plan, source.vocabulary, wanted, options, pool, ranks),
            draft=draft,
            ranks=ranks,
            tower=tower_plan.load() if tower_plan else None,
        )
        kv_bytes = sizing.cache_bytes(
            device, wanted, needs, options, memory, dry_run=functools.partial(Worker, shard)
        )
    capacity = wanted.within(
        kv_bytes,
        needs.token_bytes,
        length_is_explicit=options.max_model_len is not None,
        state_bytes=needs.state_bytes,
        memory_varies=options.kv_cache_gb is None,
    )
    return shard, capacity.shared_with(ranks.exchange(capacity)) if ranks else capacity


def start_worker(shard: ModelShard, capacity: Capacity) -> Worker:
    """`capacity` is what all the stages have room for. The first rank passes it on."""
    if shard.ranks and shard.ranks.leads:
        shard.ranks.tell(capacity)
    with explaining_out_of_memory():
        return Worker(shard, capacity)


def _with_own_cores(
    options: EngineOptions, ranks: RankGroup, device: torch.device
) -> EngineOptions:
    """Ranks share out their machine's cores. On a CPU, each also keeps to one NUMA node."""
    places = ranks.local_size * options.stages * options.max_replicas
    cores = max(machine.available_cores() // places, 1)
    if uses_host_memory(device) and ranks.local_size > 1:
        cores = min(cores, numa.pin_to_node(ranks.place, places) or cores)
        ranks.when_closed(numa.unpin)  # The first rank may be a user's own process.
    return replace(options, threads=options.threads or cores)


def _check_alike(ranks: RankGroup, kernels: Kernels, parts: Parts) -> None:
    """The first rank's device stands for them all in the fingerprint."""
    if len(devices := {each["device"] for each in ranks.exchange(parts)}) > 1:
        raise ModelError(
            f"The ranks must have one kind of device, not {' and '.join(sorted(devices))}."
        )
    if len(set(ranks.exchange(kernels.attention.page_size))) > 1:
        raise ModelError("The ranks' machines have processors of different vector widths.")


def _with_chosen_heads(source: ModelSource, options: EngineOptions, kernels: Kernels) -> Model:
    """The model, with a multi-token head and a screen only if those are going to be used."""
    model = source.model
    if not isinstance(model, CausalLM):
        return model
    mtp = model.mtp if _drafts_with_mtp(model, source.weights, options) else None
    screened = not model.pooling and _wants_screen(model, options, kernels)
    return replace(model, mtp=mtp, screened=screened)


def _new_sampler(
    plan: _LoadPlan,
    vocabulary: Vocabulary,
    capacity: Capacity,
    options: EngineOptions,
    pool: SamplerPool | None,
    ranks: RankGroup | None,
) -> Sampler | Pooler | None:
    model = plan.model
    if not plan.layer_range.last or (ranks and not ranks.leads):
        return None
    if model.pooling or not isinstance(model, CausalLM):
        return Pooler(plan.kernels, model, plan.dtype, capacity)
    return Sampler(plan.kernels, model, vocabulary, capacity, options, pool, ranks)


def _wants_screen(model: CausalLM, options: EngineOptions, kernels: Kernels) -> bool:
    if options.screened_head is not None:
        return options.screened_head
    worthwhile = model.head_weights >= _SCREENED_WEIGHTS and not options.all_on_host
    return worthwhile and kernels.sampling.screen_pays


def _lora_limits(model: Model, options: EngineOptions) -> LoraLimits:
    """The experts' adapter slots are sized for the adapters that exist now, and often for none.

    At `max_lora_rank`, slots for every expert could outweigh the model itself.
    """
    if not options.has_lora:
        return _NO_LORA
    experts = max((lora.experts for lora in model.adaptable()), default=0)
    needed = highest_expert_rank(AdapterCatalog(options).sources(), experts) if experts else 0
    return LoraLimits(options.max_loras, options.max_lora_rank, min(needed, options.max_lora_rank))


def _drafts_with_mtp(model: CausalLM, weights: TensorSource, options: EngineOptions) -> bool:
    if model.pooling:
        return False
    has_head = model.mtp is not None and MTP_MARK in weights
    if options.speculation == "mtp" and not has_head:
        raise ModelError(
            "speculation is mtp, but this checkpoint has no multi-token head that Dovetail reads."
        )
    wanted = options.speculation in ("auto", "mtp") and not options.draft_model
    return has_head and wanted and options.stages == 1


def _load_draft(
    source: ModelSource,
    options: EngineOptions,
    kernels: Kernels,
    dtype: torch.dtype,
    main: Capacity,
) -> LoadedDraft:
    """Its cache is small, because drafts pay only while few sequences are running."""
    assert isinstance(source.model, CausalLM)
    model = replace(source.model, mtp=None)
    plan = _LoadPlan(model, model.stage(0, 1), source.weights, kernels, dtype, _NO_LORA)
    needs = plan.memory_needs()
    free = sizing.measure_memory(kernels.device).free
    sizing.check_fit(needs, options, free)
    capacity = sizing.draft_capacity(main, model.config.max_positions, plan.layout, needs, free)
    capacity = replace(capacity, short_window=model.short_window(capacity.max_model_len))
    with explaining_out_of_memory():
        plan.load(capacity)
    return LoadedDraft(model, capacity, needs.cache_bytes(capacity))


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(OUT_OF_DEVICE_MEMORY) from error
