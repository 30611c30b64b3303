"""The layout of KV pages, `[pages, kv_heads, PAGE_SIZE, dim]`."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from dovetail_kernels.interface.attention import Heads
from dovetail_kernels.kv_pages import CODE_DTYPE, SCALE_DTYPE, KVPages

PAGE_SIZE = tl.constexpr(16)


@dataclass(frozen=True)
class TritonCache(KVPages):
    dtype: torch.dtype
    """The type in which its keys and values are multiplied."""


def new_cache(pages: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> TritonCache:
    shape = (pages, heads.kv, PAGE_SIZE.value, heads.dim)
    keys = torch.empty(shape, dtype=dtype, device=device)
    values = torch.empty(shape, dtype=dtype, device=device)
    return TritonCache(heads, keys, values, dtype)


def new_fp8_cache(
    pages: int, heads: Heads, dtype: torch.dtype, device: torch.device
) -> TritonCache:
    codes = new_cache(pages, heads, CODE_DTYPE, device)
    scales = torch.empty((pages, heads.kv, PAGE_SIZE.value, 2), dtype=SCALE_DTYPE, device=device)
    return replace(codes, dtype=dtype, scales=scales, scale_pitch=PAGE_SIZE.value)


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


@triton.jit
def scale_offset(
    page: tl.tensor,
    kv_head: tl.tensor,
    position: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    SCALE_PITCH: tl.constexpr,
) -> tl.tensor:
    """Which of an FP8 cache's pairs of scales is a position's."""
    return (page * NUM_KV_HEADS + kv_head) * SCALE_PITCH + position % PAGE_SIZE
