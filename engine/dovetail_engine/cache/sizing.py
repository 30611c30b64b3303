"""Sizing an engine for its machine: the batch, the context window and the KV cache."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from dovetail_engine import machine
from dovetail_engine.cache.capacity import GIB, Capacity
from dovetail_engine.models.config import ModelConfig
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_kernels.interface import Kernels

_BATCH_DEFAULTS = {"cpu": (32, 288), "cuda": (256, 4096)}  # sequences, tokens
_CARD_MARGIN = 256 << 20  # For the allocator's rounding, and kernels that load later.


class Needs(NamedTuple):
    """One stage's memory: for its weights, and for each token in its KV cache."""

    weight_bytes: int
    token_bytes: int


def wanted_capacity(config: ModelConfig, options: EngineOptions, kernels: Kernels) -> Capacity:
    """What the settings ask for, with no pages yet."""
    if (options.max_model_len or 0) > config.max_positions:
        raise ModelError(
            f"max_model_len is {options.max_model_len}, but this model has only "
            f"{config.max_positions} positions."
        )
    sequences, tokens = _BATCH_DEFAULTS[kernels.device.type]
    return Capacity(
        max_model_len=options.max_model_len or config.max_positions,
        max_batch_size=options.max_batch_size or sequences,
        max_batch_tokens=options.max_batch_tokens or tokens,
        page_size=kernels.page_size,
    )


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else machine.available_memory()


def check_fit(needs: Needs, options: EngineOptions, free: int) -> None:
    if needs.weight_bytes + (options.kv_cache_gb or 0) * GIB > free:
        cache = f" and kv_cache_gb is {options.kv_cache_gb:g}" if options.kv_cache_gb else ""
        raise ModelError(
            f"Not enough memory: the weights take {needs.weight_bytes / GIB:.1f} GiB{cache}, "
            f"but only {free / GIB:.1f} GiB is available."
        )


def host_cache_bytes(wanted: Capacity, needs: Needs, options: EngineOptions, free: int) -> int:
    """What a full batch needs, within this stage's share of half the memory."""
    slots = wanted.max_batch_size * wanted.pages_for(wanted.max_model_len) * wanted.page_size
    share = (free - needs.weight_bytes) // 2 // (options.max_replicas * options.stages)
    return min(slots * needs.token_bytes, share)


def card_cache_bytes(
    wanted: Capacity,
    needs: Needs,
    options: EngineOptions,
    free_at_first: int,
    rehearse: Callable[[Capacity, int], object],
) -> int:
    """What is left of `gpu_memory_utilization` once everything else has been seen at its peak.

    `rehearse` builds an engine with a small cache, captures its graphs and runs its largest step.
    Graphs hold the cache's address, so that engine is dropped, and they are captured anew later.
    """
    small = replace(wanted, pages=wanted.max_batch_size + wanted.pages_for(wanted.max_batch_tokens))
    engine = rehearse(small, wanted.longest_chunk)
    free, total = torch.cuda.mem_get_info()
    del engine
    gc.collect()
    torch.cuda.empty_cache()
    free += small.pages * small.page_size * needs.token_bytes
    taken, allowed = free_at_first - free, int(options.gpu_memory_utilization * total)
    room = min(allowed - taken, free - _CARD_MARGIN)
    if room <= 0:
        raise ModelError(
            f"No GPU memory is left for the KV cache: weights and a full step take "
            f"{taken / GIB:.1f} GiB, of {min(allowed, free_at_first) / GIB:.1f} GiB. Raise "
            "gpu_memory_utilization, or lower max_batch_tokens or max_batch_size."
        )
    return room
