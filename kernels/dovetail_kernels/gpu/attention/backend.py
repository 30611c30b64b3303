"""Attention on a GPU. The host plans each step as a work list, which the kernel reads."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.gpu.attention import paged, paging, work_list
from dovetail_kernels.gpu.attention.paging import TritonCache
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary, StepShape

_PROGRAMS_PER_MULTIPROCESSOR = 8  # Two run at once, and a few rounds even out their lengths.


class TritonAttention:
    page_size = paging.PAGE_SIZE.value

    def __init__(self, runtime: TritonRuntime, batch_invariant: bool) -> None:
        self._device = runtime.device
        self.batch_invariant = batch_invariant
        self.programs = _PROGRAMS_PER_MULTIPROCESSOR * runtime.multiprocessors
        """How many programs keep the device busy."""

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
        return work_list.plan(self._tiling(shapes.narrow(cache, TritonCache)), step, window)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        shapes.paged_rows(qkv, batch, cache)
        paging.rope_and_cache(qkv, rotary, batch, shapes.narrow(cache, TritonCache))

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
        paged.attention(qkv, batch, cache, window, out, scale, sinks, self._tiling(cache))

    def _tiling(self, cache: TritonCache) -> work_list.Tiling:
        return work_list.Tiling(
            cache.heads, cache.keys.itemsize, self.programs, self.batch_invariant
        )
