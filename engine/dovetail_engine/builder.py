"""Building an engine: choosing its kernels, loading its weights, sizing it and warming it up."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from dovetail_engine import machine
from dovetail_engine.cache import sizing
from dovetail_engine.cache.capacity import GIB, Capacity
from dovetail_engine.core.engine import Engine
from dovetail_engine.executor.pipeline import LaterStages
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.safetensors import TensorSource
from dovetail_engine.models.config import ModelConfig
from dovetail_engine.models.decoder import Decoder
from dovetail_engine.models.layer_range import LayerRange
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY, ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.sampling.host.sampler import SamplerPool
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.sampler import Sampler
from dovetail_engine.worker.worker import Worker
from dovetail_kernels.backends import interpreting, new_kernels


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    weights: TensorSource
    vocabulary: Vocabulary
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, checkpoint: Checkpoint, options: EngineOptions) -> Self:
        choose_device(options)  # A missing GPU is reported before the weights are downloaded.
        weights = checkpoint.open_weights(options.quantize)
        vocabulary = checkpoint.tokenizer.vocabulary
        return cls(checkpoint.config, weights, vocabulary, checkpoint.sampling_defaults)


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    later: LaterStages | None = None,
) -> Engine:
    return build_engine(Model.open(checkpoint, options), options, metrics, pool, later)


def build_engine(
    model: Model,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    later: LaterStages | None = None,
) -> Engine:
    if options.stages > 1 and later is None:
        raise ModelError("More than one stage needs Ray's actors. Use the server.")
    options = replace(options, threads=options.threads or machine.available_cores())
    stage, capacity = load_stage(model, options, 0, pool)
    if later:
        # A page has the same number in every stage, so all have as many as the poorest.
        capacities = [capacity, *later.affordable()]
        if len({each.page_size for each in capacities}) > 1:
            raise ModelError("The stages' machines have processors of different vector widths.")
        capacity = min(capacities, key=lambda each: each.pages)
        later.start(capacity)
    with _naming_exhaustion():
        stage.start(capacity)
    metrics, defaults = metrics or EngineMetrics(), model.sampling_defaults
    return Engine(stage, later, capacity, model.vocabulary, defaults, options, metrics)


def load_stage(
    model: Model, options: EngineOptions, index: int, pool: SamplerPool | None
) -> tuple[Worker, Capacity]:
    """A stage with its weights but no pages yet, and what it has room for."""
    device = choose_device(options)
    kernels = new_kernels(device, options.threads or 1)
    interpreted = device.type == "cpu" and interpreting()
    config = replace(model.config, dtype=choose_dtype(options, model.config.dtype, interpreted))
    share = LayerRange.of_stage(config, index, options.stages)
    needs = sizing.Needs(share.weight_bytes(model.weights, config), share.token_bytes(config))
    wanted, free = sizing.wanted_capacity(config, options, kernels), sizing.free_memory(device)
    sizing.check_fit(needs, options, free)

    with _naming_exhaustion():
        decoder = Decoder(config, share, model.weights, kernels, wanted.max_model_len)
        share.check_all_taken(model.weights)
        head, size = decoder.head, model.vocabulary.size
        tail = Sampler(kernels, head, size, wanted, options, pool) if head else None
        stage = Worker(decoder, tail, warms_up=not interpreted)
        if options.kv_cache_gb is not None:
            kv_bytes = int(options.kv_cache_gb * GIB)
        elif device.type == "cuda":
            kv_bytes = sizing.card_cache_bytes(wanted, needs, options, free, stage.rehearse)
        else:
            kv_bytes = sizing.host_cache_bytes(wanted, needs, options, free)
    return stage, wanted.within(kv_bytes, needs.token_bytes, options.max_model_len is not None)


def choose_dtype(options: EngineOptions, stored: torch.dtype, interpreted: bool) -> torch.dtype:
    dtype = stored if options.dtype == "auto" else getattr(torch, options.dtype)
    # Triton's interpreter multiplies bf16 wrongly.
    return torch.float32 if interpreted and dtype == torch.bfloat16 else dtype


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = "no card or driver is visible" if torch.version.cuda else "it is a CPU-only build"
        raise ModelError(
            f"The device is cuda, but torch {torch.__version__} finds no GPU: {reason} "
            f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}). "
            "Set device=cpu to run on the processor."
        )
    if torch.cuda.get_device_capability() < (8, 0):
        raise ModelError(f"{torch.cuda.get_device_name()} is too old: sm_80 or later is needed.")
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def _naming_exhaustion() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(OUT_OF_DEVICE_MEMORY) from error
