"""Attention on the CPU. A launch reads the rows' positions itself, so a step needs no plan."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.attention import paged, paging
from dovetail_kernels.cpu.attention.paging import PanelCache
from dovetail_kernels.cpu.linear import tiles
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.interface import Precision
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary, StepShape


class CpuAttention:
    page_size = paging.PAGE

    def __init__(self, runtime: CpuRuntime, precision: Precision) -> None:
        self._runtime = runtime
        self._precision = precision

    def token_bytes(self, heads: Heads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * heads.dim * dtype.itemsize

    def new_cache(self, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        paired = self._precision == "fast" and heads.dim % 2 == 0
        tile = tiles.fast_tile(dtype) if paired else ""
        return paging.new_cache(self._runtime.arena, pages, heads, dtype, tile)

    def view_cache(self, cache: KVCache, heads: Heads, first_page: int) -> KVCache:
        if heads == cache.heads:
            return cache
        cache = shapes.narrow(cache, PanelCache)
        start = first_page * self.page_size * heads.kv * heads.dim
        keys = cache.keys.flatten()[start:]
        values = cache.values.flatten()[start:]
        return replace(cache, heads=heads, keys=keys, values=values)

    def plan(self, step: StepShape, cache: KVCache, window: int | None) -> np.ndarray:
        return np.zeros(0, np.int32)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        shapes.paged_rows(qkv, batch, cache)
        self._runtime.run(
            paging.rope_and_cache(qkv, rotary, batch, shapes.narrow(cache, PanelCache))
        )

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
        cache = shapes.narrow(cache, PanelCache)
        runtime = self._runtime
        runtime.run(*paged.attention(qkv, batch, cache, window, out, scale, sinks, runtime))
