"""Loads a worker: its kernels, its part of the weights, and the size of its KV cache."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from dovetail_engine.cache import sizing
from dovetail_engine.cache.capacity import GIB, Capacity
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.lora import LoraLimits
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.mtp import MTP_MARK
from dovetail_engine.layers.weights import TensorSource, WeightLoader
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.loader.lora.experts import highest_expert_rank
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY, ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.sampling.host.paths import SamplerPool
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.device import choose_device, choose_dtype
from dovetail_engine.worker.pooler import Pooler
from dovetail_engine.worker.sampler import Sampler
from dovetail_engine.worker.worker import LoadedDraft, Worker
from dovetail_kernels.backends import interpreting, new_kernels
from dovetail_kernels.interface import Kernels

_SCREENED_WEIGHTS = 1 << 24  # A smaller head is read in less time than screening it takes.


@dataclass(frozen=True)
class ModelSource:
    """A model that is ready to be loaded. Loading uses it up, so each worker needs its own."""

    model: Model
    weights: TensorSource
    vocabulary: Vocabulary
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    draft: "ModelSource | None" = None
    """A small model that drafts for this one. The first stage loads it."""

    @classmethod
    def open(cls, checkpoint: Checkpoint, options: EngineOptions) -> Self:
        choose_device(options)  # A missing GPU is reported before the weights are downloaded.
        weights = checkpoint.open_weights(options.quantize)
        vocabulary = checkpoint.tokenizer.vocabulary
        return cls(checkpoint.new_model(), weights, vocabulary, checkpoint.sampling_defaults)


def load_worker(
    source: ModelSource, options: EngineOptions, stage: int, pool: SamplerPool | None
) -> tuple[Worker, Capacity]:
    """A worker with its weights but no pages yet, and the capacity that it has room for."""
    model = source.model
    device = choose_device(options)
    kernels = new_kernels(device, options.threads or 1, options.batch_invariant, options.precision)
    interpreted = device.type == "cpu" and interpreting()
    dtype = choose_dtype(options, model.config.dtype, interpreted)
    if isinstance(model, CausalLM):
        mtp = model.mtp if _drafts_with_mtp(model, source.weights, options) else None
        screened = not model.pooling and _wants_screen(model, options, kernels)
        model = replace(model, mtp=mtp, screened=screened)
    layer_range = model.stage(stage, options.stages)
    layout = CacheLayout(model.cache_specs)
    limits = _lora_limits(model, options)
    lora_bytes = (
        sum(lora.num_weights(limits) for lora in model.adaptable(layer_range)) * dtype.itemsize
    )
    needs = sizing.MemoryNeeds(
        model.weight_bytes(layer_range, source.weights, dtype) + lora_bytes,
        layout.token_bytes(model.caches_of(layer_range), kernels.attention, dtype),
        layout.state_bytes(model.caches_of(layer_range)),
    )
    wanted = sizing.wanted_capacity(
        model.config.max_positions, layout, options, kernels, model.window, model.bidirectional
    )
    wanted = replace(
        wanted,
        short_window=model.short_window(wanted.max_model_len),
        expert_lora_rank=limits.expert_rank,
    )
    memory = sizing.measure_memory(device)
    draft = None
    if source.draft:
        small, capacity, cache_bytes = _load_draft(source.draft, options, kernels, dtype, wanted)
        draft = LoadedDraft(small, capacity, source.vocabulary.size)
        memory = memory._replace(free=sizing.measure_memory(device).free - cache_bytes)
    sizing.check_fit(needs, options, memory.free)

    with explaining_out_of_memory():
        model.load(layer_range, _loader(source, kernels, dtype, wanted))
        for lora in model.adaptable(layer_range):
            lora.allocate(kernels, limits, dtype)
        sampler: Sampler | Pooler | None = None
        if layer_range.last and isinstance(model, CausalLM) and not model.pooling:
            vocabulary = source.vocabulary
            sampler = Sampler(
                kernels, model, vocabulary.size, wanted, options, pool, vocabulary.bans.always
            )
        elif layer_range.last:
            sampler = Pooler(kernels, model, dtype, wanted)
        worker = Worker(model, kernels, dtype, sampler, warms_up=not interpreted, draft=draft)
        if options.kv_cache_gb is not None:
            kv_bytes = int(options.kv_cache_gb * GIB)
        elif device.type == "cuda":
            kv_bytes = sizing.gpu_cache_bytes(wanted, needs, options, memory, worker.dry_run)
        else:
            kv_bytes = sizing.cpu_cache_bytes(wanted, needs, options, memory.free)
    return worker, wanted.within(
        kv_bytes,
        needs.token_bytes,
        length_is_explicit=options.max_model_len is not None,
        state_bytes=needs.state_bytes,
        memory_varies=options.kv_cache_gb is None,
    )


def _loader(
    source: ModelSource, kernels: Kernels, dtype: torch.dtype, capacity: Capacity
) -> WeightLoader:
    positions = capacity.max_model_len
    return WeightLoader(source.weights, kernels, dtype, positions, capacity.short_window)


def _wants_screen(model: CausalLM, options: EngineOptions, kernels: Kernels) -> bool:
    if options.screened_head is not None:
        return options.screened_head
    worthwhile = model.head_weights >= _SCREENED_WEIGHTS and not options.all_on_host
    return worthwhile and kernels.sampling.screen_pays


def _lora_limits(model: Model, options: EngineOptions) -> LoraLimits:
    """At `max_lora_rank`, slots for every expert could outweigh the model itself.

    So they are sized for the adapters that are there now, and most servers need none.
    """
    if not options.has_lora:
        return LoraLimits(slots=0, rank=0)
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
) -> tuple[CausalLM, Capacity, int]:
    """The model with its weights, its capacity, and the bytes that its cache is going to take.

    That cache is small, because drafts pay only while few sequences are running.
    """
    model = source.model
    free = sizing.measure_memory(kernels.device).free
    assert isinstance(model, CausalLM)
    model = replace(model, mtp=None)
    layer_range = model.stage(0, 1)
    layout = CacheLayout(model.cache_specs)
    sizes = (
        layout.token_bytes(layer_range.layers, kernels.attention, dtype),
        layout.state_bytes(layer_range.layers),
    )
    needs = sizing.MemoryNeeds(model.weight_bytes(layer_range, source.weights, dtype), *sizes)
    sizing.check_fit(needs, options, free)
    capacity = sizing.draft_capacity(main, model.config.max_positions, layout, needs, free)
    capacity = replace(capacity, short_window=model.short_window(capacity.max_model_len))
    with explaining_out_of_memory():
        model.load(layer_range, _loader(source, kernels, dtype, capacity))
    return model, capacity, needs.cache_bytes(capacity)


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(OUT_OF_DEVICE_MEMORY) from error
