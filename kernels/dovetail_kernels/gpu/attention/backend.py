"""Attention on a GPU. The host plans each step as a work list, which the kernel reads."""

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import kv_pages, shapes
from dovetail_kernels.gpu.arrivals import ArrivalCounters
from dovetail_kernels.gpu.attention import paged, paging, rope, work_list
from dovetail_kernels.gpu.attention.paging import TritonCache
from dovetail_kernels.gpu.attention.problem import AttentionProblem
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface import KVCacheDtype
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary, StepShape

_PROGRAMS_PER_MULTIPROCESSOR = 2  # Its registers hold two programs of four warps.


class TritonAttention:
    page_size = paging.PAGE_SIZE.value

    def __init__(
        self,
        runtime: TritonRuntime,
        tuner: Tuner,
        counters: ArrivalCounters,
        kv_cache_dtype: KVCacheDtype,
    ) -> None:
        self._device = runtime.device
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * runtime.multiprocessors
        self._tuner = tuner
        self._counters = counters
        self._kv_cache_dtype = kv_cache_dtype
        self._problems: dict[tuple[Heads, torch.dtype, int], AttentionProblem] = {}

    def token_bytes(self, heads: Heads, dtype: torch.dtype) -> int:
        return kv_pages.token_bytes(heads, dtype, self._kv_cache_dtype)

    def new_cache(
        self, pages: int, heads: Heads, dtype: torch.dtype, *, quantised: bool = True
    ) -> KVCache:
        if quantised and self._kv_cache_dtype == "fp8":
            return paging.new_fp8_cache(pages, heads, dtype, self._device)
        return paging.new_cache(pages, heads, dtype, self._device)

    def view_cache(self, cache: KVCache, heads: Heads, first_page: int) -> KVCache:
        return shapes.narrow(cache, TritonCache).view(heads, first_page, self.page_size)

    def plan(self, step: StepShape, cache: KVCache, window: int | None) -> np.ndarray:
        tiling = self._tiling(shapes.narrow(cache, TritonCache), step.rows)
        return work_list.plan(tiling, step, window)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        shapes.rope_and_cache(qkv, rotary, batch, cache)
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
        key = (cache.heads, cache.dtype, cache.scale_pitch)
        problem = self._problems.get(key)
        if problem is None:
            problem = self._problems[key] = AttentionProblem(
                cache.heads,
                cache.dtype,
                self._device,
                self._programs,
                self._counters,
                cache.scale_pitch,
            )
        return problem.tiling(self._tuner.tile(problem, rows))
