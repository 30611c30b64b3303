"""Paged grouped-query attention.

The query heads that share a KV head are rows of one tile, so each page is read once for them all.
Prefill chunks are tiled along their tokens. A decode row has too little work for that, so its
context is split over programs, and a second kernel merges their parts (flash decoding).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.ops.paging import PAGE, slot_of
from dovetail_kernels.interface import KVCache, PagedBatch

_NO_WINDOW = 1 << 30
_LOG2_E = 1.4426950408889634
_PROGRAMS = 1024  # This gives several programs to each multiprocessor of the largest GPUs.
_MAX_SPLITS = tl.constexpr(32)
_SPAN_STEP = tl.constexpr(128)


@triton.jit
def _attend(
    q: tl.tensor,
    positions: tl.tensor,
    cache: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """An online softmax from `start` to `stop`. Returns weighted values, peak and total weight.

    Slots from `stop` on are never loaded: they may hold another sequence's infinities.
    """
    keys, values, pages = cache
    dims = tl.arange(0, q.shape[1])[None, :]
    sums = tl.zeros(q.shape, tl.float32)
    peak = tl.full([q.shape[0]], -1e30, tl.float32)
    total = tl.zeros([q.shape[0]], tl.float32)
    for first in range(start, stop, KEYS):
        at = first + tl.arange(0, KEYS)
        page = tl.load(pages + at // PAGE, at < stop, 0)
        places = slot_of(page, head, at, KV_HEADS, DIM)[:, None] + dims
        inside = (at < stop)[:, None] & (dims < DIM)
        k = tl.load(keys + places, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        age = positions[:, None] - at[None, :]
        seen = (age >= 0) & (age < window) & (at < stop)[None, :]
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        v = tl.load(values + places, inside, 0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        peak = new_peak
    return sums, peak, total


@triton.jit(do_not_specialize=["first_row", "row_count", "window"])
def _attend_chunks(
    qkv: tl.tensor,
    positions: tl.tensor,
    first_page: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    first_row: int,
    row_count: int,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """A program takes adjacent rows, and makes one pass for each sequence among them."""
    tokens: tl.constexpr = QUERIES // GROUP
    head = tl.program_id(1)
    # The last rows of a chunk have the most to read, so they start first.
    row = first_row + (tl.num_programs(0) - 1 - tl.program_id(0)) * tokens
    end = tl.minimum(row + tokens, row_count)
    rows = row + tl.arange(0, QUERIES) // GROUP
    members = head * GROUP + tl.arange(0, QUERIES) % GROUP
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    present = rows < end
    source = (rows.to(tl.int64) * (GROUP + 2) * KV_HEADS + members) * DIM
    target = (rows.to(tl.int64) * GROUP * KV_HEADS + members) * DIM
    q = tl.load(qkv + source[:, None] + dims, present[:, None] & (dims < DIM), 0.0)
    at = tl.load(positions + rows, present, -1)
    owners = tl.load(first_page + rows, present, -1)
    while row < end:
        owner = tl.load(first_page + row)
        mine = owners == owner
        start = tl.maximum(tl.load(positions + row) + 1 - window, 0) // PAGE * PAGE
        stop = tl.max(tl.where(mine, at, -1)) + 1
        cache = keys, values, pages + owner
        sums, _, total = _attend(
            q, at, cache, head, start, stop, window, scale, KV_HEADS, DIM, KEYS
        )
        result = (sums / tl.maximum(total, 1e-30)[:, None]).to(out.dtype.element_ty)
        tl.store(out + target[:, None] + dims, result, mine[:, None] & (dims < DIM))
        row = tl.max(tl.where(mine, rows, row)) + 1


@triton.jit
def _split(position: tl.tensor, window: int, splits: int) -> tl.tuple:
    """Where a row's context starts, and how much of it goes to each program."""
    start = tl.maximum(position + 1 - window, 0) // PAGE * PAGE
    steps = tl.cdiv(position + 1 - start, splits * _SPAN_STEP)
    return start, tl.maximum(steps, 1) * _SPAN_STEP


@triton.jit(do_not_specialize=["window", "splits"])
def _attend_decode_rows(
    qkv: tl.tensor,
    positions: tl.tensor,
    first_page: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    splits: int,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    split = tl.program_id(2)
    position = tl.load(positions + row)
    start, span = _split(position, window, splits)
    start += split * span
    if start > position:
        return
    stop = tl.minimum(start + span, position + 1)
    members = head * GROUP + tl.arange(0, QUERIES)
    present = tl.arange(0, QUERIES) < GROUP
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    inside = present[:, None] & (dims < DIM)
    q = tl.load(qkv + ((row * (GROUP + 2) * KV_HEADS + members) * DIM)[:, None] + dims, inside, 0.0)
    at = tl.zeros([QUERIES], tl.int32) + position
    cache = keys, values, pages + tl.load(first_page + row)
    sums, peak, total = _attend(q, at, cache, head, start, stop, window, scale, KV_HEADS, DIM, KEYS)
    part = (row * GROUP * KV_HEADS + members) * splits + split
    tl.store(parts + part[:, None] * DIM + dims, sums / total[:, None], inside)
    tl.store(log_totals + part, peak + tl.log2(total), present)


@triton.jit(do_not_specialize=["window", "splits"])
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    splits: int,
    window: int,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Merge the parts of one head of one row. A padding row has none, and gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    query = row * tl.num_programs(1) + tl.program_id(1)
    position = tl.load(positions + row)
    start, span = _split(position, window, splits)
    split = tl.arange(0, _MAX_SPLITS)
    dims = tl.arange(0, DIM_BLOCK)
    used = start + split * span <= position
    part = query * splits + split
    logs = tl.load(log_totals + part, used, -1e30)
    weights = tl.exp2(logs - tl.max(logs))
    inside = used[:, None] & (dims < DIM)[None, :]
    values = tl.load(parts + part[:, None] * DIM + dims[None, :], inside, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + query * DIM + dims, merged.to(out.dtype.element_ty), dims < DIM)


def attention(
    qkv: Tensor,
    batch: PagedBatch,
    cache: KVCache,
    window: int | None,
    out: Tensor,
    scale: float | None,
) -> None:
    heads, rows, decode_rows = cache.heads, len(qkv), batch.num_decode_rows
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    dim_block = max(16, triton.next_power_of_2(heads.dim))
    group_block = max(16, triton.next_power_of_2(heads.group))
    # Tiles of at most 16 KiB, so that the smallest GPUs' 99 KiB of shared memory is enough.
    tile_rows = max(16, min(64, 16384 // (dim_block * qkv.itemsize)))
    inputs = qkv, batch.positions, batch.first_page, batch.pages, cache.keys, cache.values
    shared = {
        "window": window,
        "scale": _LOG2_E / heads.dim**0.5 if scale is None else _LOG2_E * scale,
        "KV_HEADS": heads.kv,
        "GROUP": heads.group,
        "DIM": heads.dim,
        "DIM_BLOCK": dim_block,
        "KEYS": tile_rows,
        "num_stages": 2,
    }
    if decode_rows:
        splits = min(max(_PROGRAMS // (decode_rows * heads.kv), 4), _MAX_SPLITS.value)
        log_totals = qkv.new_empty((decode_rows, heads.query, splits), dtype=torch.float32)
        parts = log_totals.new_empty((*log_totals.shape, heads.dim))
        _attend_decode_rows[(decode_rows, heads.kv, splits)](
            *inputs, parts, log_totals, splits, QUERIES=group_block, num_warps=4, **shared
        )
        _merge_splits[(decode_rows, heads.query)](
            parts, log_totals, batch.positions, out, splits, window, heads.dim, dim_block
        )
    if rows > decode_rows:
        queries = max(2 * tile_rows, group_block)
        _attend_chunks[(triton.cdiv(rows - decode_rows, queries // heads.group), heads.kv)](
            *inputs, out, decode_rows, rows, QUERIES=queries, num_warps=8, **shared
        )
