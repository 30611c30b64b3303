"""Rounding for the bf16 tiles, whose two forms give the same bits.

`vdpbf16ps` is two fused multiply-adds, except that it takes denormal inputs and sums as zero. Here
every factor and starting sum below 2⁻⁵⁶ is made zero beforehand. So every sum is a multiple of
2⁻¹²⁶, which is never denormal, and plain multiply-adds need no special mode to match it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from dovetail_kernels.cpu.runtime.memory import Scratch
from dovetail_kernels.cpu.runtime.native import (
    I16,
    I32,
    PairHalf,
    Pointer,
    Signed,
    emit_store,
    entry_point,
    inline,
)
from dovetail_kernels.cpu.runtime.program import Coded, Launch, row_grain
from dovetail_kernels.cpu.runtime.simd import FLOATS, WIDTH, load

NATIVE = "vdpbf16ps"
PLAIN = "fma"

_SMALLEST = 2.0**-56
_SMALLEST_BITS = int(np.float32(_SMALLEST).view(np.int32)) >> 16


def _constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count if isinstance(kind, ir.VectorType) else value)


def emit_nearest(builder: Any, value: Any) -> Any:
    """Words whose high halves are the floats rounded to bf16, with ties to even."""
    kind = ir.VectorType(I32, value.type.count) if isinstance(value.type, ir.VectorType) else I32
    bits = builder.bitcast(value, kind)
    odd = builder.and_(builder.lshr(bits, _constant(kind, 16)), _constant(kind, 1))
    return builder.add(bits, builder.add(odd, _constant(kind, 0x7FFF)))


def _emit_flushed(builder: Any, value: Any) -> Any:
    below = builder.fcmp_ordered("<", value, _constant(value.type, _SMALLEST))
    above = builder.fcmp_ordered(">", value, _constant(value.type, -_SMALLEST))
    return builder.select(builder.and_(below, above), value.type(None), value)


def emit_rounded(builder: Any, value: Any) -> Any:
    """`emit_nearest`, with the low halves cleared, for a factor of a bf16 tile."""
    bits = emit_nearest(builder, _emit_flushed(builder, value))
    return builder.and_(bits, _constant(bits.type, -0x10000))


@intrinsic
def addend(_: Any, panel: Any, sums: Any) -> Signed:
    """The sums, made fit for this panel's tile to add to."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_flushed(builder, args[1]) if isinstance(panel.dtype, PairHalf) else args[1]

    return FLOATS(panel, FLOATS), emit


@intrinsic
def store_inputs(_: Any, panel: Any, row: Any, start: Any, values: Any) -> Signed:
    """Store inputs from `start` on as a float panel's tile takes them, and return them as stored.

    A row always has room for fp32 values. `vdpbf16ps` takes bf16 ones, in its first half.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, target, place, floats = args
        stored = floats
        if isinstance(panel.dtype, PairHalf):
            bits = emit_rounded(builder, floats)
            stored = floats = builder.bitcast(bits, floats.type)
            if panel.dtype.tile == NATIVE:
                high = builder.lshr(bits, _constant(bits.type, 16))
                stored = builder.trunc(high, ir.VectorType(I16, WIDTH))
                target = builder.bitcast(target, I16.as_pointer())
        emit_store(builder, target, place, stored)
        return floats

    return FLOATS(panel, row, types.int64, FLOATS), emit


@intrinsic
def skip_inputs(_: Any, panel: Any, row: Any, count: Any) -> Signed:
    """Move an even number of inputs along a row that `store_inputs` has filled."""
    halved = isinstance(panel.dtype, PairHalf) and panel.dtype.tile == NATIVE

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[1], [builder.lshr(args[2], args[2].type(int(halved)))])

    return row(panel, row, types.int64), emit


class _Bf16Args(NamedTuple):
    x: Pointer
    panels: Pointer
    out: Pointer
    depth: int
    pitch: int


@entry_point
def _round_to_bf16(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.depth
    out = a.out + row * a.pitch
    for i in range(0, a.depth, WIDTH):
        store_inputs(a.panels, out, i, load(x + i, a.depth - i, 0.0))


def round_rows(x: Tensor, panels: Tensor | Coded, scratch: Scratch) -> tuple[Launch, Tensor]:
    rows, depth = x.shape
    pitch = (-(-depth // WIDTH) | 1) * WIDTH  # An odd number of lines spreads rows over the cache.
    out = scratch.take((rows, pitch), torch.float32)
    arguments = _Bf16Args(x, panels, out, depth, pitch)
    return Launch(_round_to_bf16, rows, arguments, row_grain(depth)), out


def flushed(bias: Tensor) -> Tensor:
    return bias.masked_fill(bias.abs() < _SMALLEST, 0)


@inline
def flushed_bits(value: int) -> int:
    return 0 if value & 0x7FFF < _SMALLEST_BITS else value


class _FlushArgs(NamedTuple):
    panels: Pointer
    size: int


@entry_point
def _flush(arguments: Pointer, index: int) -> None:
    a = arguments[0]
    panel = a.panels + index * a.size
    for i in range(a.size):
        panel[i] = flushed_bits(panel[i])


def flush(panels: Tensor) -> Launch:
    return Launch(_flush, len(panels), _FlushArgs(panels, panels.stride(0)))
