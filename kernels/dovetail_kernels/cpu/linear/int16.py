"""Multiplying by quantised panels, with 16-bit dot products, which is how `precise` does it.

Each row of inputs is rounded to 16 bits under a scale of its own, so rows stay independent. Within
a group the products are summed exactly, and the groups are then added in order, as floats.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from dovetail_kernels.cpu.linear.codes import LINE_BYTES, RUN, BlockLayout
from dovetail_kernels.cpu.linear.panels import IN_ORDER, LOOK_AHEAD, PANEL, Strided
from dovetail_kernels.cpu.linear.unpacking import BlockReader
from dovetail_kernels.cpu.runtime import x86
from dovetail_kernels.cpu.runtime.memory import Scratch
from dovetail_kernels.cpu.runtime.native import (
    F32,
    I16,
    I32,
    I64,
    LANES,
    Pointer,
    Signed,
    cast,
    each_case,
    emit_load,
    emit_prefetch,
    emit_row,
    entry_point,
    present,
    stack,
)
from dovetail_kernels.cpu.runtime.program import Absent, Launch, row_grain
from dovetail_kernels.cpu.runtime.simd import (
    FLOATS,
    ROUND,
    WIDTH,
    emit_fma,
    emit_splat,
    fma,
    largest,
    load,
    maximum,
    splat,
    total,
)

TILE_ROWS = 4
_STREAMS = 4

_PAIRS, _SUMS, _FLOATS = (ir.VectorType(*v) for v in [(I16, PANEL), (I32, LANES), (F32, LANES)])


def _row_pitch(depth: int) -> int:
    """The distance between rounded rows, in 16-bit words.

    A rounded row holds its integers, then each run's sum as a float, then the row's scale.
    """
    return (depth + 2 * (depth // RUN + 1)) // 32 * 32 + 32


class _RoundArgs(NamedTuple):
    x: Pointer
    order: Pointer
    out: Pointer
    depth: int
    pitch: int


@intrinsic
def _store_low_halves(_: Any, pointer: Any, vector: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        halves = ir.VectorType(I16, WIDTH)
        words = builder.trunc(builder.bitcast(args[1], ir.VectorType(I32, WIDTH)), halves)
        builder.store(words, builder.bitcast(args[0], halves.as_pointer()), align=2)

    return types.void(pointer, FLOATS), emit


@entry_point
def _round_row(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.depth
    out = a.out + row * a.pitch
    gathered = stack(WIDTH, np.float32)
    peaks = poison = splat(0.0)
    for i in range(0, a.depth, WIDTH):
        values = load(x + i, WIDTH, 0.0)
        peaks = maximum(maximum(values, values * -1.0), peaks)
        poison = fma(values, 0.0, poison)
    scale = max(largest(peaks) / np.float32(32767), np.float32(1e-30))
    figures = cast(out + a.depth, np.float32)
    inverse = np.float32(1) / scale
    for run in range(a.depth // RUN):
        integers = splat(0.0)
        for i in range(run * RUN, (run + 1) * RUN, WIDTH):
            for lane in range(WIDTH if present(a.order) else 0):
                gathered[lane] = x[a.order[i + lane]]
            shifted = fma(load(gathered if present(a.order) else x + i, WIDTH, 0.0), inverse, ROUND)
            _store_low_halves(out + i, shifted)
            integers = integers + (shifted - ROUND)
        figures[run] = total(integers)
    figures[a.depth // RUN] = scale + total(poison)  # NaN, if any input is not finite.


def round_rows(x: Tensor, order: Tensor | None, scratch: Scratch) -> tuple[Launch, Tensor]:
    rows, depth = x.shape
    columns = Absent(torch.int32) if order is None else order
    out = scratch.take((rows, pitch := _row_pitch(depth)), torch.int16)
    arguments = _RoundArgs(x, columns, out, depth, pitch)
    return Launch(_round_row, rows, arguments, row_grain(depth)), out


class _TileWriter:
    """Emits code that multiplies `rows` rounded rows by a panel, with half a panel per register."""

    def __init__(self, builder: Any, at: BlockLayout, rows: int, args: Any) -> None:
        self._b = builder
        self._at = at
        self._rows = range(rows)
        self._reader = BlockReader(builder, at)
        self._depth, self._panel, inputs, self._out, self._ahead = args
        self._inputs = [emit_row(builder, inputs, r) for r in self._rows]
        zero = _FLOATS(None)
        self._totals = [
            [cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in self._rows
        ]

    def add_block(self, index: Any) -> None:
        b = self._b
        at = self._at
        runs = at.block // RUN
        start = b.mul(index, I64(at.size))
        self._prefetch(start, at.codes)
        with cgutils.for_range(b, I64(runs)) as run:
            lines = b.add(b.mul(run.index, I64(at.bits * LINE_BYTES)), I64(at.codes))
            self._prefetch(b.add(start, lines), at.bits * LINE_BYTES)
            number = b.add(b.mul(index, I64(runs)), run.index)
            block = b.gep(self._panel, [start])
            self._add_run(block, b.gep(block, [lines]), run.index, number)

    def finish(self) -> None:
        b = self._b
        for r in self._rows:
            scale = self._figure(r, b.udiv(self._depth, I64(RUN)))
            for half, running in enumerate(self._totals[r]):
                initial = emit_load(b, emit_row(b, self._out, r), I64(half * LANES), _FLOATS)
                target = b.gep(emit_row(b, self._out, r), [I64(half * LANES)])
                value = emit_fma(b, b.load(running), scale, initial)
                b.store(value, b.bitcast(target, _FLOATS.as_pointer()), align=4)

    def _add_run(self, block: Any, lines: Any, run: Any, number: Any) -> None:
        b = self._b
        at = self._at
        inputs = [b.gep(row, [b.mul(number, I64(RUN))]) for row in self._inputs]
        size = min(at.group, RUN)  # A longer group is summed a run at a time.
        for part in range(RUN // size):
            sums = [[_SUMS(None)] * 2 for _ in self._rows]
            for pair in range(part * size // 2, (part + 1) * size // 2):
                codes = [self._reader.pair(lines, pair, half) for half in range(2)]
                for r in self._rows:
                    both = emit_splat(b, emit_load(b, inputs[r], I64(2 * pair), I32), LANES)
                    for half in range(2):
                        product = self._pair_products(codes[half], b.bitcast(both, _PAIRS))
                        sums[r][half] = b.add(sums[r][half], product)
            group = b.add(b.mul(run, I64(RUN // size)), I64(part))
            for half in range(2):
                scale = self._reader.scale(block, group, half)
                if at.mins:
                    minimum = b.fneg(self._reader.minimum(block, group, half))
                for r in self._rows:
                    running = b.load(self._totals[r][half])
                    running = emit_fma(b, b.sitofp(sums[r][half], _FLOATS), scale, running)
                    if at.mins:
                        running = emit_fma(b, minimum, self._figure(r, number), running)
                    b.store(running, self._totals[r][half])

    def _pair_products(self, codes: Any, inputs: Any) -> Any:
        """`codes[2i] * inputs[2i] + codes[2i + 1] * inputs[2i + 1]`, in 32 bits."""
        b = self._b
        if x86.HAS_BYTES:
            return x86.pmaddwd(b, codes, inputs)
        wide = ir.VectorType(I32, PANEL)
        products = b.mul(b.sext(codes, wide), b.sext(inputs, wide))
        sides = (_SUMS(list(range(side, PANEL, 2))) for side in range(2))
        return b.add(*(b.shuffle_vector(products, products, side) for side in sides))

    def _figure(self, r: int, index: Any) -> Any:
        b = self._b
        place = b.add(self._depth, b.shl(index, I64(1)))
        return emit_splat(b, emit_load(b, self._inputs[r], place, F32), LANES)

    def _prefetch(self, offset: Any, size: int) -> None:
        b = self._b
        start, pace = cgutils.unpack_tuple(b, self._ahead, 2)
        first = b.gep(start, [b.udiv(b.mul(offset, pace), I64(PANEL))])
        for line in range(0, size, 64):
            emit_prefetch(b, b.gep(first, [I64(line)]))


def _write(b: Any, at: BlockLayout, depth: Any, writers: list[_TileWriter]) -> None:
    with cgutils.for_range(b, b.udiv(depth, I64(at.block))) as blocks:
        for writer in writers:
            writer.add_block(blocks.index)
    for writer in writers:
        writer.finish()


@intrinsic
def _tile(
    _: Any, rows: Any, depth: Any, panel: Any, inputs: Any, totals: Any, ahead: Any
) -> Signed:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(panel.dtype.scheme)
        for count in each_case(b, args[0], TILE_ROWS):
            _write(b, at, args[1], [_TileWriter(b, at, count, args[1:])])

    return types.void(types.int64, types.int64, panel, inputs, totals, ahead), emit


@intrinsic
def _lone_row(_: Any, depth: Any, panels: Any, size: Any, inputs: Any, totals: Any) -> Signed:
    """One row by `_STREAMS` panels, which take turns. See `IN_ORDER`."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        at = BlockLayout.of(panels.dtype.scheme)
        writers = []
        first, stride = cgutils.unpack_tuple(b, args[4], 2)
        for index in range(_STREAMS):
            panel = b.gep(args[1], [b.mul(args[2], I64(index))])
            out = cgutils.make_anonymous_struct(b, [b.gep(first, [I64(index * PANEL)]), stride])
            ahead = cgutils.make_anonymous_struct(b, [b.gep(panel, [I64(at.size)]), I64(PANEL)])
            writers.append(_TileWriter(b, at, 1, (args[0], panel, args[3], out, ahead)))
        _write(b, at, args[0], writers)

    return types.void(types.int64, panels, types.int64, inputs, totals), emit


def multiply_int16(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    """`linear.project`, for rounded inputs and quantised panels."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    streamed = count // _STREAMS * _STREAMS if rows == 1 and not IN_ORDER else 0
    for index in range(0, streamed, _STREAMS):
        own = (totals[0] + index * PANEL, totals[1])
        _lone_row(depth, panels + index * size, size, inputs, own)
    for index in range(streamed, count):
        panel = panels + index * size
        row = 0
        upcoming = panel + (LOOK_AHEAD if tiles == 1 else size)
        for tile in range(tiles):
            taken = (rows - row) // (tiles - tile)
            _tile(
                taken,
                depth,
                panel,
                (inputs[0] + row * inputs[1], inputs[1]),
                (totals[0] + (row * totals[1] + index * PANEL), totals[1]),
                (upcoming + tile * size // tiles, (PANEL + tiles - 1) // tiles),
            )
            row += taken
