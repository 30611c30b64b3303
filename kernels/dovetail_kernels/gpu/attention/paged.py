"""Paged grouped-query attention, for prompts, drafts and decode rows alike.

A tile holds adjacent tokens of one sequence, each with the query heads that share a KV head, so a
page is read once for them all. A program takes one item of the step's work list: a tile and a part
of its context. A second kernel merges the parts of tiles that were split (flash decoding).

With `batch_invariant`, a row's result is defined by its position: one softmax for each span of its
context, merged from the first to the last. A program merges the spans that it has in registers, and
the second kernel goes on from there, so the bits do not depend on where a tile is split. Every row
goes through the same compiled kernel, whose blocks of keys also lie at fixed positions. A block
that only a row's neighbours see multiplies that row's sums by one and adds zero.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.attention import work_list
from dovetail_kernels.gpu.attention.paging import PAGE_SIZE, TritonCache, cache_offset
from dovetail_kernels.gpu.attention.softmax import (
    EMPTY_MAX,
    LOG2_E,
    empty_state,
    merge_states,
    normalise,
)
from dovetail_kernels.interface.attention import PagedBatch

_NO_WINDOW = 1 << 30
_ITEM_WIDTH = tl.constexpr(work_list.ITEM_WIDTH)
_MERGE_BLOCK_H = 4
_MERGE_UNROLL = tl.constexpr(8)


@triton.jit
def _attention_inner(
    q: tl.tensor,
    q_positions: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    kv_head: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    window: tl.tensor,
    qk_scale: float,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """The softmax state of `q`, which is `[BLOCK_M, BLOCK_D]`, over the keys from `lo` to `hi`.

    No other slot is loaded: it may be in a freed page, or hold another sequence's infinities.
    """
    offs_d = tl.arange(0, q.shape[1])[None, :]
    acc, m_i, l_i = empty_state(q.shape[0], q.shape[1])
    for start_n in range(lo // BLOCK_N * BLOCK_N, hi, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask_n = (offs_n >= lo) & (offs_n < hi)
        pages = tl.load(page_table_ptr + offs_n // PAGE_SIZE, mask=mask_n, other=0)
        offs_kv = cache_offset(pages, kv_head, offs_n, NUM_KV_HEADS, HEAD_DIM)[:, None] + offs_d
        mask_kv = mask_n[:, None] & (offs_d < HEAD_DIM)

        k = tl.load(k_cache_ptr + offs_kv, mask=mask_kv, other=0.0)
        qk = tl.dot(q, tl.trans(k), input_precision="ieee") * qk_scale
        # As an unsigned number, the distance to a later key is past every window.
        distance = (q_positions[:, None] - offs_n[None, :]).to(tl.uint32)
        qk = tl.where(distance < window.to(tl.uint32), qk, float("-inf"))

        m_ij = tl.maximum(m_i, tl.max(qk, 1))
        p = tl.exp2(qk - m_ij[:, None])
        alpha = tl.exp2(m_i - m_ij)
        l_i = l_i * alpha + tl.sum(p, 1)
        v = tl.load(v_cache_ptr + offs_kv, mask=mask_kv, other=0.0)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
        m_i = m_ij
    return acc, m_i, l_i


@triton.jit(do_not_specialize=["items_offset", "window"])
def _paged_attention_kernel(
    qkv_ptr: tl.tensor,
    horizons_ptr: tl.tensor,
    first_page_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    work_ptr: tl.tensor,
    partial_acc_ptr: tl.tensor,
    partial_ml_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    items_offset: int,
    window: int,
    qk_scale: float,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPAN: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
) -> None:
    """`out = softmax(scale * q @ k.T) @ v`, for one item of the work list and one KV head.

    `qkv` is `[rows, NUM_HEADS + 2 * NUM_KV_HEADS, HEAD_DIM]`. A tile that is split leaves its state
    in `partial_acc`, `[parts, NUM_HEADS, HEAD_DIM]`, and `partial_ml`, `[parts, NUM_HEADS, 2]`.
    """
    NUM_HEADS: tl.constexpr = GROUP_SIZE * NUM_KV_HEADS
    QKV_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS

    item_ptr = work_ptr + items_offset + tl.program_id(0) // NUM_KV_HEADS * _ITEM_WIDTH
    row = tl.load(item_ptr)
    num_tokens = tl.load(item_ptr + 1)
    split = tl.load(item_ptr + 2)
    num_splits = tl.load(item_ptr + 3)
    if num_tokens == 0:
        return

    # Each of the tile's BLOCK_M queries is one head of one token.
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    offs_m = tl.arange(0, BLOCK_M)
    offs_token = offs_m // GROUP_SIZE
    offs_h = kv_head * GROUP_SIZE + offs_m % GROUP_SIZE
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_m = offs_token < num_tokens
    mask = mask_m[:, None] & (offs_d < HEAD_DIM)
    q_ptr = qkv_ptr + row.to(tl.int64) * (QKV_HEADS * HEAD_DIM)
    offs_q = (offs_token * QKV_HEADS + offs_h) * HEAD_DIM
    q = tl.load(q_ptr + offs_q[:, None] + offs_d, mask=mask, other=0.0)

    position = tl.load(horizons_ptr + row)
    q_positions = position + offs_token * IS_CAUSAL
    page_table_ptr = pages_ptr + tl.load(first_page_ptr + row)
    kv_start = tl.maximum(position + 1 - window, 0)
    kv_end = position + (num_tokens if IS_CAUSAL else 1)
    first_span = kv_start // SPAN
    num_spans = tl.cdiv(kv_end, SPAN) - first_span

    if BATCH_INVARIANT:
        # Only the earliest spans can be merged here, so each later split takes a single one.
        last_span = first_span + num_spans - num_splits + split
        acc, m_i, l_i = empty_state(BLOCK_M, BLOCK_D)
        for span in range(tl.where(split == 0, first_span, last_span), last_span + 1):
            lo = tl.maximum(span * SPAN, kv_start)
            hi = tl.minimum((span + 1) * SPAN, kv_end)
            acc_j, m_j, l_j = _attention_inner(
                q,
                q_positions,
                k_cache_ptr,
                v_cache_ptr,
                page_table_ptr,
                kv_head,
                lo,
                hi,
                window,
                qk_scale,
                NUM_KV_HEADS,
                HEAD_DIM,
                BLOCK_N,
            )
            acc, m_i, l_i = merge_states(acc, m_i, l_i, acc_j, m_j, l_j)
    else:
        lo = tl.maximum((first_span + num_spans * split // num_splits) * SPAN, kv_start)
        hi = tl.minimum((first_span + num_spans * (split + 1) // num_splits) * SPAN, kv_end)
        acc, m_i, l_i = _attention_inner(
            q,
            q_positions,
            k_cache_ptr,
            v_cache_ptr,
            page_table_ptr,
            kv_head,
            lo,
            hi,
            window,
            qk_scale,
            NUM_KV_HEADS,
            HEAD_DIM,
            BLOCK_N,
        )

    if num_splits == 1:
        out_ptrs = out_ptr + row.to(tl.int64) * (NUM_HEADS * HEAD_DIM)
        out_ptrs += ((offs_token * NUM_HEADS + offs_h) * HEAD_DIM)[:, None] + offs_d
        out = normalise(acc, m_i, l_i, sinks_ptr, offs_h, mask_m)
        tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), mask=mask)
    else:
        first_part = tl.load(work_ptr + row)
        offs_part = (first_part + offs_token * num_splits + split) * NUM_HEADS + offs_h
        tl.store(partial_acc_ptr + offs_part[:, None] * HEAD_DIM + offs_d, acc, mask=mask)
        tl.store(partial_ml_ptr + 2 * offs_part, m_i, mask=mask_m)
        tl.store(partial_ml_ptr + 2 * offs_part + 1, l_i, mask=mask_m)


@triton.jit
def _merge_splits_kernel(
    work_ptr: tl.tensor,
    partial_acc_ptr: tl.tensor,
    partial_ml_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Merge a row's parts in order, into `out`, which is `[rows, NUM_HEADS, HEAD_DIM]`.

    A row of padding has no parts, and gets zeros.
    """
    row = tl.program_id(0)
    first_part = tl.load(work_ptr + row)
    end_part = tl.load(work_ptr + row + 1)
    if (first_part == end_part) & (tl.load(positions_ptr + row) >= 0):
        return
    offs_h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_h = offs_h < NUM_HEADS
    mask_d = offs_d < HEAD_DIM

    acc, m_i, l_i = empty_state(BLOCK_H, BLOCK_D)
    for start in range(first_part, end_part, _MERGE_UNROLL):
        # The loop is unrolled so that the loads, which do not wait for the merges, can overlap.
        for j in tl.static_range(_MERGE_UNROLL):
            offs_part = (start + j) * NUM_HEADS + offs_h
            mask_part = mask_h & (offs_part < end_part * NUM_HEADS)
            acc_ptrs = partial_acc_ptr + offs_part[:, None] * HEAD_DIM + offs_d
            acc_j = tl.load(acc_ptrs, mask=mask_part[:, None] & mask_d, other=0.0)
            m_j = tl.load(partial_ml_ptr + 2 * offs_part, mask=mask_part, other=EMPTY_MAX)
            l_j = tl.load(partial_ml_ptr + 2 * offs_part + 1, mask=mask_part, other=0.0)
            acc, m_i, l_i = merge_states(acc, m_i, l_i, acc_j, m_j, l_j)

    out_ptrs = out_ptr + ((row.to(tl.int64) * NUM_HEADS + offs_h) * HEAD_DIM)[:, None] + offs_d
    out = normalise(acc, m_i, l_i, sinks_ptr, offs_h, mask_h)
    tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), mask=mask_h[:, None] & mask_d)


def attention(
    qkv: Tensor,
    batch: PagedBatch,
    cache: TritonCache,
    window: int | None,
    out: Tensor,
    scale: float | None,
    sinks: Tensor | None,
    tiling: work_list.Tiling,
) -> None:
    heads = cache.heads
    rows = qkv.shape[0]
    work = batch.work_list
    items_offset = work_list.items_offset(rows)
    if work is None or work.shape[0] <= items_offset:
        raise ValueError(f"The batch needs the work list that `plan` gives for {rows} rows.")
    num_items = (work.shape[0] - items_offset) // work_list.ITEM_WIDTH
    num_parts = tiling.max_parts(rows)
    partial_acc = qkv.new_empty((num_parts, heads.query, heads.dim), dtype=torch.float32)
    partial_ml = qkv.new_empty((num_parts, heads.query, 2), dtype=torch.float32)
    block_d = tiling.block_d
    # Both kernels must round a merge alike, so the compiler may not choose which products to fuse.
    enable_fp_fusion = not tiling.batch_invariant
    _paged_attention_kernel[(num_items * heads.kv,)](
        qkv,
        batch.horizons,
        batch.first_page,
        batch.pages,
        cache.keys,
        cache.values,
        work,
        partial_acc,
        partial_ml,
        sinks,
        out,
        items_offset,
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        qk_scale=LOG2_E.value / heads.dim**0.5 if scale is None else LOG2_E.value * scale,
        NUM_KV_HEADS=heads.kv,
        GROUP_SIZE=heads.group,
        HEAD_DIM=heads.dim,
        BLOCK_D=block_d,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        SPAN=tiling.span,
        BATCH_INVARIANT=tiling.batch_invariant,
        IS_CAUSAL=int(batch.last_positions is None),
        num_warps=tiling.num_warps,
        maxnreg=tiling.max_registers,
        num_stages=3,  # A stage goes to the page table. With fewer, no key is loaded ahead.
        enable_fp_fusion=enable_fp_fusion,
    )
    _merge_splits_kernel[(rows, triton.cdiv(heads.query, _MERGE_BLOCK_H))](
        work,
        partial_acc,
        partial_ml,
        batch.positions,
        sinks,
        out,
        NUM_HEADS=heads.query,
        HEAD_DIM=heads.dim,
        BLOCK_H=_MERGE_BLOCK_H,
        BLOCK_D=block_d,
        num_warps=4,
        enable_fp_fusion=enable_fp_fusion,
    )
