"""The layout of KV pages, `[pages, kv_heads, PAGE_SIZE, dim]`, and the kernel that fills them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary

PAGE_SIZE = tl.constexpr(16)
_BLOCK_H = 8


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
    slot = (page.to(tl.int64) * NUM_KV_HEADS + kv_head) * PAGE_SIZE + position % PAGE_SIZE
    return slot * HEAD_DIM


@triton.jit
def _norm_and_rope(
    src_ptrs: tl.tensor,
    dst_ptrs: tl.tensor,
    mask_h: tl.tensor,
    norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    position: tl.tensor,
    eps: float,
    HEAD_DIM: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """`dst = rope(rms_norm(src))` for some heads. Either step is left out if its pointer is None.

    Only the first `ROTARY_PAIRS` pairs rotate. The values after theirs are paired up too, at angle
    zero. `cos_sin` is `[positions, 2, ROTARY_PAIRS]`.
    """
    offs_pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    mask_pair = offs_pair < HEAD_DIM // 2
    mask = mask_h & mask_pair
    rotates = offs_pair < ROTARY_PAIRS
    offs_1 = offs_pair
    offs_2 = offs_pair + HEAD_DIM // 2
    if 2 * ROTARY_PAIRS < HEAD_DIM:
        offs_1 = tl.where(rotates, offs_pair, offs_pair + ROTARY_PAIRS)
        offs_2 = tl.where(rotates, offs_pair + ROTARY_PAIRS, offs_2)
    x1 = tl.load(src_ptrs + offs_1, mask=mask, other=0.0).to(tl.float32)
    x2 = tl.load(src_ptrs + offs_2, mask=mask, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        rstd = 1.0 / tl.sqrt(tl.sum(x1 * x1 + x2 * x2, 1) / HEAD_DIM + eps)
        x1 = x1 * rstd[:, None] * tl.load(norm_ptr + offs_1, mask=mask_pair, other=0.0)
        x2 = x2 * rstd[:, None] * tl.load(norm_ptr + offs_2, mask=mask_pair, other=0.0)
    if cos_sin_ptr is not None:
        cos_ptrs = cos_sin_ptr + position * 2 * ROTARY_PAIRS + offs_pair
        cos = tl.load(cos_ptrs, mask=rotates, other=1.0)
        sin_ptrs = cos_sin_ptr + (position * 2 + 1) * ROTARY_PAIRS + offs_pair
        sin = tl.load(sin_ptrs, mask=rotates, other=0.0)
        o1 = x1 * cos - x2 * sin
        o2 = x2 * cos + x1 * sin
    else:
        o1 = x1
        o2 = x2
    # Queries are rewritten in place, and several threads may hold copies of one value.
    tl.debug_barrier()
    tl.store(dst_ptrs + offs_1, o1.to(dst_ptrs.dtype.element_ty), mask=mask)
    tl.store(dst_ptrs + offs_2, o2.to(dst_ptrs.dtype.element_ty), mask=mask)


@triton.jit
def _rope_and_cache_kernel(
    qkv_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    v_norm_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    first_page_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    eps: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    NUM_CACHED_HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """`q = rope(norm(q))` in place, and `rope(norm(k))` and `norm(v)` into their page.

    `qkv` is `[rows, NUM_HEADS + 2 * NUM_KV_HEADS, HEAD_DIM]`. A program takes a few query heads of
    one row, and the KV heads with the same numbers.
    """
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions_ptr + row)
    if position < 0:
        return
    start_h = tl.program_id(1) * BLOCK_H
    offs_h = (start_h + tl.arange(0, BLOCK_H))[:, None]
    q_ptrs = qkv_ptr + (row * (NUM_HEADS + 2 * NUM_KV_HEADS) + offs_h) * HEAD_DIM
    _norm_and_rope(
        src_ptrs=q_ptrs,
        dst_ptrs=q_ptrs,
        mask_h=offs_h < NUM_HEADS,
        norm_ptr=q_norm_ptr,
        cos_sin_ptr=cos_sin_ptr,
        position=position,
        eps=eps,
        HEAD_DIM=HEAD_DIM,
        ROTARY_PAIRS=ROTARY_PAIRS,
        BLOCK_PAIRS=BLOCK_PAIRS,
    )
    if start_h < NUM_CACHED_HEADS:
        page_table_ptr = pages_ptr + tl.load(first_page_ptr + row)
        page = tl.load(page_table_ptr + position // PAGE_SIZE)
        offs_cache = cache_offset(page, offs_h, position, NUM_KV_HEADS, HEAD_DIM)
        k_ptrs = q_ptrs + NUM_HEADS * HEAD_DIM
        v_ptrs = k_ptrs + NUM_KV_HEADS * HEAD_DIM
        mask_kv = offs_h < NUM_KV_HEADS
        _norm_and_rope(
            src_ptrs=k_ptrs,
            dst_ptrs=k_cache_ptr + offs_cache,
            mask_h=mask_kv,
            norm_ptr=k_norm_ptr,
            cos_sin_ptr=cos_sin_ptr,
            position=position,
            eps=eps,
            HEAD_DIM=HEAD_DIM,
            ROTARY_PAIRS=ROTARY_PAIRS,
            BLOCK_PAIRS=BLOCK_PAIRS,
        )
        _norm_and_rope(
            src_ptrs=v_ptrs,
            dst_ptrs=v_cache_ptr + offs_cache,
            mask_h=mask_kv,
            norm_ptr=v_norm_ptr,
            cos_sin_ptr=None,
            position=position,
            eps=eps,
            HEAD_DIM=HEAD_DIM,
            ROTARY_PAIRS=HEAD_DIM // 2,
            BLOCK_PAIRS=BLOCK_PAIRS,
        )


def rope_and_cache(qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: TritonCache) -> None:
    heads = cache.heads
    grid = (qkv.shape[0], triton.cdiv(heads.query, _BLOCK_H))
    _rope_and_cache_kernel[grid](
        qkv,
        rotary.table,
        rotary.query_norm.weight if rotary.query_norm else None,
        rotary.key_norm.weight if rotary.key_norm else None,
        rotary.value_norm.weight if rotary.value_norm else None,
        batch.positions,
        batch.first_page,
        batch.pages,
        cache.keys,
        cache.values,
        eps=rotary.query_norm.eps if rotary.query_norm else 0.0,
        NUM_HEADS=heads.query,
        NUM_KV_HEADS=heads.kv,
        HEAD_DIM=heads.dim,
        ROTARY_PAIRS=(rotary.dim or heads.dim) // 2,
        NUM_CACHED_HEADS=0 if rotary.queries_only else heads.kv,
        BLOCK_H=_BLOCK_H,
        BLOCK_PAIRS=triton.next_power_of_2(heads.dim // 2),
        num_warps=2,
    )
