"""The panel layout, and the register tile that multiplies by it.

A panel is `PANEL` columns of a matrix, stored one short row after another. Weights, key pages and
value pages are all panels, so one tile serves linear layers and both halves of attention.

Values stay in their stored type and are widened in registers. bf16 columns are interleaved, so that
a shift gives a panel's first half and a mask its second.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.runtime.native import (
    BF16,
    F32,
    FP16,
    I8,
    I16,
    I32,
    I64,
    LANES,
    CodeByte,
    Pointer,
    Signed,
    each_case,
    emit_prefetch,
    function,
)
from dovetail_kernels.cpu.runtime.simd import emit_fma, emit_splat

PANEL = 2 * LANES
TILE_ROWS = 6
"""Twelve sums, a panel's two halves, an input and the mask fill AVX2's sixteen registers."""

_REGISTER = ir.VectorType(F32, LANES)
_UNROLL = 4
FP8_SCALE_BYTES = 4 * PANEL
"""A block of FP8 codes follows its scales."""


def count_panels(columns: int) -> int:
    return -(-columns // PANEL)


def _emit_place(builder: Any, stored: Any, row: Any, column: Any) -> Any:
    if stored == BF16:
        doubled = builder.shl(builder.urem(column, I64(LANES)), I64(1))
        column = builder.add(doubled, builder.udiv(column, I64(LANES)))
    return builder.gep(row, [column])


@intrinsic
def read_column(_: Any, row: Any, column: Any) -> Signed:
    """One value of a panel's row, as fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_emit_place(builder, row.dtype, *args))
        if row.dtype == BF16:
            return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)
        if row.dtype == FP16:
            return builder.fpext(builder.bitcast(value, ir.HalfType()), F32)
        return value

    return types.float32(row, types.int64), emit


@intrinsic
def write_column(_: Any, row: Any, column: Any, value: Any) -> Signed:
    """Store one value in a panel's row, rounded to the nearest, ties to even."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = args[2]
        if row.dtype == BF16:
            bits = builder.bitcast(stored, I32)
            odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
            rounded = builder.add(bits, builder.add(odd, I32(0x7FFF)))
            stored = builder.trunc(builder.lshr(rounded, I32(16)), I16)
        elif row.dtype == FP16:
            stored = builder.bitcast(builder.fptrunc(stored, ir.HalfType()), I16)
        builder.store(stored, _emit_place(builder, row.dtype, *args[:2]))

    return types.void(row, types.int64, types.float32), emit


@intrinsic
def _transpose(_: Any, source: Any, stride: Any, panel: Any) -> Signed:
    """Turn a square of `PANEL` columns, given one after another, into `PANEL` rows of a panel."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(args[0].type.pointee, PANEL)

        def line_at(start: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(start, [offset]), line.as_pointer())

        zipped = [lane + side * PANEL for lane in range(PANEL) for side in range(2)]
        halves = [ir.VectorType(I32, PANEL)(lanes) for lanes in (zipped[:PANEL], zipped[PANEL:])]
        order = [i // 2 + i % 2 * LANES if source.dtype == BF16 else i for i in range(PANEL)]
        starts = [line_at(args[0], builder.mul(args[1], I64(column))) for column in order]
        lines = [builder.load(start, align=2) for start in starts]
        # Zipping the first half of the lines with the second, log₂ times over, transposes them.
        for _ in range(PANEL.bit_length() - 1):
            pairs = zip(lines[:LANES], lines[LANES:], strict=True)
            lines = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
        for k, row in enumerate(lines):
            builder.store(row, line_at(args[2], I64(k * PANEL)), align=2)

    return types.void(source, types.int64, panel), emit


@function
def fill_panel(source: Pointer, stride: int, columns: int, depth: int, panel: Pointer) -> None:
    """Pack one panel from columns that are `stride` apart. Those past `columns` become zeros."""
    square = depth // PANEL * PANEL if columns >= PANEL else 0
    for k in range(0, square, PANEL):
        _transpose(source + k, stride, panel + k * PANEL)
    for k in range(square, depth):
        for column in range(PANEL):
            value = read_column(source + (column * stride + k), 0) if column < columns else 0.0
            write_column(panel + k * PANEL, column, value)


def _emit_load(builder: Any, pointer: Any, lane: Any) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(lane, LANES).as_pointer()), align=2)


def emit_fp8_halves(builder: Any, block: Any, offset: Any) -> list[Any]:
    """A code's bits, moved into an fp16, are its value over 256. The scales make up for it."""
    halves, words = [], ir.VectorType(I16, LANES)
    for first in (0, LANES):
        codes = _emit_load(builder, builder.gep(block, [builder.add(offset, I64(first))]), I8)
        moved = builder.shl(builder.sext(codes, words), words([7] * LANES))
        bits = builder.and_(moved, words([~0x4000] * LANES))
        values = builder.fpext(
            builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), _REGISTER
        )
        scales = _emit_load(builder, builder.gep(block, [I64(4 * first - FP8_SCALE_BYTES)]), F32)
        halves.append(builder.fmul(values, scales))
    return halves


def _emit_halves(builder: Any, stored: Any, row: Any) -> list[Any]:
    if stored == BF16:
        pairs = _emit_load(builder, row, I32)
        low = builder.shl(pairs, pairs.type([16] * LANES))
        high = builder.and_(pairs, pairs.type([-0x10000] * LANES))
        return [builder.bitcast(half, _REGISTER) for half in (low, high)]
    starts = [row, builder.gep(row, [I64(LANES)])]
    if stored == FP16:
        return [builder.fpext(_emit_load(builder, p, ir.HalfType()), _REGISTER) for p in starts]
    return [_emit_load(builder, start, F32) for start in starts]


def _emit_tile(builder: Any, stored: Any, rows: int, args: Any) -> None:
    depth, panel, inputs, initial, out, ahead = args

    def row_of(strided: Any, index: Any) -> Any:
        start, stride = cgutils.unpack_tuple(builder, strided, 2)
        return builder.gep(start, [builder.mul(stride, index)])

    def halves_of(strided: Any, r: int) -> list[Any]:
        return [builder.gep(row_of(strided, I64(r)), [I64(half * LANES)]) for half in range(2)]

    sums = [
        [cgutils.alloca_once_value(builder, _emit_load(builder, p, F32)) for p in starts]
        for starts in (halves_of(initial, r) for r in range(rows))
    ]

    def add_product(k: Any) -> None:
        if isinstance(stored, CodeByte):
            block = builder.extract_value(panel, 0)
            halves = emit_fp8_halves(builder, block, builder.mul(k, I64(PANEL)))
        else:
            halves = _emit_halves(builder, stored, row_of(panel, k))
        for r in range(rows):
            x = emit_splat(builder, builder.load(builder.gep(row_of(inputs, I64(r)), [k])), LANES)
            for half, running in zip(halves, sums[r], strict=True):
                builder.store(emit_fma(builder, x, half, builder.load(running)), running)

    unrolled = builder.and_(depth, I64(-_UNROLL))
    steps_per_line = max(1, 64 // (PANEL * stored.bitwidth // 8))
    with cgutils.for_range_slice(builder, I64(0), unrolled, I64(_UNROLL)) as (first, _):
        for step in range(_UNROLL):
            k = builder.add(first, I64(step))
            if step % steps_per_line == 0:
                emit_prefetch(builder, builder.bitcast(row_of(ahead, k), I8.as_pointer()))
            add_product(k)
    with cgutils.for_range_slice(builder, unrolled, depth, I64(1)) as (k, _):
        add_product(k)

    for r in range(rows):
        for target, running in zip(halves_of(out, r), sums[r], strict=True):
            builder.store(builder.load(running), builder.bitcast(target, running.type), align=4)


@intrinsic
def _tile(
    _: Any, rows: Any, depth: Any, panel: Any, inputs: Any, initial: Any, out: Any, ahead: Any
) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for count in each_case(builder, args[0], TILE_ROWS):
            _emit_tile(builder, panel[0].dtype, count, args[1:])

    return types.void(types.int64, types.int64, panel, inputs, initial, out, ahead), emit


Strided = tuple[Pointer, int | np.int64]
"""A pointer to the first of some rows, and the stride between them."""


@function
def multiply(
    rows: int,
    depth: int,
    panel: Pointer,
    inputs: Strided,
    initial: Strided,
    out: Strided,
    upcoming: Pointer,
) -> None:
    """`out = initial + inputs @ panel`, for `[rows, depth]` inputs and one `[depth, PANEL]` panel.

    Each output is one running sum over the depth, whichever tile its row falls in. Meanwhile a
    panel's worth of memory is prefetched from `upcoming` at an even pace, to hide its latency.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (PANEL + tiles - 1) // tiles
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        _tile(
            count,
            depth,
            (panel, PANEL),
            (inputs[0] + row * inputs[1], inputs[1]),
            (initial[0] + row * initial[1], initial[1]),
            (out[0] + row * out[1], out[1]),
            (upcoming + tile * depth * PANEL // tiles, pace),
        )
        row += count
