"""The panel layout.

A panel is `PANEL` columns of a matrix, stored one short row after another. Weights, key pages and
value pages are all panels, so one tile serves linear layers and both halves of attention.

Values stay in their stored type and are widened in registers. For fp32 inputs, bf16 columns are
interleaved, so that a shift gives a panel's first half and a mask its second. For the bf16 inputs
of `fast`, two adjacent rows are interleaved, which gives each column the pair that a bf16 dot
product takes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear.bf16 import emit_nearest, emit_rounded
from dovetail_kernels.cpu.runtime.native import (
    BF16,
    E4M3,
    F32,
    FEATURES,
    FP16,
    I8,
    I16,
    I32,
    I64,
    LANES,
    PairHalf,
    Pointer,
    Signed,
    function,
)

PANEL = 2 * LANES

IN_ORDER = {"sse4a", "avx512f"} <= FEATURES
"""Whether a thread reads its panels from end to end, or else takes turns among several.

On Zen 5 one stream is a quarter to a half faster than eight, and Ice Lake reads several faster.
Only AMD's processors have SSE4a.
"""

LOOK_AHEAD = 8192 if IN_ORDER else 2048
"""How many bytes ahead a thread prefetches, when it reads a panel from end to end."""

E4M3_UNIT = 256.0
"""An FP8 code's bits, moved into an fp16, are its value over this. Its scale makes up for that."""

Strided = tuple[Pointer, int | np.int64]
"""A pointer to the first of some rows, and the stride between them."""


def count_panels(columns: int) -> int:
    return -(-columns // PANEL)


@intrinsic
def panel_row(_: Any, panel: Any, index: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        odd = builder.and_(args[1], I64(int(isinstance(panel.dtype, PairHalf))))
        first = builder.mul(builder.sub(args[1], odd), I64(PANEL))
        return builder.gep(args[0], [builder.add(first, odd)])

    return panel(panel, types.int64), emit


def _emit_place(builder: Any, stored: Any, row: Any, column: Any) -> Any:
    if isinstance(stored, PairHalf):
        column = builder.shl(column, I64(1))
    elif stored == BF16:
        doubled = builder.shl(builder.urem(column, I64(LANES)), I64(1))
        column = builder.add(doubled, builder.udiv(column, I64(LANES)))
    return builder.gep(row, [column])


@intrinsic
def read_column(_: Any, row: Any, column: Any) -> Signed:
    """One value of a panel's row, as fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_emit_place(builder, row.dtype, *args))
        if row.dtype == BF16 or isinstance(row.dtype, PairHalf):
            return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)
        if row.dtype == FP16:
            return builder.fpext(builder.bitcast(value, ir.HalfType()), F32)
        return value

    return types.float32(row, types.int64), emit


@intrinsic
def write_column(_: Any, row: Any, column: Any, value: Any) -> Signed:
    """Store one value in a panel's row, rounded to the nearest, ties to even.

    For an FP8 panel, it must be rounded already.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = args[2]
        if row.dtype == BF16 or isinstance(row.dtype, PairHalf):
            rounded = (emit_nearest if row.dtype == BF16 else emit_rounded)(builder, stored)
            stored = builder.trunc(builder.lshr(rounded, I32(16)), I16)
        elif row.dtype == FP16:
            stored = builder.bitcast(builder.fptrunc(stored, ir.HalfType()), I16)
        elif row.dtype == E4M3:
            half = builder.fptrunc(builder.fmul(stored, F32(1 / E4M3_UNIT)), ir.HalfType())
            bits = builder.bitcast(half, I16)
            sign = builder.and_(builder.lshr(bits, I16(8)), I16(0x80))
            stored = builder.trunc(builder.or_(builder.lshr(bits, I16(7)), sign), I8)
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
