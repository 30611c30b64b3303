"""Sizes an engine for its machine: the batch, the context window and the KV cache."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from dovetail_engine import machine
from dovetail_engine.cache.capacity import GIB, Capacity
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_kernels.interface import Kernels

_BATCH_DEFAULTS = {"cpu": (32, 288), "cuda": (256, 4096)}  # sequences, tokens
_GPU_MARGIN = 256 << 20  # This covers the allocator's rounding, and kernels that load later.


class MemoryNeeds(NamedTuple):
    """What one worker needs for its weights, and for each position of a KV page."""

    weight_bytes: int
    token_bytes: int


def wanted_capacity(
    max_positions: int, layout: CacheLayout, options: EngineOptions, kernels: Kernels
) -> Capacity:
    """The capacity that the settings ask for, with no pages yet."""
    if (options.max_model_len or 0) > max_positions:
        raise ModelError(
            f"max_model_len is {options.max_model_len}, but this model has only "
            f"{max_positions} positions."
        )
    sequences, tokens = _BATCH_DEFAULTS[kernels.device.type]
    return Capacity(
        max_model_len=options.max_model_len or max_positions,
        max_batch_size=options.max_batch_size or sequences,
        max_batch_tokens=options.max_batch_tokens or tokens,
        page_size=kernels.page_size,
        groups=tuple(layout.groups),
    )


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else machine.available_memory()


def check_fit(needs: MemoryNeeds, options: EngineOptions, free: int) -> None:
    if needs.weight_bytes + (options.kv_cache_gb or 0) * GIB > free:
        cache = f" and kv_cache_gb is {options.kv_cache_gb:g}" if options.kv_cache_gb else ""
        raise ModelError(
            f"Not enough memory: the weights take {needs.weight_bytes / GIB:.1f} GiB{cache}, "
            f"but only {free / GIB:.1f} GiB is available."
        )


def cpu_cache_bytes(wanted: Capacity, needs: MemoryNeeds, options: EngineOptions, free: int) -> int:
    """What a full batch needs, within this worker's share of half the memory."""
    pages = wanted.max_batch_size * wanted.sequence_pages(wanted.max_model_len)
    share = (free - needs.weight_bytes) // 2 // (options.max_replicas * options.stages)
    return min(pages * wanted.page_size * needs.token_bytes, share)


def gpu_cache_bytes(
    wanted: Capacity,
    needs: MemoryNeeds,
    options: EngineOptions,
    free_at_first: int,
    dry_run: Callable[[Capacity, int], object],
) -> int:
    """What is left of `gpu_memory_utilization` once everything else has been seen at its peak.

    `dry_run` builds a model runner with a small cache, captures its graphs and runs its largest
    step. Graphs hold the cache's address, so that runner is dropped and they are captured again.
    """
    group_pages = wanted.max_batch_size + wanted.pages_for(wanted.max_batch_tokens)
    small = replace(wanted, pages=len(wanted.groups) * group_pages)
    runner = dry_run(small, wanted.longest_chunk)
    free, total = torch.cuda.mem_get_info()
    del runner
    gc.collect()
    torch.cuda.empty_cache()
    free += small.pages * small.page_size * needs.token_bytes
    taken, allowed = free_at_first - free, int(options.gpu_memory_utilization * total)
    room = min(allowed - taken, free - _GPU_MARGIN)
    if room <= 0:
        raise ModelError(
            f"No GPU memory is left for the KV cache: weights and a full step take "
            f"{taken / GIB:.1f} GiB, of {min(allowed, free_at_first) / GIB:.1f} GiB. Raise "
            "gpu_memory_utilization, or lower max_batch_tokens or max_batch_size."
        )
    return room
