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
_ENCODER_DEFAULTS = {"cpu": (128, 1024), "cuda": (256, 8192)}
_SNAPSHOTS_PER_SEQUENCE = 3
_DRAFT_SHARE = 0.05
_GPU_MARGIN = 256 << 20  # This covers the allocator's rounding, and kernels that load later.


class MemorySnapshot(NamedTuple):
    """A device's memory before a worker is loaded."""

    free: int
    reserved: int = 0
    """What torch holds of a GPU for this process, such as another engine's weights."""


class MemoryNeeds(NamedTuple):
    """What one worker needs for its weights, each position of a KV page and each state."""

    weight_bytes: int
    token_bytes: int
    state_bytes: int = 0
    sharers: int = 1
    """How many ranks, each with such needs, take them from the same memory."""
    feature_bytes: int = 0
    """What the features of images will take. A CPU has that in the half that the cache leaves."""

    def cache_bytes(self, capacity: Capacity) -> int:
        paged = capacity.pages * capacity.page_size * self.token_bytes
        return paged + capacity.states * self.state_bytes


def wanted_capacity(
    max_positions: int,
    layout: CacheLayout,
    options: EngineOptions,
    kernels: Kernels,
    default_length: int | None = None,
    encoder: bool = False,
) -> Capacity:
    """The capacity that the settings ask for, with no pages yet."""
    if (options.max_model_len or 0) > max_positions:
        raise ModelError(
            f"max_model_len is {options.max_model_len}, but this model has only "
            f"{max_positions} positions."
        )
    sequences, tokens = (_ENCODER_DEFAULTS if encoder else _BATCH_DEFAULTS)[kernels.device.type]
    sequences = options.max_batch_size or sequences
    tokens = options.max_batch_tokens or tokens
    length = options.max_model_len or default_length or max_positions
    snapshots = _SNAPSHOTS_PER_SEQUENCE * sequences * options.prefix_cache
    return Capacity(
        max_model_len=length,
        max_batch_size=sequences,
        max_batch_tokens=max(tokens, length) if encoder else tokens,
        page_size=kernels.attention.page_size,
        groups=tuple(layout.groups),
        states=sequences + snapshots if layout.is_recurrent else 0,
        max_loras=options.max_loras * options.has_lora,
        encoder_tokens=tokens * encoder,
    )


def draft_capacity(
    main: Capacity, max_positions: int, layout: CacheLayout, needs: MemoryNeeds, free: int
) -> Capacity:
    """A draft model's, which follows as many sequences and as far as a share of `free` allows."""
    length = min(main.max_model_len, max_positions)
    room = int(free * _DRAFT_SHARE)
    groups = tuple(layout.groups)
    wanted = replace(main, max_model_len=length, groups=groups, states=0, max_loras=0, images=None)
    if needs.state_bytes:
        states = min(max(room // 2 // needs.state_bytes, 1), main.max_batch_size)
        wanted = replace(wanted, states=states)
        room = room - states * needs.state_bytes
    pages = min(wanted.batch_pages, room // (needs.token_bytes * main.page_size))
    if (length := wanted.longest_within(pages)) == 0:
        raise ModelError("Not enough memory is left for the draft model's KV cache.")
    return replace(wanted, max_model_len=length, pages=pages)


def _release_gpu_memory() -> None:
    """The driver counts a dropped engine's blocks as taken until torch hands them back."""
    gc.collect()
    torch.cuda.empty_cache()


def measure_memory(device: torch.device) -> MemorySnapshot:
    if device.type != "cuda":
        return MemorySnapshot(machine.available_memory())
    _release_gpu_memory()
    return MemorySnapshot(torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved())


def check_fit(needs: MemoryNeeds, options: EngineOptions, free: int) -> None:
    weight_bytes = needs.weight_bytes * needs.sharers
    if weight_bytes + (options.kv_cache_gb or 0) * GIB * needs.sharers > free:
        cache = f" and kv_cache_gb is {options.kv_cache_gb:g}" if options.kv_cache_gb else ""
        raise ModelError(
            f"Not enough memory: the weights take {weight_bytes / GIB:.1f} GiB{cache}, "
            f"but only {free / GIB:.1f} GiB is available."
        )


def cache_bytes(
    device: torch.device,
    wanted: Capacity,
    needs: MemoryNeeds,
    options: EngineOptions,
    at_first: MemorySnapshot,
    dry_run: Callable[[Capacity, int], object],
) -> int:
    """The memory for a worker's pages and states, once its weights are loaded."""
    if options.kv_cache_gb is not None:
        return int(options.kv_cache_gb * GIB)
    if device.type == "cuda":
        return gpu_cache_bytes(wanted, needs, options, at_first, dry_run)
    return _cpu_cache_bytes(wanted, needs, options, at_first.free)


def _cpu_cache_bytes(
    wanted: Capacity, needs: MemoryNeeds, options: EngineOptions, free: int
) -> int:
    """What a full batch needs, within this worker's share of half the memory."""
    own = free // needs.sharers - needs.weight_bytes
    share = own // 2 // (options.max_replicas * options.stages)
    return min(needs.cache_bytes(replace(wanted, pages=wanted.batch_pages)), share)


def gpu_cache_bytes(
    wanted: Capacity,
    needs: MemoryNeeds,
    options: EngineOptions,
    at_first: MemorySnapshot,
    dry_run: Callable[[Capacity, int], object],
) -> int:
    """What is left of `gpu_memory_utilization` once everything else has been seen at its peak.

    `dry_run` builds a worker with a small cache, which captures its graphs and runs a step of the
    given rows. Graphs hold the cache's address, so all are dropped and captured again.

    The share counts what torch has reserved for this engine. The fall in free memory would also
    count whatever another process has loaded meanwhile.
    """
    group_pages = wanted.max_batch_size + wanted.pages_for(wanted.max_batch_tokens)
    small = replace(wanted, pages=len(wanted.groups) * group_pages, states=min(wanted.states, 2))
    worker = dry_run(small, wanted.longest_chunk)
    free, total = torch.cuda.mem_get_info()
    taken = torch.cuda.memory_reserved() - at_first.reserved
    del worker
    _release_gpu_memory()
    small_cache = needs.cache_bytes(small)
    free = free + small_cache - needs.feature_bytes
    taken = taken - small_cache + needs.feature_bytes
    allowed = int(options.gpu_memory_utilization * total)
    room = min(allowed - taken, free - _GPU_MARGIN)
    if room <= 0:
        advice = "Raise gpu_memory_utilization (and num_gpus, if it is under 1)"
        if taken < allowed:
            advice = "Stop what else is using the GPU"
        raise ModelError(
            f"No GPU memory is left for the KV cache: weights and a full step take "
            f"{taken / GIB:.1f} GiB, of {min(allowed, taken + free) / GIB:.1f} GiB. {advice}, "
            "or lower max_batch_tokens or max_batch_size."
        )
    return room
