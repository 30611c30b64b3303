"""Paged grouped-query attention, for any mix of prefill chunks and decode rows.

A task takes one KV head and a few adjacent rows. The queries among them that share a sequence go
through its pages together, with an online softmax. That softmax advances in spans at fixed
positions, and a masked key adds exactly zero, so no query's result depends on the batch.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.gemm.panels import PANEL, multiply
from dovetail_kernels.cpu.ops.paging import PAGE
from dovetail_kernels.cpu.runtime.native import (
    Pointer,
    entry_point,
    function,
    inline,
    present,
    stack,
)
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    count_from,
    exp,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where,
)
from dovetail_kernels.cpu.runtime.thread_pool import Absent, Launch
from dovetail_kernels.interface import MAX_HEAD_DIM, KVCache, PagedBatch

_SPAN = 128
_QUERIES = 48  # At most this many queries go through the pages together.
_SCORES = _QUERIES * _SPAN
_VECTORS = _QUERIES * MAX_HEAD_DIM
_NO_WINDOW = 1 << 30
_LOWEST = float(np.finfo(np.float32).min)


class _AttentionArgs(NamedTuple):
    qkv: Pointer
    positions: Pointer
    first_page: Pointer
    pages: Pointer
    keys: Pointer
    values: Pointer
    sinks: Pointer
    out: Pointer
    rows: int
    row_block: int
    kv_heads: int
    group: int
    dim: int
    window: int
    scale: float


@inline
def _advance_softmax(
    scores: Pointer, width: int, seen: tuple[int, int], state: Pointer, sums: Pointer, dim: int
) -> None:
    """Turn one query's scores for a span into weights, zero outside `seen`.

    `state` is the largest score so far and the sum of the weights; it and `sums` are rescaled.
    """
    low, high = max(seen[0], 0), max(seen[1], 0)
    peaks = splat(state[0])
    for i in range(0, width, WIDTH):
        values = load(scores + i, WIDTH, 0.0)
        if i < low or i + WIDTH > high:
            index = count_from(i)
            values = where((index >= low) & (index < high), values, -np.inf)
            store(scores + i, WIDTH, values)
        peaks = maximum(values, peaks)
    peak = largest(peaks)
    mass = splat(0.0)
    for i in range(0, width, WIDTH):
        weights = exp(load(scores + i, WIDTH, 0.0) - peak)
        store(scores + i, WIDTH, weights)
        mass = mass + weights
    if peak > state[0]:
        shrink = exp(splat(state[0] - peak))
        for i in range(0, dim, WIDTH):
            store(sums + i, WIDTH, load(sums + i, WIDTH, 0.0) * shrink)
        state[0] = peak
        state[1] *= largest(shrink)
    state[1] += total(mass)


@function
def _attend(a: _AttentionArgs, head: int, first: int, count: int) -> None:
    """Attend for `count` queries of one sequence. Query `q` is of row `q // group`."""
    queries, sums = stack(_VECTORS, np.float32), stack(_VECTORS, np.float32)
    scores, zeros = stack(_SCORES, np.float32), stack(PANEL, np.float32)
    states, ends = stack(_SPAN, np.float32), stack(_QUERIES, np.int64)
    padded = (a.dim + PANEL - 1) // PANEL * PANEL
    for i in range(PANEL):
        zeros[i] = 0.0
    for q in range(count):
        row, member = divmod(first + q, a.group)
        source = a.qkv + (row * (a.group + 2) * a.kv_heads + head * a.group + member) * a.dim
        for i in range(0, padded, WIDTH):
            store(queries + (q * padded + i), WIDTH, load(source + i, a.dim - i, 0.0) * a.scale)
            store(sums + (q * padded + i), WIDTH, splat(0.0))
        states[2 * q], states[2 * q + 1] = _LOWEST, 0.0
        if present(a.sinks):
            states[2 * q], states[2 * q + 1] = a.sinks[head * a.group + member], 1.0
        ends[q] = a.positions[row] + 1

    pages = a.pages + a.first_page[first // a.group]
    end = ends[count - 1]
    last_page = (end - 1) // PAGE
    oldest = max(ends[0] - a.window, 0)
    for start in range(oldest // _SPAN * _SPAN, end, _SPAN):
        width = min(_SPAN, end - start)
        # Pages behind the window may belong to other sequences by now, so they are skipped.
        # Their scores stay unwritten, and `_advance_softmax` masks them.
        skipped = max(oldest - start, 0) // PAGE * PAGE
        for offset in range(skipped, width, PAGE):
            index = (start + offset) // PAGE
            here = pages[index] * a.kv_heads + head
            following = pages[min(index + 1, last_page)] * a.kv_heads + head
            keys, upcoming = a.keys + here * a.dim * PAGE, a.keys + following * a.dim * PAGE
            scored = (scores + offset, _SPAN)
            multiply(count, a.dim, keys, (queries, padded), (zeros, 0), scored, upcoming)
        for q in range(count):
            seen = (ends[q] - a.window - start, ends[q] - start)
            _advance_softmax(
                scores + q * _SPAN, width, seen, states + 2 * q, sums + q * padded, padded
            )
        for offset in range(skipped, width, PAGE):
            index = (start + offset) // PAGE
            here = pages[index] * a.kv_heads + head
            following = pages[min(index + 1, last_page)] * a.kv_heads + head
            # Only written slots are read: the rest may hold another sequence's infinities.
            depth = min(PAGE, width - offset)
            weights = (scores + offset, _SPAN)
            for d in range(0, padded, PANEL):
                values = a.values + (here * padded + d) * PAGE
                upcoming = a.values + (following * padded + d) * PAGE
                target = (sums + d, padded)
                multiply(count, depth, values, weights, target, target, upcoming)

    for q in range(count):
        row, member = divmod(first + q, a.group)
        out = a.out + ((row * a.kv_heads + head) * a.group + member) * a.dim
        for i in range(0, a.dim, WIDTH):
            store(out + i, a.dim - i, load(sums + (q * padded + i), WIDTH, 0.0) / states[2 * q + 1])


@entry_point
def _attention(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    # The last rows of a chunk have the most to read, so they are claimed first.
    block, head = divmod(task, a.kv_heads)
    stop = a.rows - block * a.row_block
    row = max(stop - a.row_block, 0)
    while row < stop:
        after = row + 1
        while after < stop and a.first_page[after] == a.first_page[row]:
            after += 1
        for first in range(row * a.group, after * a.group, _QUERIES):
            _attend(a, head, first, min(_QUERIES, after * a.group - first))
        row = after


def attention(
    qkv: Tensor,
    batch: PagedBatch,
    cache: KVCache,
    window: int | None,
    out: Tensor,
    scale: float | None,
    sinks: Tensor | None,
    threads: int,
) -> Launch:
    rows, heads = len(qkv), cache.heads
    row_block = max(1, min(_QUERIES // heads.group, rows * heads.kv // (8 * threads)))
    arguments = _AttentionArgs(
        qkv=qkv,
        positions=batch.positions,
        first_page=batch.first_page,
        pages=batch.pages,
        keys=cache.keys,
        values=cache.values,
        sinks=Absent() if sinks is None else sinks,
        out=out,
        rows=rows,
        row_block=row_block,
        kv_heads=heads.kv,
        group=heads.group,
        dim=heads.dim,
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        scale=1.0 / math.sqrt(heads.dim) if scale is None else float(scale),
    )
    return Launch(_attention, -(-rows // row_block) * heads.kv, arguments)
