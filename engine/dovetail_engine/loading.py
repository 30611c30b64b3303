"""Building an engine: choosing its kernels, loading its weights, sizing it and warming it up."""

import os
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from dovetail_engine import machine, sizing
from dovetail_engine.decoding.host import SamplerPool
from dovetail_engine.decoding.tail import Tail
from dovetail_engine.engine import Engine
from dovetail_engine.errors import OUT_OF_DEVICE_MEMORY, ModelError
from dovetail_engine.metrics import EngineMetrics
from dovetail_engine.model.checkpoint import Checkpoint
from dovetail_engine.model.config import ModelConfig
from dovetail_engine.model.decoder import Decoder
from dovetail_engine.model.runner import Chunk, ModelRunner
from dovetail_engine.model.weights import TensorSource
from dovetail_engine.options import EngineOptions
from dovetail_engine.scheduling.capacity import GIB, Capacity
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_kernels.backends import interpreting, new_kernels


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    weights: TensorSource
    vocabulary: Vocabulary
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
) -> Engine:
    choose_device(options)  # A missing GPU is reported before the weights are downloaded.
    weights = checkpoint.open_weights(options.quantize)
    vocabulary, defaults = checkpoint.tokenizer.vocabulary, checkpoint.sampling_defaults
    model = Model(checkpoint.config, weights, vocabulary, defaults)
    return build_engine(model, options, metrics, pool)


def build_engine(
    model: Model,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
) -> Engine:
    try:
        return _build(model, options, metrics or EngineMetrics(), pool)
    except torch.OutOfMemoryError as error:
        raise ModelError(OUT_OF_DEVICE_MEMORY) from error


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


def _build(
    model: Model, options: EngineOptions, metrics: EngineMetrics, pool: SamplerPool | None
) -> Engine:
    device = choose_device(options)
    options = replace(options, threads=options.threads or machine.available_cores())
    kernels = new_kernels(device, options.threads or 1)
    interpreted = device.type == "cpu" and interpreting()
    dtype = model.config.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    if interpreted and dtype == torch.bfloat16:
        dtype = torch.float32  # Triton's interpreter multiplies bf16 wrongly.
    config = replace(model.config, dtype=dtype)

    wanted, free = sizing.wanted_capacity(config, options, kernels), sizing.free_memory(device)
    sizing.check_fit(config, options, free)
    decoder = Decoder(config, model.weights, kernels, wanted.max_model_len)
    model.weights.check_all_taken()
    tail = Tail(kernels, decoder.head, model.vocabulary.size, wanted, options, metrics, pool)

    def rehearse(capacity: Capacity, rows: int) -> ModelRunner:
        """Run each kernel, so that no request waits for the compiler."""
        runner = ModelRunner(decoder, capacity)
        if not interpreted:
            pages = array("i", range(capacity.pages_for(rows)))
            tail.warm_up(runner.forward([Chunk([0] * rows, 0, pages)]))
        return runner

    rows = min(wanted.max_batch_tokens, wanted.max_model_len)
    if options.kv_cache_gb is not None:
        kv_bytes = int(options.kv_cache_gb * GIB)
    elif device.type == "cuda":
        kv_bytes = sizing.card_cache_bytes(
            wanted, config, options, free, lambda small: rehearse(small, rows)
        )
    else:
        kv_bytes = sizing.host_cache_bytes(wanted, config, options, free)
    capacity = wanted.within(kv_bytes, config.kv_bytes_per_token, options.max_model_len is not None)
    runner = rehearse(capacity, min(rows, 2))
    return Engine(
        runner, tail, capacity, model.vocabulary, model.sampling_defaults, options, metrics
    )
