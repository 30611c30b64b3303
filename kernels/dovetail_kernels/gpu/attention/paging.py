"""The layout of KV pages, `[pages, kv_heads, PAGE_SIZE, dim]`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.attention import Heads, KVCache

PAGE_SIZE = tl.constexpr(16)


@dataclass(frozen=True)
class TritonCache(KVCache):
    keys: Tensor
    values: Tensor


def new_cache(pages: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> TritonCache:
    shape = (pages, heads.kv, PAGE_SIZE.value, heads.dim)
    keys = torch.empty(shape, dtype=dtype, device=device)
    values = torch.empty(shape, dtype=dtype, device=device)
    return TritonCache(heads, keys, values)


@triton.jit
def cache_offset(
    page: tl.tensor,
    kv_head: tl.tensor,
    position: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Where a position's key or value starts. A layer's cache can pass 2³¹ values."""
    slot = page * (NUM_KV_HEADS * PAGE_SIZE) + (kv_head * PAGE_SIZE + position % PAGE_SIZE)
    return slot.to(tl.int64) * HEAD_DIM
