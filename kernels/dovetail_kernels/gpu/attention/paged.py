"""Paged grouped-query attention, for prompts, drafts and decode rows alike.

A tile holds adjacent tokens of one sequence, each with the query heads that share a KV head, so a
page is read once for them all. A program takes one item of the step's work list: a tile and a part
of its context. A second kernel merges the parts of tiles that were split (flash decoding).

With `batch_invariant`, a row's result is defined by its position: one softmax for each span of its
context, merged from the first to the last. A program merges the spans that it has in registers, and
`_merge_parts` goes on from there, so the bits do not depend on where a tile is split. Every row
goes through the same compiled kernel, whose blocks of keys also lie at fixed positions. A block
that only a row's neighbours see multiplies that row's sums by one and adds zero.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.attention import work_list
from dovetail_kernels.gpu.attention.paging import PAGE, TritonCache, slot_of
from dovetail_kernels.interface.attention import PagedBatch

_NO_WINDOW = 1 << 30
_LOG2_E = tl.constexpr(1.4426950408889634)
_ITEM_WIDTH = tl.constexpr(work_list.ITEM_WIDTH)
_MERGED_HEADS = 4
_PARTS_IN_FLIGHT = tl.constexpr(8)
_NO_PEAK = tl.constexpr(-1e30)  # It is finite, so that the difference of two is not NaN.


@triton.jit
def _empty(ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr) -> tl.tuple:
    """A softmax over no keys: weighted values, the peak score and the total weight."""
    sums = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
    return sums, tl.full([ROWS], _NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """The softmax over two sets of keys. If either is empty, it is exactly the other."""
    sums, peak, total = earlier
    later_sums, later_peak, later_total = later
    new_peak = tl.maximum(peak, later_peak)
    shrink = tl.exp2(peak - new_peak)
    later_shrink = tl.exp2(later_peak - new_peak)
    sums = sums * shrink[:, None] + later_sums * later_shrink[:, None]
    return sums, new_peak, total * shrink + later_total * later_shrink


@triton.jit
def _normalise(
    softmax: tl.tuple, sinks: tl.tensor, heads: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """A head's sink takes its share of the total weight, and adds no value."""
    sums, peak, total = softmax
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads, present, 0.0) * _LOG2_E - peak)
    return sums * tl.div_rn(1.0, tl.maximum(total, 1e-30))[:, None]


@triton.jit
def _attend(
    q: tl.tensor,
    positions: tl.tensor,
    cache: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    window: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """An online softmax over the keys from `start` to `stop`.

    No other slot is loaded: it may be in a freed page, or hold another sequence's infinities.
    """
    keys, values, pages, head = cache
    dims = tl.arange(0, q.shape[1])[None, :]
    sums, peak, total = _empty(q.shape[0], q.shape[1])
    for first in range(start // KEYS * KEYS, stop, KEYS):
        at = first + tl.arange(0, KEYS)
        wanted = (at >= start) & (at < stop)
        page = tl.load(pages + at // PAGE, wanted, 0)
        places = slot_of(page, head, at, KV_HEADS, DIM)[:, None] + dims
        inside = wanted[:, None] & (dims < DIM)
        k = tl.load(keys + places, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        # As an unsigned number, the age of a later key is past every window.
        age = (positions[:, None] - at[None, :]).to(tl.uint32)
        scores = tl.where(age < window.to(tl.uint32), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        v = tl.load(values + places, inside, 0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        peak = new_peak
    return sums, peak, total


@triton.jit(do_not_specialize=["items_offset", "window"])
def _attend_tiles(
    qkv: tl.tensor,
    positions: tl.tensor,
    first_page: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    work: tl.tensor,
    part_sums: tl.tensor,
    part_weights: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    items_offset: int,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
    INVARIANT: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    item = work + items_offset + tl.program_id(0) // KV_HEADS * _ITEM_WIDTH
    row = tl.load(item)
    tokens = tl.load(item + 1)
    split = tl.load(item + 2)
    splits = tl.load(item + 3)
    if tokens == 0:
        return
    head = tl.program_id(0) % KV_HEADS
    token = tl.arange(0, QUERIES) // GROUP
    members = head * GROUP + tl.arange(0, QUERIES) % GROUP
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    present = token < tokens
    inside = present[:, None] & (dims < DIM)
    tile = qkv + row.to(tl.int64) * ((GROUP + 2) * KV_HEADS * DIM)
    q = tl.load(
        tile + ((token * (GROUP + 2) * KV_HEADS + members) * DIM)[:, None] + dims, inside, 0.0
    )
    position = tl.load(positions + row)
    at = position + token * CAUSAL
    cache = keys, values, pages + tl.load(first_page + row), head
    oldest = tl.maximum(position + 1 - window, 0)
    end = position + (tokens if CAUSAL else 1)
    base = oldest // SPAN
    spans = tl.cdiv(end, SPAN) - base
    if INVARIANT:
        # Only the earliest spans can be merged here, so each later split takes a single one.
        last = base + spans - splits + split
        softmax = _empty(QUERIES, DIM_BLOCK)
        for span in range(tl.where(split == 0, base, last), last + 1):
            start = tl.maximum(span * SPAN, oldest)
            stop = tl.minimum((span + 1) * SPAN, end)
            softmax = _merge(
                softmax, _attend(q, at, cache, start, stop, window, scale, KV_HEADS, DIM, KEYS)
            )
    else:
        start = tl.maximum((base + spans * split // splits) * SPAN, oldest)
        stop = tl.minimum((base + spans * (split + 1) // splits) * SPAN, end)
        softmax = _attend(q, at, cache, start, stop, window, scale, KV_HEADS, DIM, KEYS)
    sums, peak, total = softmax
    if splits == 1:
        target = out + row.to(tl.int64) * (GROUP * KV_HEADS * DIM)
        target += ((token * GROUP * KV_HEADS + members) * DIM)[:, None] + dims
        tl.store(
            target, _normalise(softmax, sinks, members, present).to(out.dtype.element_ty), inside
        )
    else:
        part = (tl.load(work + row) + token * splits + split) * (GROUP * KV_HEADS) + members
        tl.store(part_sums + part[:, None] * DIM + dims, sums, inside)
        tl.store(part_weights + 2 * part, peak, present)
        tl.store(part_weights + 2 * part + 1, total, present)


@triton.jit
def _merge_parts(
    work: tl.tensor,
    part_sums: tl.tensor,
    part_weights: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Merge a row's parts in order, for a few heads. A row of padding has none, and gets zeros."""
    row = tl.program_id(0)
    first = tl.load(work + row)
    end = tl.load(work + row + 1)
    if (first == end) & (tl.load(positions + row) >= 0):
        return
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    softmax = _empty(HEAD_BLOCK, DIM_BLOCK)
    for start in range(first, end, _PARTS_IN_FLIGHT):
        # The loop is unrolled so that the loads, which do not wait for the merges, can overlap.
        for step in tl.static_range(_PARTS_IN_FLIGHT):
            part = (start + step) * HEADS + heads
            used = (heads < HEADS) & (part < end * HEADS)
            sums = tl.load(
                part_sums + part[:, None] * DIM + dims, used[:, None] & (dims < DIM), 0.0
            )
            peak = tl.load(part_weights + 2 * part, used, _NO_PEAK)
            softmax = _merge(softmax, (sums, peak, tl.load(part_weights + 2 * part + 1, used, 0.0)))
    target = out + ((row.to(tl.int64) * HEADS + heads) * DIM)[:, None] + dims
    merged = _normalise(softmax, sinks, heads, heads < HEADS).to(out.dtype.element_ty)
    tl.store(target, merged, (heads < HEADS)[:, None] & (dims < DIM))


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
    rows = len(qkv)
    work = batch.work_list
    offset = work_list.items_offset(rows)
    if work is None or len(work) <= offset:
        raise ValueError(f"The batch needs the work list that plan_attention gives {rows} rows.")
    parts = tiling.max_parts(rows), heads.query
    part_sums = qkv.new_empty((*parts, heads.dim), dtype=torch.float32)
    part_weights = qkv.new_empty((*parts, 2), dtype=torch.float32)
    # Both kernels must round a merge alike, so the compiler may not choose which products to fuse.
    fuses = not tiling.batch_invariant
    _attend_tiles[((len(work) - offset) // work_list.ITEM_WIDTH * heads.kv,)](
        *(qkv, batch.horizons, batch.first_page, batch.pages, cache.keys, cache.values),
        *(work, part_sums, part_weights, sinks, out, offset),
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        scale=_LOG2_E.value / heads.dim**0.5 if scale is None else _LOG2_E.value * scale,
        KV_HEADS=heads.kv,
        GROUP=heads.group,
        DIM=heads.dim,
        DIM_BLOCK=tiling.dim_block,
        QUERIES=tiling.queries,
        KEYS=tiling.keys,
        SPAN=tiling.span,
        INVARIANT=tiling.batch_invariant,
        CAUSAL=int(batch.last_positions is None),
        num_warps=16 if heads.dim > 256 else 4 if qkv.itemsize == 2 else 8,  # Fewer would spill.
        num_stages=3,  # A stage goes to the page table. With fewer, no key is loaded ahead.
        enable_fp_fusion=fuses,
    )
    _merge_parts[(rows, triton.cdiv(heads.query, _MERGED_HEADS))](
        *(work, part_sums, part_weights, batch.positions, sinks, out),
        HEADS=heads.query,
        DIM=heads.dim,
        HEAD_BLOCK=_MERGED_HEADS,
        DIM_BLOCK=tiling.dim_block,
        num_warps=4,
        enable_fp_fusion=fuses,
    )
