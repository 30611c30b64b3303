"""What the KV pages of both back ends have in common: their size, their views and their FP8 form.

In FP8, a token's key or value for one head is `codes * scale`, with e4m3 codes and a bf16 scale.
The scale is the checkpoint's if it has one, and else the one that makes the largest code 448. It is
stored beside the codes either way, so what reads a page need not know where it came from.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from dovetail_kernels.interface import KVCacheDtype
from dovetail_kernels.interface.attention import Heads, KVCache

CODE_DTYPE = torch.uint8
"""Codes are kept as bytes, since neither Numba nor sm_80 has an e4m3 type."""
SCALE_DTYPE = torch.bfloat16

MAX_CODE = 448.0
MIN_SCALE = 2.0**-40
MAX_SCALE = 128.0
"""So values saturate at ±57,344, which fp16 holds."""


@dataclass(frozen=True)
class KVPages(KVCache):
    keys: Tensor
    values: Tensor
    scales: Tensor | None = field(default=None, kw_only=True)
    """Only in FP8: `[pages, kv_heads, scale_pitch, 2]`, with a key's scale and then its value's."""
    scale_pitch: int = field(default=0, kw_only=True)
    """The page size. A view with larger heads has a multiple of it, and leaves the rest unused."""

    def view(self, heads: Heads, first_page: int, page_size: int) -> Self:
        """`AttentionKernels.view_cache`."""
        if heads == self.heads:
            return self
        start = first_page * page_size * heads.kv * heads.dim
        keys = self.keys.flatten()[start:]
        values = self.values.flatten()[start:]
        view = replace(self, heads=heads, keys=keys, values=values)
        if self.scales is None:
            return view
        if heads.dim % self.heads.dim:
            raise ValueError(f"Pages of {self.heads} have no place for the scales of {heads}.")
        pitch = self.scale_pitch * (heads.dim // self.heads.dim)
        scales = self.scales.view(-1, 2)[first_page * heads.kv * pitch :]
        return replace(view, scales=scales, scale_pitch=pitch)


def token_bytes(heads: Heads, dtype: torch.dtype, kv_cache_dtype: KVCacheDtype) -> int:
    """`AttentionKernels.token_bytes`."""
    if kv_cache_dtype == "fp8":
        return 2 * heads.kv * (heads.dim * CODE_DTYPE.itemsize + SCALE_DTYPE.itemsize)
    return 2 * heads.kv * heads.dim * dtype.itemsize
