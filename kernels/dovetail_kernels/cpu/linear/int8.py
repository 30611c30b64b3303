"""Multiplying by quantised panels, with 8-bit dot products, which is how `fast` does it.

There are three tiles, and all add the runs in order, so they give the same bits. The narrow one
keeps a few rows' totals in registers while a whole panel passes by. The streaming one keeps one run
of a panel in registers while all the rows pass by. The one in `wide.py` is for many rows.
"""

from collections.abc import Callable
from itertools import pairwise, product
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear.codes import RUN, BlockLayout
from dovetail_kernels.cpu.linear.dots import (
    AMX,
    MADD,
    PLAIN,
    VNNI,
    RunWriter,
    group_registers,
    in_registers,
    places_of,
    unpack_run,
)
from dovetail_kernels.cpu.linear.panels import IN_ORDER, LOOK_AHEAD, PANEL, Strided
from dovetail_kernels.cpu.linear.records import QUADS, RECORD
from dovetail_kernels.cpu.linear.wide import multiply_wide
from dovetail_kernels.cpu.runtime.native import (
    I64,
    LANES,
    READ_ONCE,
    Pointer,
    Signed,
    each_case,
    emit_prefetch,
    emit_prefetches,
    emit_row,
    function,
)

_TOGETHER = {AMX: 4, VNNI: 4, MADD: 2, PLAIN: 1}  # So many rows hide each other's latency.
_NARROW_ROWS = 4
_WIDE_FROM = 64 if IN_ORDER else 16  # From so many rows on, unpacking into a buffer pays.
# Weights that pass the outer caches by leave the keys, the values and Python's own objects there.
_FETCH_LEVEL = READ_ONCE if IN_ORDER else 1


def _upcoming_lines(b: Any, at: BlockLayout, panel: Any, run: Any) -> tuple[Any, int]:
    """Where the lines start that are prefetched during a run, and how many they are."""
    distance = LOOK_AHEAD if IN_ORDER else at.run_bytes + at.codes
    first = b.gep(panel, [b.add(b.mul(run, I64(at.run_bytes)), I64(distance))])
    return first, -(-at.run_bytes // 64)


def _spread_prefetches(b: Any, first: Any, lines: int) -> Callable[[], None]:
    """A function to call for each quad of a run. In one burst, prefetches read an eighth slower."""
    calls = 2 * QUADS
    shares = pairwise(lines * call // calls for call in range(calls + 1))

    def emit() -> None:
        for line in range(*next(shares)):
            emit_prefetch(b, b.gep(first, [I64(64 * line)]), _FETCH_LEVEL)

    return emit


@intrinsic
def _narrow(_: Any, rows: Any, runs: Any, panel: Any, inputs: Any, totals: Any) -> Signed:
    """Add a whole panel to the totals."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(panel.dtype.scheme)
        writer = RunWriter(b, at, panel.dtype.tile)
        for count in each_case(b, args[0], _NARROW_ROWS):
            with in_registers(b, args[4], count, 2) as kept, cgutils.for_range(b, args[1]) as run:
                fetch = _spread_prefetches(b, *_upcoming_lines(b, at, args[2], run.index))
                halves = [unpack_run(b, at, args[2], run.index, half, fetch) for half in range(2)]
                writer.add(halves, emit_row(b, args[3], run.index), kept)

    return types.void(types.int64, types.int64, panel, inputs, totals), emit


@intrinsic
def _stream(_: Any, rows: Any, run: Any, panel: Any, records: Any, totals: Any) -> Signed:
    """Add one run of one panel to the totals."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(panel.dtype.scheme)
        together = _TOGETHER[panel.dtype.tile]
        writer = RunWriter(b, at, panel.dtype.tile)
        upcoming, lines = _upcoming_lines(b, at, args[2], args[1])
        # In order, the passes over the rows share the fetching, since a few rows take `_narrow`.
        fetch = (lambda: None) if IN_ORDER else _spread_prefetches(b, upcoming, lines)
        halves = [unpack_run(b, at, args[2], args[1], half, fetch) for half in range(2)]
        for groups in zip(*halves, strict=True):
            for i, group in product(range(group_registers(at)), groups):
                group.read(i)
        passes = b.udiv(args[0], I64(together))
        most = b.mul(passes, I64(together))
        for start, stop, step in [(I64(0), most, together), (most, args[0], 1)]:
            with cgutils.for_range_slice(b, start, stop, I64(step)) as (row, number):
                if IN_ORDER and stop is most:
                    share = b.udiv(b.add(passes, I64(lines - 1)), passes)
                    first = b.gep(upcoming, [b.mul(b.mul(number, share), I64(64))])
                    emit_prefetches(b, first, share, _FETCH_LEVEL)
                places = [places_of(b, args[4], b.add(row, I64(r)), 2) for r in range(step)]
                writer.add(halves, b.gep(args[3], [b.mul(row, I64(RECORD))]), places)

    return types.void(types.int64, types.int64, panel, records, totals), emit


def _multiply_in_order(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    for index in range(count):
        panel = panels + index * size
        own = (totals[0] + index * PANEL, totals[1])
        if rows <= _NARROW_ROWS:
            _narrow(rows, depth // RUN, panel, inputs, own)
        else:
            for run in range(depth // RUN):
                _stream(rows, run, panel, inputs[0] + run * inputs[1], own)


def _multiply_in_turns(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    for run in range(depth // RUN):
        for index in range(count):
            own = (totals[0] + index * PANEL, totals[1])
            _stream(rows, run, panels + index * size, inputs[0] + run * inputs[1], own)


_streaming = function(_multiply_in_order if IN_ORDER else _multiply_in_turns)


def _multiply_either(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    paired = count // 2 * 2 if rows >= _WIDE_FROM else 0
    if paired:
        multiply_wide(rows, depth, panels, size, paired, inputs, totals)
    if paired < count:
        rest = (totals[0] + paired * PANEL, totals[1])
        _streaming(rows, depth, panels + paired * size, size, count - paired, inputs, rest)


def multiplier(tile: str) -> Callable[..., None]:
    """`linear.project` for a form of the tile. The stride of its inputs is that between runs."""
    return _multiply_either if tile in (AMX, VNNI) and LANES == 16 else _multiply_in_turns
