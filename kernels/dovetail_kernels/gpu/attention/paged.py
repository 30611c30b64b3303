"""Paged grouped-query attention in one launch, for prompts, drafts and decode rows alike.

A tile holds adjacent tokens of one sequence, each with the query heads that share a KV head, so a
page is read once for them all. A program takes one item of the step's work list, for one KV head,
in a decode tile if the item's tokens fit in one and else in a prefill tile.

A row's result is defined by its position and its horizon: a softmax for each span of its context,
merged from the first span to the last. A tile that is split (flash decoding) leaves parts in
memory. The first part is the merge of its earliest spans, and each other part is one span. The last
program to arrive merges the parts in order, so the bits do not depend on where the tile was split.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.arrivals import ArrivalCounters, arrives_last
from dovetail_kernels.gpu.attention import work_list
from dovetail_kernels.gpu.attention.inner import attend_spans
from dovetail_kernels.gpu.attention.output import (
    merge_parts,
    query_offsets,
    store_output,
    store_part,
)
from dovetail_kernels.gpu.attention.paging import TritonCache
from dovetail_kernels.gpu.attention.softmax import LOG2_E
from dovetail_kernels.gpu.attention.spans import NO_LIMIT, long_spans_from, span_of, span_start
from dovetail_kernels.gpu.attention.work_list import (
    END_PART,
    NUM_PARTS,
    NUM_SPLITS,
    NUM_TOKENS,
    ROW,
    START_PART,
)
from dovetail_kernels.interface.attention import PagedBatch

_ITEM_WIDTH = tl.constexpr(work_list.ITEM_WIDTH)


@triton.jit
def _attend_tile(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    horizons_ptr: tl.tensor,
    first_page_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    item_ptr: tl.tensor,
    partial_acc_ptr: tl.tensor,
    partial_ml_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    kv_head: tl.tensor,
    has_sinks: tl.tensor,
    window: tl.tensor,
    long_from: tl.tensor,
    qk_scale: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    MASK_ALL: tl.constexpr,
    SCALE_PITCH: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    """Store the item's parts of its tile, or the output if the tile has only one."""
    QKV_HEADS: tl.constexpr = (GROUP_SIZE + 2) * NUM_KV_HEADS
    row = tl.load(item_ptr + ROW)
    num_tokens = tl.load(item_ptr + NUM_TOKENS)
    page_table_ptr = pages_ptr + tl.load(first_page_ptr + row)

    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    q_ptr = qkv_ptr + (row.to(tl.int64) * QKV_HEADS + kv_head * GROUP_SIZE) * HEAD_DIM
    q_ptrs = q_ptr + query_offsets(offs_m, GROUP_SIZE, QKV_HEADS, HEAD_DIM) + offs_d
    q = tl.load(q_ptrs, mask=(offs_m < num_tokens * GROUP_SIZE) & (offs_d < HEAD_DIM), other=0.0)
    offs_token = tl.minimum(offs_m // GROUP_SIZE, num_tokens - 1)
    q_horizons = tl.load(horizons_ptr + row + offs_token)
    q_windows = window + q_horizons - (tl.load(positions_ptr + row) + offs_token)

    start_part = tl.load(item_ptr + START_PART)
    for part in tl.range(start_part, tl.load(item_ptr + END_PART), disable_licm=True):
        # Each part reads the tile's bounds again, so that they take no registers in the inner loop.
        first_row = tl.load(item_ptr + ROW)
        last_row = first_row + tl.load(item_ptr + NUM_TOKENS) - 1
        last_horizon = tl.load(horizons_ptr + last_row)
        kv_start = tl.maximum(tl.load(positions_ptr + first_row) + 1 - window, 0)
        # Parts are counted back from the last span, so they cover the context whatever the host
        # took its length to be. If it is shorter, the first parts are empty.
        span_of_part_0 = span_of(last_horizon, long_from) + 1 - tl.load(item_ptr + NUM_PARTS)
        lo = tl.where(part == 0, 0, span_start(span_of_part_0 + part, long_from))
        lo = tl.maximum(lo, kv_start)
        hi = tl.minimum(span_start(span_of_part_0 + part + 1, long_from), last_horizon + 1)
        # An empty part runs one block that lies past every query.
        lo = tl.where(lo < hi, lo, last_horizon + BLOCK_N)
        acc, m_i, l_i = attend_spans(
            q,
            q_horizons,
            q_windows,
            k_cache_ptr,
            v_cache_ptr,
            scales_ptr,
            page_table_ptr,
            kv_head,
            lo,
            hi,
            unmasked_lo=tl.load(positions_ptr + last_row) + 1 - window,
            unmasked_hi=tl.load(horizons_ptr + first_row) + 1,
            long_from=long_from,
            qk_scale=qk_scale,
            NUM_KV_HEADS=NUM_KV_HEADS,
            HEAD_DIM=HEAD_DIM,
            BLOCK_N=BLOCK_N,
            NUM_STAGES=NUM_STAGES,
            MASK_ALL=MASK_ALL,
            SCALE_PITCH=SCALE_PITCH,
            PLAIN=PLAIN,
        )
        if tl.load(item_ptr + NUM_PARTS) == 1:
            store_output(
                acc,
                m_i,
                l_i,
                out_ptr,
                sinks_ptr,
                has_sinks,
                item_ptr,
                kv_head,
                offs_m,
                NUM_KV_HEADS,
                GROUP_SIZE,
                HEAD_DIM,
            )
        else:
            store_part(
                acc,
                m_i,
                l_i,
                partial_acc_ptr,
                partial_ml_ptr,
                part,
                item_ptr,
                kv_head,
                offs_m,
                NUM_KV_HEADS,
                GROUP_SIZE,
                HEAD_DIM,
            )


@triton.jit(
    do_not_specialize=["has_sinks", "window", "long_from"],
    do_not_specialize_on_alignment=[
        "positions_ptr",
        "horizons_ptr",
        "first_page_ptr",
        "pages_ptr",
        "sinks_ptr",
    ],
)
def _paged_attention_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    horizons_ptr: tl.tensor,
    first_page_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    work_ptr: tl.tensor,
    partial_acc_ptr: tl.tensor,
    partial_ml_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    has_sinks: int,
    window: int,
    long_from: int,
    qk_scale: float,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    DECODE_BLOCK_M: tl.constexpr,
    MERGE_BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    MERGE_UNROLL: tl.constexpr,
    MASK_ALL: tl.constexpr,
    SCALE_PITCH: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    """`out = softmax(scale * q @ k.T) @ v`, for one item of the work list and one KV head.

    `qkv` is `[rows, NUM_HEADS + 2 * NUM_KV_HEADS, HEAD_DIM]`. A prefill tile has `BLOCK_M` queries,
    and there is none if that is `DECODE_BLOCK_M`. `scales` is None unless the cache is FP8.
    """
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    item_ptr = work_ptr + tl.program_id(0) // NUM_KV_HEADS * _ITEM_WIDTH
    num_queries = tl.load(item_ptr + NUM_TOKENS) * GROUP_SIZE
    if num_queries == 0:
        return
    has_parts = tl.load(item_ptr + START_PART) < tl.load(item_ptr + END_PART)

    # At most one of the two tiles runs. A decode tile has so few scores that it masks them all.
    for IS_PREFILL in tl.static_range(1 + (BLOCK_M > DECODE_BLOCK_M)):
        if has_parts & ((num_queries > DECODE_BLOCK_M) == IS_PREFILL):
            _attend_tile(
                qkv_ptr,
                positions_ptr,
                horizons_ptr,
                first_page_ptr,
                pages_ptr,
                k_cache_ptr,
                v_cache_ptr,
                scales_ptr,
                item_ptr,
                partial_acc_ptr,
                partial_ml_ptr,
                sinks_ptr,
                out_ptr,
                kv_head,
                has_sinks,
                window,
                long_from,
                qk_scale,
                NUM_KV_HEADS,
                GROUP_SIZE,
                HEAD_DIM,
                BLOCK_M=BLOCK_M if IS_PREFILL else DECODE_BLOCK_M,
                BLOCK_N=BLOCK_N,
                BLOCK_D=BLOCK_D,
                NUM_STAGES=NUM_STAGES,
                MASK_ALL=MASK_ALL or not IS_PREFILL,
                SCALE_PITCH=SCALE_PITCH,
                PLAIN=PLAIN,
            )

    # The padding is a tile with no parts, so it is merged to zeros.
    if tl.load(item_ptr + NUM_PARTS) == 1:
        return
    counter_ptr = counters_ptr + tl.load(item_ptr + ROW) * NUM_KV_HEADS + kv_head
    if arrives_last(counter_ptr, tl.load(item_ptr + NUM_SPLITS)):
        for start_m in range(0, num_queries, MERGE_BLOCK_M):
            offs_m = start_m + tl.arange(0, MERGE_BLOCK_M)[:, None]
            acc, m_i, l_i = merge_parts(
                partial_acc_ptr,
                partial_ml_ptr,
                item_ptr,
                kv_head,
                offs_m,
                NUM_KV_HEADS,
                GROUP_SIZE,
                HEAD_DIM,
                BLOCK_D,
                MERGE_UNROLL,
            )
            store_output(
                acc,
                m_i,
                l_i,
                out_ptr,
                sinks_ptr,
                has_sinks,
                item_ptr,
                kv_head,
                offs_m,
                NUM_KV_HEADS,
                GROUP_SIZE,
                HEAD_DIM,
            )


def attention(
    qkv: Tensor,
    batch: PagedBatch,
    cache: TritonCache,
    out: Tensor,
    tiling: work_list.Tiling,
    counters: ArrivalCounters,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    heads = cache.heads
    tile = tiling.tile
    rows = qkv.shape[0]
    work = batch.work_list
    if work is None or len(work) < tiling.list_items(rows, 1) * work_list.ITEM_WIDTH:
        raise ValueError(f"The batch needs the work list that `plan` gives for {rows} rows.")
    if scale is not None and not scale > 0:
        raise ValueError(f"The scale of attention must be positive, and it is {scale}.")
    num_items = tiling.grid_items(rows, len(work) // work_list.ITEM_WIDTH)
    num_slots = tiling.max_slots(rows)
    partial_acc = qkv.new_empty((num_slots, heads.query, heads.dim), dtype=torch.float32)
    partial_ml = qkv.new_empty((num_slots, heads.query, 2), dtype=torch.float32)

    # A merge takes a token's queries at once, and a thread loads up to 32 values before it waits.
    threads = 32 * tile.num_warps
    merge_block_m = max(triton.next_power_of_2(heads.group), 4 * threads // tile.block_k)
    merge_unroll = min(max(32 * threads // (merge_block_m * tile.block_k), 1), 8)
    _paged_attention_kernel[(num_items * heads.kv,)](
        qkv,
        batch.positions,
        batch.horizons,
        batch.first_page,
        batch.pages,
        cache.keys,
        cache.values,
        cache.scales,
        work,
        partial_acc,
        partial_ml,
        counters.take(rows * heads.kv),
        partial_ml if sinks is None else sinks,
        out,
        has_sinks=int(sinks is not None),
        window=min(window or NO_LIMIT, NO_LIMIT),
        long_from=long_spans_from(window),
        qk_scale=LOG2_E.value / heads.dim**0.5 if scale is None else LOG2_E.value * scale,
        NUM_KV_HEADS=heads.kv,
        GROUP_SIZE=heads.group,
        HEAD_DIM=heads.dim,
        BLOCK_M=tile.block_m,
        DECODE_BLOCK_M=tiling.decode_block_m,
        MERGE_BLOCK_M=merge_block_m,
        BLOCK_N=tile.block_n,
        BLOCK_D=tile.block_k,
        NUM_STAGES=tile.num_stages,
        MERGE_UNROLL=merge_unroll,
        MASK_ALL=tile.plain or tile.block_m == tiling.decode_block_m,
        SCALE_PITCH=cache.scale_pitch,
        PLAIN=tile.plain and cache.scales is not None,
        num_warps=tile.num_warps,
        maxnreg=tiling.max_registers,
        enable_fp_fusion=False,  # The compiler would choose what to fuse by the code around it.
    )
