"""Multiplying by quantised panels, with 8-bit dot products, which is how `fast` does it.

There are two tiles, and both add the runs in order, so they give the same bits. The streaming one
keeps one run of a panel in registers while all the rows pass by. The wide one is for many rows: it
unpacks several runs of two panels into a buffer, and keeps a few rows' totals in registers.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear.codes import RUN, BlockLayout
from dovetail_kernels.cpu.linear.dots import (
    FLOAT_REGISTER,
    MADD,
    PLAIN,
    VNNI,
    Group,
    RunWriter,
    group_quads,
    group_registers,
    unpack_run,
)
from dovetail_kernels.cpu.linear.panels import PANEL, Strided
from dovetail_kernels.cpu.linear.records import RECORD
from dovetail_kernels.cpu.runtime.native import (
    I64,
    LANES,
    Pointer,
    Signed,
    each_case,
    emit_load,
    emit_prefetch,
    emit_row,
    emit_store,
    function,
    stack,
)
from dovetail_kernels.cpu.runtime.x86 import WORDS

_TOGETHER = {VNNI: 4, MADD: 2, PLAIN: 1}  # So many rows hide each other's latency.
_WIDE_FROM = 16  # From so many rows on, unpacking into a buffer pays.
# The wide tile's sums and totals take 24 of AVX-512's registers.
_WIDE_ROWS = 3
_WIDE_COLUMNS = 4
_WIDE_RUNS = 8  # Their buffer fits in the level 1 cache.
_BUFFER = _WIDE_RUNS * _WIDE_COLUMNS * 12 * LANES


def _run_bytes(at: BlockLayout) -> int:
    return at.size * RUN // at.block


def _places(b: Any, totals: Any, row: Any, count: int) -> list[Any]:
    starts = (b.gep(emit_row(b, totals, row), [I64(i * LANES)]) for i in range(count))
    return [b.bitcast(start, FLOAT_REGISTER.as_pointer()) for start in starts]


@intrinsic
def _stream(_: Any, rows: Any, run: Any, panel: Any, records: Any, totals: Any) -> Signed:
    """Add one run of one panel to the totals."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(panel.dtype.scheme)
        together = _TOGETHER[panel.dtype.tile]
        writer = RunWriter(b, at, panel.dtype.tile)
        ahead = b.add(args[1], I64(1))
        ahead = b.gep(args[2], [b.add(b.mul(ahead, I64(_run_bytes(at))), I64(at.codes))])
        for line in range(0, _run_bytes(at), 64):
            emit_prefetch(b, b.gep(ahead, [I64(line)]))
        halves = [unpack_run(b, at, args[2], args[1], half) for half in range(2)]
        most = b.sub(args[0], b.urem(args[0], I64(together)))
        for start, stop, step in [(I64(0), most, together), (most, args[0], 1)]:
            with cgutils.for_range_slice(b, start, stop, I64(step)) as (row, _):
                places = [_places(b, args[4], b.add(row, I64(r)), 2) for r in range(step)]
                writer.add(halves, b.gep(args[3], [b.mul(row, I64(RECORD))]), places)

    return types.void(types.int64, types.int64, panel, records, totals), emit


def _buffered(b: Any, at: BlockLayout, buffer: Any, run: Any, column: int, part: int) -> Any:
    """Where a group's registers lie in the buffer."""
    parts = len(group_quads(at))
    size = group_registers(at) * LANES
    first = b.add(b.mul(run, I64(_WIDE_COLUMNS * parts)), I64(column * parts + part))
    return b.gep(buffer, [b.mul(first, I64(size))])


@intrinsic
def _unpack(_: Any, panel: Any, size: Any, number: Any, buffer: Any, run: Any) -> Signed:
    """Unpack the run `number` of two panels, as the buffer's run `run`."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(panel.dtype.scheme)
        for column in range(_WIDE_COLUMNS):
            own = b.gep(args[0], [b.mul(args[1], I64(column // 2))])
            for part, group in enumerate(unpack_run(b, at, own, args[2], column % 2)):
                target = _buffered(b, at, args[3], args[4], column, part)
                for i in range(group_registers(at)):
                    emit_store(b, target, i * LANES, group.read(i))

    return types.void(panel, types.int64, types.int64, buffer, types.int64), emit


@intrinsic
def _wide(
    _: Any, rows: Any, runs: Any, buffer: Any, inputs: Any, totals: Any, ahead: Any
) -> Signed:
    """`ahead` is two panels' next bytes, their distance, and how far a run's prefetches advance."""
    stored = ahead[0].dtype

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(stored.scheme)
        upcoming, size, pace = cgutils.unpack_tuple(b, args[5], 3)

        def group(run: Any, column: int, part: int, quads: range) -> Group:
            start = _buffered(b, at, args[2], run, column, part)
            return Group(quads, lambda i: emit_load(b, start, i * LANES, WORDS))

        for count in each_case(b, args[0], _WIDE_ROWS):
            places = [_places(b, args[4], I64(row), _WIDE_COLUMNS) for row in range(count)]
            kept = [[cgutils.alloca_once_value(b, b.load(p, align=4)) for p in r] for r in places]
            with cgutils.for_range(b, args[1]) as run:
                first = b.gep(upcoming, [b.mul(run.index, pace)])
                for start in (first, b.gep(first, [size])):
                    emit_prefetch(b, start, cache=2)
                columns = [
                    [group(run.index, column, *part) for part in enumerate(group_quads(at))]
                    for column in range(_WIDE_COLUMNS)
                ]
                records = emit_row(b, args[3], run.index)
                for line in (64, 128):  # These are the next tile's records.
                    emit_prefetch(b, b.gep(records, [I64(_WIDE_ROWS * RECORD + line)]))
                RunWriter(b, at, stored.tile).add(columns, records, kept)
            for place, running in zip(chain(*places), chain(*kept), strict=True):
                b.store(b.load(running), place, align=4)

    return types.void(types.int64, types.int64, buffer, inputs, totals, ahead), emit


def _multiply_wide(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    buffer = stack(_BUFFER, np.int32)
    all_runs = depth // RUN
    tiles = (rows + _WIDE_ROWS - 1) // _WIDE_ROWS
    run_bytes = size // all_runs
    pace = (run_bytes + tiles - 1) // tiles
    for first in range(0, all_runs, _WIDE_RUNS):
        runs = min(_WIDE_RUNS, all_runs - first)
        for index in range(0, count, 2):
            pair = panels + index * size
            for run in range(runs):
                _unpack(pair, size, first + run, buffer, run)
            upcoming = pair + (2 * size + first * run_bytes)
            if index + 2 == count:
                upcoming = panels + (first + runs) * run_bytes
            for tile in range(tiles):
                row = tile * _WIDE_ROWS
                _wide(
                    min(_WIDE_ROWS, rows - row),
                    runs,
                    buffer,
                    (inputs[0] + (first * inputs[1] + row * RECORD), inputs[1]),
                    (totals[0] + (row * totals[1] + index * PANEL), totals[1]),
                    (upcoming + tile * runs * pace, size, pace),
                )


def _multiply_streaming(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    for run in range(depth // RUN):
        for index in range(count):
            own = (totals[0] + index * PANEL, totals[1])
            _stream(rows, run, panels + index * size, inputs[0] + run * inputs[1], own)


_streaming = function(_multiply_streaming)
_widely = function(_multiply_wide)


def _multiply_either(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    paired = count // 2 * 2 if rows >= _WIDE_FROM else 0
    if paired:
        _widely(rows, depth, panels, size, paired, inputs, totals)
    if paired < count:
        rest = (totals[0] + paired * PANEL, totals[1])
        _streaming(rows, depth, panels + paired * size, size, count - paired, inputs, rest)


def multiplier(tile: str) -> Callable[..., None]:
    """`linear.project` for a form of the tile. The stride of its inputs is that between runs."""
    return _multiply_either if tile == VNNI and LANES == 16 else _multiply_streaming
