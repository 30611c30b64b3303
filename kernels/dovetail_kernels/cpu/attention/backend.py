"""Attention on the CPU. A launch reads the rows' positions itself, so a step needs no plan."""

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import kv_pages, shapes
from dovetail_kernels.cpu.attention import paged, paging
from dovetail_kernels.cpu.attention.paging import PanelCache
from dovetail_kernels.cpu.linear import tiles
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.interface import KVCacheDtype, Precision
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary, StepShape


class CpuAttention:
    page_size = paging.PAGE

    def __init__(
        self, runtime: CpuRuntime, precision: Precision, kv_cache_dtype: KVCacheDtype
    ) -> None:
        self._runtime = runtime
        self._precision = precision
        self._kv_cache_dtype = kv_cache_dtype

    def token_bytes(self, heads: Heads, dtype: torch.dtype) -> int:
        return kv_pages.token_bytes(heads, dtype, self._kv_cache_dtype)

    def new_cache(
        self, pages: int, heads: Heads, dtype: torch.dtype, *, quantised: bool = True
    ) -> KVCache:
        if quantised and self._kv_cache_dtype == "fp8":
            return paging.new_fp8_cache(self._runtime.arena, pages, heads)
        paired = self._precision == "fast" and heads.dim % 2 == 0
        tile = tiles.fast_tile(dtype) if paired else ""
        return paging.new_cache(self._runtime.arena, pages, heads, dtype, tile)

    def view_cache(self, cache: KVCache, heads: Heads, first_page: int) -> KVCache:
        return shapes.narrow(cache, PanelCache).view(heads, first_page, self.page_size)

    def plan(self, step: StepShape, cache: KVCache, window: int | None) -> np.ndarray:
        return np.zeros(0, np.int32)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        shapes.rope_and_cache(qkv, rotary, batch, cache)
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
