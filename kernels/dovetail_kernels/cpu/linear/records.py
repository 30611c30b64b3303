"""Rounds each run of 32 inputs to int8 under a scale of its own, for the tiles of `int8.py`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from dovetail_kernels.cpu.linear.codes import RUN, BlockLayout
from dovetail_kernels.cpu.linear.unpacking import pairs_of_quad, zero_point
from dovetail_kernels.cpu.runtime.memory import Scratch
from dovetail_kernels.cpu.runtime.native import (
    I8,
    I32,
    Pointer,
    Signed,
    cast,
    emit_store,
    entry_point,
    inline,
    present,
    stack,
)
from dovetail_kernels.cpu.runtime.program import Absent, Launch
from dovetail_kernels.cpu.runtime.simd import (
    FLOATS,
    ROUND,
    WIDTH,
    Vector,
    fma,
    load,
    maximum,
    row_maxima,
    row_totals,
    splat,
    store,
)
from dovetail_kernels.quantised import Scheme

RECORD = RUN + 12
"""The bytes of a rounded run: its codes, its scale, where its sum starts, and one more word.

That is where the second group's sum starts if the run has two, and otherwise the run's total.
Records are stored run by run, so a tile reads those of all its rows in one sweep.
"""

QUADS = RUN // 4
_TASK_ROWS = 16  # These rows' records fill whole cache lines.
_TASK_RECORDS = 256
_SQUARE = WIDTH * WIDTH
_LAST_WORDS = 3 * WIDTH
_GATHERED = WIDTH * RUN


class _RecordsArgs(NamedTuple):
    x: Pointer
    order: Pointer
    out: Pointer
    rows: int
    depth: int
    task_runs: int
    bits: int
    group: int
    zero_point: int


@intrinsic(prefer_literal=True)
def _store_quads(_: Any, record: Any, low: Any, high: Any, bits: Any) -> Signed:
    """Store the lowest byte of each float, in the order in which codes of these bits are read."""
    if not isinstance(bits, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        quads = (pairs_of_quad(bits.literal_value, quad) for quad in range(QUADS))
        order = [2 * pair + odd for pairs in quads for odd in range(2) for pair in pairs]
        words = (builder.bitcast(half, ir.VectorType(I32, WIDTH)) for half in args[1:3])
        codes = [builder.trunc(half, ir.VectorType(I8, WIDTH)) for half in words]
        emit_store(
            builder, args[0], 0, builder.shuffle_vector(*codes, ir.VectorType(I32, RUN)(order))
        )

    return types.void(record, FLOATS, FLOATS, bits), emit


@inline
def _find_scales(x: Pointer, count: int) -> Vector:
    square = stack(_SQUARE, np.float32)
    for run in range(count):
        low = load(x + run * RUN, WIDTH, 0.0)
        high = load(x + (run * RUN + WIDTH), WIDTH, 0.0)
        sizes = maximum(maximum(low, low * -1.0), maximum(high, high * -1.0))
        store(square + run * WIDTH, WIDTH, sizes)
    _clear_rows(square, count)
    return maximum(row_maxima(square) * np.float32(1 / 127), np.float32(1e-30))


@inline
def _clear_rows(square: Pointer, first: int) -> None:
    for row in range(first, WIDTH):
        store(square + row * WIDTH, WIDTH, splat(0.0))


@inline
def _round_runs(a: _RecordsArgs, x: Pointer, count: int, records: Pointer) -> None:
    """Round up to `WIDTH` adjacent runs. What belongs to a whole run is computed in one lane."""
    scales = _find_scales(x, count)
    inverses = stack(WIDTH, np.float32)
    store(inverses, WIDTH, splat(1.0) / scales)
    lows = stack(_SQUARE, np.float32)
    sums = stack(_SQUARE, np.float32)
    for run in range(count):
        record = records + run * a.rows * RECORD
        low = fma(load(x + run * RUN, WIDTH, 0.0), inverses[run], ROUND)
        high = fma(load(x + (run * RUN + WIDTH), WIDTH, 0.0), inverses[run], ROUND)
        if a.bits == 4:
            _store_quads(record, low, high, 4)
        else:
            _store_quads(record, low, high, 8)
        store(lows + run * WIDTH, WIDTH, low - ROUND)
        store(sums + run * WIDTH, WIDTH, (low - ROUND) + (high - ROUND))
    _clear_rows(sums, count)
    whole = row_totals(sums)
    words = stack(_LAST_WORDS, np.float32)
    store(words, WIDTH, scales + whole * 0.0)  # NaN, if any input is not finite.
    # The starts take back what the zero point adds.
    if a.group < RUN:
        _clear_rows(lows, count)
        first = row_totals(lows)
        store(words + WIDTH, WIDTH, fma(first, -a.zero_point, ROUND))
        store(words + 2 * WIDTH, WIDTH, fma(whole - first, -a.zero_point, ROUND))
    else:
        store(words + WIDTH, WIDTH, fma(whole, -a.zero_point, ROUND))
        store(words + 2 * WIDTH, WIDTH, scales * whole)
    for run in range(count):
        target = cast(records + (run * a.rows * RECORD + RUN), np.float32)
        for word in range(3):
            target[word] = words[word * WIDTH + run]


@entry_point
def _round_to_int8(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    runs = a.depth // RUN
    gathered = stack(_GATHERED, np.float32)
    block, part = divmod(task, (runs + a.task_runs - 1) // a.task_runs)
    stop = min((part + 1) * a.task_runs, runs)
    for row in range(block * _TASK_ROWS, min((block + 1) * _TASK_ROWS, a.rows)):
        x = a.x + row * a.depth
        for run in range(part * a.task_runs, stop, WIDTH):
            count = min(WIDTH, stop - run)
            for i in range(count * RUN if present(a.order) else 0):
                gathered[i] = x[a.order[run * RUN + i]]
            source = gathered if present(a.order) else x + run * RUN
            _round_runs(a, source, count, a.out + (run * a.rows + row) * RECORD)


def round_rows(
    x: Tensor, scheme: Scheme, order: Tensor | None, scratch: Scratch
) -> tuple[Launch, Tensor]:
    """The records are returned as `[rows, runs, RECORD]`."""
    rows, depth = x.shape
    columns = Absent(torch.int32) if order is None else order
    out = scratch.take((depth // RUN, rows, RECORD), torch.int8)
    task_runs = _TASK_RECORDS // min(rows, _TASK_ROWS) // WIDTH * WIDTH
    tasks = -(-rows // _TASK_ROWS) * -(-len(out) // task_runs)
    arguments = _RecordsArgs(
        x=x,
        order=columns,
        out=out,
        rows=rows,
        depth=depth,
        task_runs=task_runs,
        bits=scheme.bits,
        group=scheme.group,
        zero_point=zero_point(BlockLayout.of(scheme)),
    )
    return Launch(_round_to_int8, tasks, arguments), out.transpose(0, 1)
