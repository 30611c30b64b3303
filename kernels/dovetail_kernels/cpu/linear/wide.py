"""The int8 tile for many rows. It unpacks several runs of two panels into a buffer.

With `vpdpbusd`, a few rows' totals then stay in registers while the buffer passes by. With AMX, the
matrix unit makes each group's exact sums for 16 rows, and the same two multiply-adds scale them.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear.codes import RUN, BlockLayout
from dovetail_kernels.cpu.linear.dots import (
    AMX,
    Group,
    RunWriter,
    group_quads,
    group_registers,
    in_registers,
    places_of,
    unpack_run,
)
from dovetail_kernels.cpu.linear.panels import PANEL, Strided
from dovetail_kernels.cpu.linear.records import RECORD
from dovetail_kernels.cpu.runtime import amx
from dovetail_kernels.cpu.runtime.native import (
    I64,
    LANES,
    Pointer,
    Signed,
    each_case,
    emit_load,
    emit_prefetch,
    emit_prefetches,
    emit_row,
    emit_store,
    function,
    stack,
)
from dovetail_kernels.cpu.runtime.x86 import WORDS

# The sums and totals of so many rows and registers of columns take 24 of AVX-512's registers.
_ROWS = 3
_COLUMNS = 4
_RUNS = 8  # Their buffer fits in the level 1 cache.
_BUFFER = _RUNS * _COLUMNS * 12 * LANES

# These are AMX's registers. The first `_COLUMNS` hold sums.
_INPUTS = 4
_CODES = 5, 6, 7
_TILE_WORDS = amx.ROWS * LANES
_SUMS = 2 * 2 * _COLUMNS * _TILE_WORDS  # Two runs of at most two groups.


def _buffered(b: Any, at: BlockLayout, buffer: Any, run: Any, column: int, part: int) -> Any:
    """Where a group's registers lie in the buffer."""
    parts = len(group_quads(at))
    size = group_registers(at) * LANES
    first = b.add(b.mul(run, I64(_COLUMNS * parts)), I64(column * parts + part))
    return b.gep(buffer, [b.mul(first, I64(size))])


def _buffered_run(b: Any, at: BlockLayout, buffer: Any, run: Any) -> list[list[Group]]:
    """A run's groups, for each register of columns."""

    def group(column: int, part: int, quads: range) -> Group:
        start = _buffered(b, at, buffer, run, column, part)
        return Group(quads, lambda i: emit_load(b, start, i * LANES, WORDS))

    parts = [*enumerate(group_quads(at))]
    return [[group(column, *part) for part in parts] for column in range(_COLUMNS)]


@intrinsic
def _unpack(_: Any, panel: Any, size: Any, number: Any, buffer: Any, run: Any) -> Signed:
    """Unpack the run `number` of two panels, as the buffer's run `run`."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(panel.dtype.scheme)
        for column in range(_COLUMNS):
            own = b.gep(args[0], [b.mul(args[1], I64(column // 2))])
            for part, group in enumerate(unpack_run(b, at, own, args[2], column % 2)):
                target = _buffered(b, at, args[3], args[4], column, part)
                for i in range(group_registers(at)):
                    emit_store(b, target, i * LANES, group.read(i))

    return types.void(panel, types.int64, types.int64, buffer, types.int64), emit


@intrinsic
def _vector_tile(
    _: Any, rows: Any, runs: Any, buffer: Any, inputs: Any, totals: Any, ahead: Any
) -> Signed:
    """`ahead` is two panels' next bytes, their distance, and how far a run's prefetches advance."""
    stored = ahead[0].dtype

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(stored.scheme)
        writer = RunWriter(b, at, stored.tile)
        upcoming, size, pace = cgutils.unpack_tuple(b, args[5], 3)
        for count in each_case(b, args[0], _ROWS):
            totals = in_registers(b, args[4], count, _COLUMNS)
            with totals as kept, cgutils.for_range(b, args[1]) as run:
                first = b.gep(upcoming, [b.mul(run.index, pace)])
                for start in (first, b.gep(first, [size])):
                    emit_prefetch(b, start, cache=2)
                records = emit_row(b, args[3], run.index)
                for line in (64, 128):  # These are the next tile's records.
                    emit_prefetch(b, b.gep(records, [I64(_ROWS * RECORD + line)]))
                writer.add(_buffered_run(b, at, args[2], run.index), records, kept)

    return types.void(types.int64, types.int64, buffer, inputs, totals, ahead), emit


class _MatrixTileWriter:
    """Emits the products of `amx.ROWS` rows. Each run's sums pass through memory."""

    def __init__(self, builder: Any, at: BlockLayout, buffer: Any, inputs: Any, sums: Any) -> None:
        self._b = builder
        self._at = at
        self._buffer = buffer
        self._inputs = inputs
        self._sums = sums

    def multiply(self, run: Any) -> None:
        b = self._b
        records = emit_row(b, self._inputs, run)
        for part, quads in enumerate(group_quads(self._at)):
            amx.load(b, _INPUTS, b.gep(records, [I64(4 * quads[0])]), RECORD)
            for column in range(_COLUMNS):
                codes = _CODES[column % len(_CODES)]
                amx.load(b, codes, _buffered(b, self._at, self._buffer, run, column, part), 64)
                amx.zero(b, column)
                amx.add_signed_by_unsigned(b, column, _INPUTS, codes)
            for column in range(_COLUMNS):
                amx.store(b, column, self._sums_of(run, part, column), 64)

    def add(self, run: Any, totals: Any) -> None:
        b = self._b
        writer = RunWriter(b, self._at, AMX)
        columns = _buffered_run(b, self._at, self._buffer, run)
        with cgutils.for_range(b, I64(amx.ROWS)) as row:
            record = b.gep(emit_row(b, self._inputs, run), [b.mul(row.index, I64(RECORD))])
            places = [places_of(b, totals, row.index, _COLUMNS)]
            offset = b.mul(row.index, I64(LANES))
            for part, groups in enumerate(zip(*columns, strict=True)):
                start = writer.start(record, part)
                tiles = (self._sums_of(run, part, column) for column in range(_COLUMNS))
                sums = [b.add(start, emit_load(b, tile, offset, WORDS)) for tile in tiles]
                writer.add_sums(groups, [record], [sums], places)

    def _sums_of(self, run: Any, part: int, column: int) -> Any:
        b = self._b
        half = b.mul(b.and_(run, I64(1)), I64(_SUMS // 2))
        return b.gep(self._sums, [b.add(half, I64((part * _COLUMNS + column) * _TILE_WORDS))])


@intrinsic
def _matrix_tile(_: Any, runs: Any, buffer: Any, inputs: Any, totals: Any, ahead: Any) -> Signed:
    """`_vector_tile` for `amx.ROWS` rows. One run is multiplied while the one before is scaled."""
    stored = ahead[0].dtype

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        if stored.tile != AMX:
            return
        sums = cgutils.alloca_once(b, WORDS.element, size=_SUMS)
        sums.align = 64
        writer = _MatrixTileWriter(b, BlockLayout.of(stored.scheme), args[1], args[2], sums)
        upcoming, size, pace = cgutils.unpack_tuple(b, args[4], 3)
        lines = b.udiv(b.add(pace, I64(63)), I64(64))
        writer.multiply(I64(0))
        with cgutils.for_range(b, args[0]) as run:
            following = b.add(run.index, I64(1))
            with b.if_then(b.icmp_signed("<", following, args[0])):
                writer.multiply(following)
            first = b.gep(upcoming, [b.mul(run.index, pace)])
            for start in (first, b.gep(first, [size])):
                emit_prefetches(b, start, lines, cache=2)
            writer.add(run.index, args[3])

    return types.void(types.int64, buffer, inputs, totals, ahead), emit


@intrinsic
def _prepare_matrix_unit(_: Any, panel: Any) -> Signed:
    """Shape AMX's registers if the panel's form uses them, and tell whether it does."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if panel.dtype.tile == AMX:
            quads = len(group_quads(BlockLayout.of(panel.dtype.scheme))[0])
            shapes = dict.fromkeys(range(_COLUMNS), (amx.ROWS, 64))
            shapes |= {_INPUTS: (amx.ROWS, 4 * quads)} | dict.fromkeys(_CODES, (quads, 64))
            amx.configure(b, shapes)
        return context.get_constant(types.boolean, panel.dtype.tile == AMX)

    return types.boolean(panel), emit


@intrinsic
def _release_matrix_unit(_: Any, panel: Any) -> Signed:
    """Otherwise Linux would save its registers at every switch of threads."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        if panel.dtype.tile == AMX:
            amx.release(b)

    return types.void(panel), emit


@function
def multiply_wide(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    """`linear.project`, for an even number of panels."""
    buffer = stack(_BUFFER, np.int32)
    all_runs = depth // RUN
    matrix_tiles = rows // amx.ROWS if _prepare_matrix_unit(panels) else 0
    matrix_rows = matrix_tiles * amx.ROWS
    tiles = matrix_tiles + (rows - matrix_rows + _ROWS - 1) // _ROWS
    fetching = matrix_tiles if matrix_tiles else tiles  # The first so many share the prefetches.
    run_bytes = size // all_runs
    pace = (run_bytes + fetching - 1) // fetching
    for first in range(0, all_runs, _RUNS):
        runs = min(_RUNS, all_runs - first)
        for index in range(0, count, 2):
            pair = panels + index * size
            for run in range(runs):
                _unpack(pair, size, first + run, buffer, run)
            upcoming = pair + (2 * size + first * run_bytes)
            if index + 2 == count:
                upcoming = panels + (first + runs) * run_bytes
            row = 0
            for tile in range(tiles):
                records = (inputs[0] + (first * inputs[1] + row * RECORD), inputs[1])
                own = (totals[0] + (row * totals[1] + index * PANEL), totals[1])
                ahead = (upcoming + min(tile, fetching - 1) * runs * pace, size, pace)
                if tile < matrix_tiles:
                    _matrix_tile(runs, buffer, records, own, ahead)
                    row += amx.ROWS
                else:
                    _vector_tile(min(_ROWS, rows - row), runs, buffer, records, own, ahead)
                    row += _ROWS
    _release_matrix_unit(panels)
