"""Paged grouped-query attention, for any mix of prefill chunks and decode rows.

A task takes one KV head and a few adjacent rows. The queries among them that share a sequence go
through its pages together, with an online softmax. That softmax advances in spans at fixed
positions, and a masked key adds exactly zero, so no query's result depends on the batch.

Each segment of positions gets a softmax of its own, and these are merged in order. So when a step
has few rows, several threads can share one head's context, with the same result.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.attention import fp8, softmax
from dovetail_kernels.cpu.attention.paging import PAGE, PanelCache
from dovetail_kernels.cpu.attention.softmax import STATE
from dovetail_kernels.cpu.linear.bf16 import store_inputs
from dovetail_kernels.cpu.linear.floats import HAS_DOUBLE_TILE, multiply
from dovetail_kernels.cpu.linear.matmul import typed
from dovetail_kernels.cpu.linear.panels import PANEL, count_panels
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.cpu.runtime.native import (
    Pointer,
    entry_point,
    function,
    inline,
    stack,
)
from dovetail_kernels.cpu.runtime.program import Absent, Launch, row_grain
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    copy,
    load,
)
from dovetail_kernels.interface.attention import MAX_HEAD_DIM, PagedBatch
from dovetail_kernels.kv_pages import SCALE_DTYPE

_SPAN = 128
_SEGMENT = 512
_QUERIES = 48  # At most this many queries go through the pages together.
_SCORES = _QUERIES * _SPAN
_TALLY = STATE + MAX_HEAD_DIM
_VECTORS = _QUERIES * _TALLY
_ENDLESS = 1 << 30
# With a literal stride, Numba would compile `multiply` once more.
_SCORE_STRIDE = np.int64(_SPAN)
_NO_STRIDE = np.int64(0)
_TWO_PANELS = 2 * PANEL
_AHEAD = 2 * PAGE  # A page prefetches the one that is read so many positions later.


class _AttentionArgs(NamedTuple):
    qkv: Pointer
    positions: Pointer
    horizons: Pointer
    first_page: Pointer
    pages: Pointer
    keys: Pointer
    values: Pointer
    scales: Pointer
    scale_pitch: int
    sinks: Pointer
    kept: Pointer  # [segments, rows, query heads] tallies, if there are several parts
    out: Pointer
    rows: int
    row_block: int
    parts: int
    kv_heads: int
    group: int
    dim: int
    padded: int
    window: int
    scale: float


class _Queries(NamedTuple):
    head: int
    size: int
    pages: Pointer
    starts: Pointer  # A query sees the keys from its start to before its end. Neither ever falls.
    ends: Pointer
    vectors: Pointer
    tallies: Pointer


@inline
def _query_head(a: _AttentionArgs, head: int, query: int) -> tuple[int, int]:
    """The row and the query head of one of a KV head's queries."""
    row, member = divmod(query, a.group)
    return row, head * a.group + member


@inline
def _keys(a: _AttentionArgs, q: _Queries, position: int) -> Pointer:
    return a.keys + (q.pages[position // PAGE] * a.kv_heads + q.head) * a.dim * PAGE


@inline
def _values(a: _AttentionArgs, q: _Queries, position: int) -> Pointer:
    return a.values + (q.pages[position // PAGE] * a.kv_heads + q.head) * a.padded * PAGE


@inline
def _scales(a: _AttentionArgs, q: _Queries, position: int) -> Pointer:
    first = (q.pages[position // PAGE] * a.kv_heads + q.head) * a.scale_pitch
    return a.scales + 2 * (first + position % PAGE)


@inline
def _upcoming(a: _AttentionArgs, q: _Queries, first: int, stop: int, read: int) -> Pointer:
    """The page to prefetch after `read` positions. A span reads its keys, and then its values."""
    whole = (stop - first + PAGE - 1) // PAGE * PAGE
    position = first + read + _AHEAD
    if position < stop:
        return _keys(a, q, position)
    if position - whole < stop:
        return _values(a, q, position - whole)
    if position - whole < q.ends[q.size - 1]:
        return _keys(a, q, position - whole)
    # The next task is usually the next head's, whose first pages follow this head's.
    return _keys(a, q, min(position - first - 2 * whole, stop - 1)) + a.dim * PAGE


@inline
def _score(a: _AttentionArgs, q: _Queries, first: int, stop: int, scores: Pointer) -> None:
    zeros = stack(_TWO_PANELS, np.float32)
    for i in range(_TWO_PANELS):
        zeros[i] = 0.0
    vectors = (q.vectors, a.padded)
    pages = (stop - first + PAGE - 1) // PAGE
    paired = pages // 2 * 2 * PAGE if HAS_DOUBLE_TILE else 0
    for read in range(0, paired, 2 * PAGE):
        both = (_keys(a, q, first + read), _keys(a, q, first + read + PAGE))
        fetched = (_upcoming(a, q, first, stop, read), _upcoming(a, q, first, stop, read + PAGE))
        out = (scores + read, _SCORE_STRIDE)
        multiply(q.size, a.dim, both, vectors, (zeros, _NO_STRIDE), out, fetched)
    for read in range(paired, pages * PAGE, PAGE):
        keys = (_keys(a, q, first + read),)
        upcoming = (_upcoming(a, q, first, stop, read),)
        out = (scores + read, _SCORE_STRIDE)
        multiply(q.size, a.dim, keys, vectors, (zeros, _NO_STRIDE), out, upcoming)


@inline
def _weigh(a: _AttentionArgs, q: _Queries, first: int, stop: int, scores: Pointer) -> None:
    pitch = STATE + a.padded
    half = PANEL * PAGE
    keys_read = (stop - first + PAGE - 1) // PAGE * PAGE
    for position in range(first, stop, PAGE):
        values = _values(a, q, position)
        upcoming = _upcoming(a, q, first, stop, keys_read + position - first)
        # Only written slots are read: the rest may hold another sequence's infinities.
        depth = min(PAGE, stop - position)
        weights = (scores + (position - first), _SCORE_STRIDE)
        paired = a.padded // _TWO_PANELS * _TWO_PANELS if HAS_DOUBLE_TILE else 0
        for d in range(0, paired, _TWO_PANELS):
            both = (values + d * PAGE, values + (d * PAGE + half))
            fetched = (upcoming + d * PAGE, upcoming + (d * PAGE + half))
            target = (q.tallies + (STATE + d), pitch)
            multiply(q.size, depth, both, weights, target, target, fetched)
        for d in range(paired, a.padded, PANEL):
            target = (q.tallies + (STATE + d), pitch)
            panel = (values + d * PAGE,)
            multiply(q.size, depth, panel, weights, target, target, (upcoming + d * PAGE,))


@function
def _add_span(a: _AttentionArgs, q: _Queries, start: int, scores: Pointer) -> None:
    pitch = STATE + a.padded
    width = min(_SPAN, q.ends[q.size - 1] - start)
    # Pages behind the window may belong to other sequences by now, so they are skipped.
    # Their scores stay unwritten, and `softmax.advance` masks them.
    skipped = max(q.starts[0] - start, 0) // PAGE * PAGE
    scaled = fp8.is_fp8(a.keys)
    if scaled:
        for slot in range(skipped, width, PAGE):
            fp8.prefetch_scales(_scales(a, q, start + slot), PAGE)
    _score(a, q, start + skipped, start + width, scores + skipped)

    key_scales = stack(_SPAN, np.float32)
    value_scales = stack(_SPAN, np.float32)
    if scaled:
        for slot in range(skipped, width, WIDTH):
            fp8.unpack_scales(_scales(a, q, start + slot), slot, width, key_scales, value_scales)
    for i in range(q.size):
        own = scores + i * _SPAN
        seen = (q.starts[i] - start, q.ends[i] - start)
        if scaled:
            fp8.rescale(own, key_scales, skipped, width)
        softmax.advance(a.values, own, width, seen, q.tallies + i * pitch, a.padded)
        if scaled:
            fp8.rescale(own, value_scales, skipped, width)
    _weigh(a, q, start + skipped, start + width, scores + skipped)


@function
def _attend(a: _AttentionArgs, head: int, first: int, count: int, part: int) -> None:
    """Attend for `count` of a KV head's queries, which are of one sequence."""
    pages = a.pages + a.first_page[first // a.group]
    vectors = stack(_VECTORS, np.float32)
    tallies = stack(_VECTORS, np.float32)
    starts = stack(_QUERIES, np.int64)
    ends = stack(_QUERIES, np.int64)
    q = _Queries(head, count, pages, starts, ends, vectors, tallies)
    merged = stack(_VECTORS, np.float32)
    scores = stack(_SCORES, np.float32)
    pitch = STATE + a.padded
    for i in range(count):
        row, own = _query_head(a, head, first + i)
        source = a.qkv + (row * (a.group + 2) * a.kv_heads + own) * a.dim
        for d in range(0, a.padded, WIDTH):
            scaled = load(source + d, a.dim - d, 0.0) * a.scale
            store_inputs(a.keys, vectors + i * a.padded, d, scaled)
        softmax.clear(merged + i * pitch, a.padded)
        softmax.add_sink(merged + i * pitch, a.sinks, own)
        starts[i] = a.positions[row] + 1 - a.window
        ends[i] = a.horizons[row] + 1

    oldest = max(starts[0], 0)
    end = ends[count - 1]
    for segment in range(oldest // _SEGMENT + part, (end - 1) // _SEGMENT + 1, a.parts):
        for i in range(count):
            softmax.clear(tallies + i * pitch, a.padded)
        start = max(segment * _SEGMENT, oldest // _SPAN * _SPAN)
        for span in range(start, min((segment + 1) * _SEGMENT, end), _SPAN):
            _add_span(a, q, span, scores)
        for i in range(count):
            if a.parts > 1:
                copy(tallies + i * pitch, _kept(a, head, first + i, segment), pitch)
            else:
                softmax.merge(merged + i * pitch, tallies + i * pitch, a.padded)
    for i in range(count if a.parts == 1 else 0):
        row, own = _query_head(a, head, first + i)
        softmax.finish(
            merged + i * pitch, a.dim, a.out + (row * a.kv_heads * a.group + own) * a.dim
        )


@inline
def _kept(a: _AttentionArgs, head: int, query: int, segment: int) -> Pointer:
    row, own = _query_head(a, head, query)
    return a.kept + (((segment * a.rows + row) * a.kv_heads * a.group) + own) * (STATE + a.padded)


@entry_point
def _attention(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    part, task = divmod(task, (a.rows + a.row_block - 1) // a.row_block * a.kv_heads)
    # The last rows of a chunk have the most to read, so they are claimed first.
    block, head = divmod(task, a.kv_heads)
    stop = a.rows - block * a.row_block
    row = max(stop - a.row_block, 0)
    while row < stop:
        after = row + 1
        while after < stop and a.first_page[after] == a.first_page[row]:
            after += 1
        for first in range(row * a.group, after * a.group, _QUERIES):
            _attend(a, head, first, min(_QUERIES, after * a.group - first), part)
        row = after


@entry_point
def _merge_segments(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    merged = stack(_TALLY, np.float32)
    query, head = divmod(task, a.kv_heads)
    row, own = _query_head(a, head, query)
    softmax.clear(merged, a.padded)
    softmax.add_sink(merged, a.sinks, own)
    oldest = max(a.positions[row] + 1 - a.window, 0)
    for segment in range(oldest // _SEGMENT, a.horizons[row] // _SEGMENT + 1):
        softmax.merge(merged, _kept(a, head, query, segment), a.padded)
    softmax.finish(merged, a.dim, a.out + (row * a.kv_heads * a.group + own) * a.dim)


def attention(
    qkv: Tensor,
    batch: PagedBatch,
    cache: PanelCache,
    window: int | None,
    out: Tensor,
    scale: float | None,
    sinks: Tensor | None,
    runtime: CpuRuntime,
) -> list[Launch]:
    threads = runtime.threads
    rows = len(qkv)
    heads = cache.heads
    row_block = max(1, min(_QUERIES // heads.group, rows * heads.kv // (8 * threads)))
    padded = count_panels(heads.dim) * PANEL
    tasks = -(-rows // row_block) * heads.kv
    # Too few tasks to keep the threads equally busy are cut into a multiple of their number.
    parts = threads // math.gcd(tasks, threads) if tasks < 4 * threads else 1
    segments = -(-(batch.max_positions or len(batch.pages) * PAGE) // _SEGMENT) * (parts > 1)
    arguments = _AttentionArgs(
        qkv=qkv,
        positions=batch.positions,
        horizons=batch.horizons,
        first_page=batch.first_page,
        pages=batch.pages,
        keys=typed(cache.keys, None, cache.tile),
        values=typed(cache.values, None, cache.tile),
        scales=Absent(SCALE_DTYPE) if cache.scales is None else cache.scales,
        scale_pitch=cache.scale_pitch,
        sinks=Absent() if sinks is None else sinks,
        kept=runtime.scratch.take((segments, rows, heads.query, STATE + padded), torch.float32),
        out=out,
        rows=rows,
        row_block=row_block,
        parts=parts,
        kv_heads=heads.kv,
        group=heads.group,
        dim=heads.dim,
        padded=padded,
        window=min(window or _ENDLESS, _ENDLESS),
        scale=1.0 / math.sqrt(heads.dim) if scale is None else float(scale),
    )
    merging = Launch(_merge_segments, rows * heads.query, arguments, row_grain(4 * padded))
    return [Launch(_attention, tasks * parts, arguments), *[merging] * (parts > 1)]
