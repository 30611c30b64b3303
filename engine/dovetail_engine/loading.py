"""Building an engine: choosing its kernels, sizing it for the machine, and warming it up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from dovetail_engine import machine
from dovetail_engine.decoding.tail import Tail
from dovetail_engine.engine import Engine
from dovetail_engine.errors import ModelError
from dovetail_engine.metrics import EngineMetrics
from dovetail_engine.model.checkpoint import Checkpoint
from dovetail_engine.model.config import ModelConfig
from dovetail_engine.model.decoder import Decoder
from dovetail_engine.model.runner import ModelRunner
from dovetail_engine.model.weights import Safetensors, TensorSource
from dovetail_engine.options import EngineOptions
from dovetail_engine.request import Request, SamplingParams
from dovetail_engine.scheduling.capacity import GIB, Capacity
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_kernels.cpu.backend import CpuKernels
from dovetail_kernels.interface import Kernels


def load_engine(
    checkpoint: Checkpoint, options: EngineOptions, metrics: EngineMetrics | None = None
) -> Engine:
    weights = Safetensors(checkpoint.files.fetch_weights())
    vocabulary, defaults = checkpoint.tokenizer.vocabulary, checkpoint.sampling_defaults
    engine = build_engine(checkpoint.config, weights, vocabulary, options, defaults, metrics)
    weights.check_all_taken()
    return engine


def build_engine(
    config: ModelConfig,
    weights: TensorSource,
    vocabulary: Vocabulary,
    options: EngineOptions,
    sampling_defaults: Mapping[str, Any] | None = None,
    metrics: EngineMetrics | None = None,
) -> Engine:
    if options.dtype != "auto":
        config = replace(config, dtype=getattr(torch, options.dtype))
    kernels = _choose_kernels(options)
    capacity = _fit_host_memory(_wanted_capacity(config, options, kernels), config, options)
    decoder = Decoder(config, weights, kernels, capacity.max_model_len)
    runner = ModelRunner(decoder, capacity)

    def assemble(metrics: EngineMetrics) -> Engine:
        tail = Tail(kernels, decoder.head, vocabulary.size, capacity.max_batch_size, metrics)
        return Engine(runner, tail, capacity, vocabulary, sampling_defaults or {}, metrics)

    _warm_up(assemble(EngineMetrics()))
    return assemble(metrics or EngineMetrics())


def _choose_kernels(options: EngineOptions) -> Kernels:
    if options.device == "cuda":
        raise ModelError("device=cuda is not supported.")
    return CpuKernels(options.threads or machine.available_cores())


def _wanted_capacity(config: ModelConfig, options: EngineOptions, kernels: Kernels) -> Capacity:
    if (options.max_model_len or 0) > config.max_positions:
        raise ModelError(
            f"max_model_len is {options.max_model_len}, but this model has only "
            f"{config.max_positions} positions."
        )
    return Capacity(
        max_model_len=options.max_model_len or config.max_positions,
        max_batch_size=options.max_batch_size or 32,
        max_batch_tokens=options.max_batch_tokens or 288,
        page_size=kernels.page_size,
    )


def _fit_host_memory(wanted: Capacity, config: ModelConfig, options: EngineOptions) -> Capacity:
    available, weights = machine.available_memory(), config.parameters * config.dtype.itemsize
    token_bytes = config.kv_values_per_token * config.dtype.itemsize
    kv_bytes = int((options.kv_cache_gb or 0) * GIB)
    if weights + kv_bytes > available:
        cache = f" and kv_cache_gb is {options.kv_cache_gb:g}" if kv_bytes else ""
        raise ModelError(
            f"Not enough memory: the weights take {weights / GIB:.1f} GiB{cache}, "
            f"but only {available / GIB:.1f} GiB is available."
        )
    if options.kv_cache_gb is None:
        slots = wanted.max_batch_size * wanted.pages_for(wanted.max_model_len) * wanted.page_size
        kv_bytes = min(slots * token_bytes, (available - weights) // 2 // options.max_replicas)
    return wanted.within(kv_bytes, token_bytes, options.max_model_len is not None)


def _warm_up(engine: Engine) -> None:
    """Run each kernel once, so that no request waits for the compiler."""
    sequence, _ = engine.prepare(Request("warm-up", 0, [0], SamplingParams(max_tokens=1), seed=0))
    engine.add([sequence])
    while engine.load:
        engine.step()
