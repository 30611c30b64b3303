"""The layout of KV pages, `[pages, kv_heads, PAGE, dim]`, and the kernel that fills them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary

PAGE = tl.constexpr(16)


@dataclass(frozen=True)
class TritonCache(KVCache):
    keys: Tensor
    values: Tensor


def new_cache(pages: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> TritonCache:
    shape = pages, heads.kv, PAGE.value, heads.dim
    keys, values = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))
    return TritonCache(heads, keys, values)


@triton.jit
def slot_of(
    page: tl.tensor, head: tl.tensor, position: tl.tensor, KV_HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Where a position's key or value starts. A layer's cache can pass 2³¹ values."""
    return ((page.to(tl.int64) * KV_HEADS + head) * PAGE + position % PAGE) * DIM


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    norm: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Copy heads from `source` to `target`, applying the norm and the rotation if present.

    Only the first `TURNED` pairs rotate. The values after theirs are paired up too, at angle zero.
    """
    pairs = tl.arange(0, HALF_BLOCK)[None, :]
    paired = pairs < DIM // 2
    inside = present & paired
    lows = pairs
    highs = pairs + DIM // 2
    if 2 * TURNED < DIM:
        lows = tl.where(pairs < TURNED, pairs, pairs + TURNED)
        highs = tl.where(pairs < TURNED, pairs + TURNED, highs)
    low = tl.load(source + lows, inside, 0.0).to(tl.float32)
    high = tl.load(source + highs, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = 1.0 / tl.sqrt(tl.sum(low * low + high * high, 1) / DIM + eps)
        low = low * scale[:, None] * tl.load(norm + lows, paired, 0.0)
        high = high * scale[:, None] * tl.load(norm + highs, paired, 0.0)
    if table is not None:
        cos = tl.load(table + position * 2 * TURNED + pairs, pairs < TURNED, 1.0)
        sin = tl.load(table + (position * 2 + 1) * TURNED + pairs, pairs < TURNED, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    # Queries are rewritten in place, and several threads may hold copies of one value.
    tl.debug_barrier()
    tl.store(target + lows, low.to(target.dtype.element_ty), inside)
    tl.store(target + highs, high.to(target.dtype.element_ty), inside)


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    positions: tl.tensor,
    first_page: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: float,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    CACHED_HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """A program takes a few query heads of one row, and the KV heads with the same numbers."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    first = tl.program_id(1) * HEAD_BLOCK
    heads = (first + tl.arange(0, HEAD_BLOCK))[:, None]
    q = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + heads) * DIM
    _rotate(q, q, heads < QUERY_HEADS, query_norm, table, position, eps, DIM, TURNED, HALF_BLOCK)
    if first < CACHED_HEADS:
        page = tl.load(pages + tl.load(first_page + row) + position // PAGE)
        slot = slot_of(page, heads, position, KV_HEADS, DIM)
        k = q + QUERY_HEADS * DIM
        v = k + KV_HEADS * DIM
        kv = heads < KV_HEADS
        _rotate(k, keys + slot, kv, key_norm, table, position, eps, DIM, TURNED, HALF_BLOCK)
        _rotate(v, values + slot, kv, value_norm, None, position, eps, DIM, DIM // 2, HALF_BLOCK)


def rope_and_cache(qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: TritonCache) -> None:
    heads = cache.heads
    head_block = 8
    _rope_and_cache[(len(qkv), triton.cdiv(heads.query, head_block))](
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
        rotary.query_norm.eps if rotary.query_norm else 0.0,
        QUERY_HEADS=heads.query,
        KV_HEADS=heads.kv,
        DIM=heads.dim,
        TURNED=(rotary.dim or heads.dim) // 2,
        CACHED_HEADS=0 if rotary.queries_only else heads.kv,
        HEAD_BLOCK=head_block,
        HALF_BLOCK=triton.next_power_of_2(heads.dim // 2),
        num_warps=2,
    )
