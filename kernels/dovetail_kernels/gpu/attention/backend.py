"""Attention on a GPU. The host plans each step as a work list, which the kernel reads."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.attention import paged, paging, rope, work_list
from dovetail_kernels.gpu.attention.paging import TritonCache
from dovetail_kernels.gpu.attention.problem import AttentionProblem
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary, StepShape

_PROGRAMS_PER_MULTIPROCESSOR = 2  # Its registers hold two programs of four warps.


class TritonAttention:
    page_size = paging.PAGE_SIZE.value

    def __init__(self, runtime: TritonRuntime, tuner: Tuner, counters: ArrivalCounters) -> None:
        self._device = runtime.device
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * runtime.multiprocessors
        self._tuner = tuner
        self._counters = counters
        self._problems: dict[tuple[Heads, torch.dtype], AttentionProblem] = {}

    def token_bytes(self, heads: Heads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * heads.dim * dtype.itemsize

    def new_cache(self, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        return paging.new_cache(pages, heads, dtype, self._device)

    def view_cache(self, cache: KVCache, heads: Heads, first_page: int) -> KVCache:
        if heads == cache.heads:
            return cache
        cache = shapes.narrow(cache, TritonCache)
        start = first_page * self.page_size * heads.kv * heads.dim
        keys = cache.keys.flatten()[start:]
        values = cache.values.flatten()[start:]
        return replace(cache, heads=heads, keys=keys, values=values)

    def plan(self, step: StepShape, cache: KVCache, window: int | None) -> np.ndarray:
        tiling = self._tiling(shapes.narrow(cache, TritonCache), step.rows)
        return work_list.plan(tiling, step, window)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        shapes.paged_rows(qkv, batch, cache)
        rope.rope_and_cache(qkv, rotary, batch, shapes.narrow(cache, TritonCache))

    def attend(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        cache: KVCache,
        window: int | None,
        out: Tensor,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        shapes.attention(qkv, batch, cache, out)
        cache = shapes.narrow(cache, TritonCache)
        tiling = self._tiling(cache, len(qkv))
        paged.attention(qkv, batch, cache, out, tiling, self._counters, window, scale, sinks)

    def _tiling(self, cache: TritonCache, rows: int) -> work_list.Tiling:
        """A step's plan and its launches ask with the same row count, so they get one tile."""
        key = (cache.heads, cache.keys.dtype)
        problem = self._problems.get(key)
        if problem is None:
            problem = self._problems[key] = AttentionProblem(
                cache.heads, cache.keys.dtype, self._device, self._programs, self._counters
            )
        return problem.tiling(self._tuner.tile(problem, rows))
