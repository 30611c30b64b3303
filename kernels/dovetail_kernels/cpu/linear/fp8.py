"""Multiplying by FP8 panels. Their values do not fit 16-bit integers, so the inputs stay in fp32.

A panel is one block after another. A block holds a scale for each column, and then a row of codes
for each input. A weight is widened to `code * scale`, and joins one running sum as a float would.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear.floats import FP8_SCALE_BYTES, TILE_ROWS, emit_fp8_halves, multiply
from dovetail_kernels.cpu.linear.panels import LOOK_AHEAD, PANEL, Strided
from dovetail_kernels.cpu.runtime.native import I64, LANES, Pointer, Signed, emit_prefetch, stack

_WIDENED = 128 * PANEL


@intrinsic
def _block_of(_: Any, panel: Any) -> Signed:
    return types.int64(panel), lambda *_: I64(panel.dtype.scheme.block)


@intrinsic
def _widen(_: Any, codes: Any, floats: Any, ahead: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        with cgutils.for_range(builder, I64(codes.dtype.scheme.block)) as loop:
            at = builder.mul(loop.index, I64(PANEL))
            emit_prefetch(builder, builder.gep(args[2], [at]))
            for half, values in enumerate(emit_fp8_halves(builder, args[0], at)):
                target = builder.gep(args[1], [builder.add(at, I64(half * LANES))])
                builder.store(values, builder.bitcast(target, values.type.as_pointer()), align=4)

    return types.void(codes, floats, ahead), emit


def multiply_fp8(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    """`linear.project`, for FP8 panels. Several tiles share one widening of each block."""
    block = _block_of(panels)
    widened = stack(_WIDENED, np.float32)
    block_bytes = FP8_SCALE_BYTES + block * PANEL
    for index in range(count):
        own = (totals[0] + index * PANEL, totals[1])
        for number in range(depth // block):
            codes = panels + (index * size + number * block_bytes + FP8_SCALE_BYTES)
            part = (inputs[0] + number * block, inputs[1])
            if rows <= TILE_ROWS:
                multiply(rows, block, (codes,), part, own, own, (codes + LOOK_AHEAD,))
            else:
                _widen(codes, widened, codes + block_bytes)
                multiply(rows, block, (widened,), part, own, own, (widened,))
