"""Vectors of 16 lanes as a Numba type, lowered to generic LLVM vectors.

LLVM maps one onto four NEON registers, two of AVX2 or one of AVX-512, so sums across lanes have the
same order everywhere. Operators work lane by lane, and broadcast a scalar on their right.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dovetail_kernels.cpu.runtime.native import (
    F32,
    I16,
    I32,
    I64,
    Pointer,
    Signed,
    call_llvm,
    emit_load,
    inline,
)

WIDTH = 16

Vector: TypeAlias = Any


class VectorType(types.Type):
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"{lane}x{WIDTH}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, WIDTH))


FLOATS, WORDS, FLAGS = (VectorType(t) for t in (types.float32, types.uint32, types.boolean))
_FLOATS = ir.VectorType(F32, WIDTH)
_WORDS = ir.VectorType(I32, WIDTH)


def emit_splat(builder: Any, scalar: Any, lanes: int = WIDTH) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)([0] * lanes))


def _as_vectors(context: Any, builder: Any, kind: VectorType, args: Any, given: Any) -> list[Any]:
    return [
        arg if t == kind else emit_splat(builder, context.cast(builder, arg, t, kind.lane))
        for arg, t in zip(args, given, strict=True)
    ]


def _define(op: Any, result: VectorType | None, emitters: dict[Any, Callable[..., Any]]) -> None:
    @type_callable(op)
    def _type(_: Any) -> Callable[..., Any]:
        return lambda left, right: (result or left) if left in emitters else None

    @lower_builtin(op, VectorType, types.Any)
    def _lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.args[0]
        return emitters[kind](builder, *_as_vectors(context, builder, kind, args, signature.args))


def _comparisons(symbol: str) -> dict[Any, Callable[..., Any]]:
    return {
        FLOATS: lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        WORDS: lambda builder, a, b: builder.icmp_unsigned(symbol, a, b),
    }


_B = ir.IRBuilder
_define(operator.add, None, {FLOATS: _B.fadd, WORDS: _B.add})
_define(operator.sub, None, {FLOATS: _B.fsub, WORDS: _B.sub})
_define(operator.mul, None, {FLOATS: _B.fmul, WORDS: _B.mul})
_define(operator.truediv, None, {FLOATS: _B.fdiv})
_define(operator.and_, None, {WORDS: _B.and_, FLAGS: _B.and_})
_define(operator.or_, None, {WORDS: _B.or_, FLAGS: _B.or_})
_define(operator.xor, None, {WORDS: _B.xor})
_define(operator.lshift, None, {WORDS: _B.shl})
_define(operator.rshift, None, {WORDS: _B.lshr})
_define(operator.lt, FLAGS, _comparisons("<"))
_define(operator.le, FLAGS, _comparisons("<="))
_define(operator.gt, FLAGS, _comparisons(">"))
_define(operator.ge, FLAGS, _comparisons(">="))
_define(operator.eq, FLAGS, _comparisons("=="))


@intrinsic
def splat(_: Any, value: Any) -> Signed:
    """Broadcast a float to every lane."""
    return FLOATS(types.float32), lambda c, builder, s, args: emit_splat(builder, args[0])


def _emit_count_from(builder: Any, start: Any) -> Any:
    return builder.add(emit_splat(builder, builder.trunc(start, I32)), _WORDS(list(range(WIDTH))))


@intrinsic
def count_from(_: Any, start: Any) -> Signed:
    """The words `start`, `start + 1`, and so on."""
    return WORDS(types.int64), lambda c, builder, s, args: _emit_count_from(builder, args[0])


def _emit_first_lanes(builder: Any, count: Any) -> Any:
    limit = emit_splat(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", _emit_count_from(builder, I64(0)), limit)


@intrinsic
def load(_: Any, pointer: Any, count: Any, fill: Any) -> Signed:
    """Load up to `count` floats. The other lanes get `fill`, and their memory is not read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = builder.bitcast(args[0], _FLOATS.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", args[1], I64(WIDTH)), True) as (full, part):
            with full:
                whole = builder.load(source, align=4)
                whole_block = builder.block
            with part:
                lanes = _emit_first_lanes(builder, args[1])
                rest = emit_splat(builder, args[2])
                name = f"llvm.masked.load.v{WIDTH}f32.p0"
                some = call_llvm(builder, name, _FLOATS, source, I32(4), lanes, rest)
                some_block = builder.block
        loaded = builder.phi(_FLOATS)
        loaded.add_incoming(whole, whole_block)
        loaded.add_incoming(some, some_block)
        return loaded

    return FLOATS(types.CPointer(types.float32), types.int64, types.float32), emit


@intrinsic
def store(_: Any, pointer: Any, count: Any, vector: Any) -> Signed:
    """Write up to `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = builder.bitcast(args[0], _FLOATS.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", args[1], I64(WIDTH)), True) as (full, part):
            with full:
                builder.store(args[2], target, align=4)
            with part:
                name = f"llvm.masked.store.v{WIDTH}f32.p0"
                lanes = _emit_first_lanes(builder, args[1])
                call_llvm(builder, name, ir.VoidType(), args[2], target, I32(4), lanes)

    return types.void(types.CPointer(types.float32), types.int64, FLOATS), emit


@intrinsic
def where(_: Any, flags: Any, chosen: Any, other: Any) -> Signed:
    """Select floats lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choices = _as_vectors(context, builder, FLOATS, args[1:], signature.args[1:])
        return builder.select(args[0], *choices)

    return FLOATS(FLAGS, chosen, other), emit


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Signed:
    """`a * b + c`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_fma(builder, *_as_vectors(context, builder, FLOATS, args, signature.args))

    return FLOATS(a, b, c), emit


def _emit_fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (
            builder.shuffle_vector(vector, vector, ir.VectorType(I32, half)(list(lanes)))
            for lanes in (range(half), range(half, 2 * half))
        )
        vector = combine(low, high)
    return builder.extract_element(vector, I32(0))


@intrinsic
def total(_: Any, vector: Any) -> Signed:
    """The sum of the lanes, as a balanced tree."""
    return types.float32(FLOATS), lambda c, b, s, args: _emit_fold(b, args[0], b.fadd)


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def largest(_: Any, vector: Any) -> Signed:
    """The largest lane. None may be NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_fold(builder, args[0], partial(_emit_larger, builder))

    return types.float32(FLOATS), emit


def _emit_fold_rows(builder: Any, square: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Each pass halves the rows' widths, and puts two vectors' rows into one."""
    vectors = [emit_load(builder, square, row * WIDTH, _FLOATS) for row in range(WIDTH)]
    while (half := len(vectors) // 2) > 0:
        sides = [
            _WORDS([lane for lane in range(2 * WIDTH) if lane // half % 2 == side])
            for side in range(2)
        ]
        vectors = [
            combine(*(builder.shuffle_vector(first, second, lanes) for lanes in sides))
            for first, second in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@intrinsic
def row_totals(_: Any, square: Any) -> Signed:
    """`total` of each row of a square of floats, in a lane for each."""
    return FLOATS(square), lambda c, b, s, args: _emit_fold_rows(b, args[0], b.fadd)


@intrinsic
def row_maxima(_: Any, square: Any) -> Signed:
    """`largest` of each row of a square of floats, in a lane for each."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_fold_rows(builder, args[0], partial(_emit_larger, builder))

    return FLOATS(square), emit


@intrinsic
def lane_bits(_: Any, flags: Any) -> Signed:
    """Flags as an integer, with lane 0 in the lowest bit."""
    return types.int64(FLAGS), lambda c, b, s, args: b.zext(b.bitcast(args[0], I16), I64)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@intrinsic
def flags_of(_: Any, bits: Any) -> Signed:
    """The inverse of `lane_bits`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.trunc(args[0], I16), ir.VectorType(ir.IntType(1), WIDTH))

    return FLAGS(types.int64), emit


@intrinsic
def reinterpret(_: Any, vector: Any) -> Signed:
    """The bits of floats as words, or of words as floats."""
    result, kind = (WORDS, _WORDS) if vector == FLOATS else (FLOATS, _FLOATS)
    return result(vector), lambda c, builder, s, args: builder.bitcast(args[0], kind)


@inline
def copy(source: Pointer, target: Pointer, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(target + i, count - i, load(source + i, count - i, 0.0))


@inline
def maximum(a: Vector, b: Any) -> Vector:
    """The larger of each pair of lanes; `b` where `a` is NaN."""
    return where(a > b, a, b)


@inline
def minimum(a: Vector, b: Any) -> Vector:
    """The smaller of each pair of lanes; `b` where `a` is NaN."""
    return where(a < b, a, b)


ROUND = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's lowest bits.
_LN2_HIGH = 0.693359375  # Few enough bits that its product with an exponent is exact.
_LN2_LOW = float(np.log(2) - _LN2_HIGH)
_LOG2_E = float(np.log2(np.e))


@inline
def exp(x: Vector) -> Vector:
    """`eˣ` for x ≤ 0, to about one part in 10⁷. Exactly 1 at 0, and 0 below -87."""
    shifted = fma(x, _LOG2_E, ROUND)
    n = shifted - ROUND
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return where(x < -87.0, 0.0, series * reinterpret((reinterpret(shifted) + 127) << 23))


@inline
def sigmoid(x: Vector) -> Vector:
    """It is made from `exp(-|x|)`, which cannot overflow."""
    negative = x < 0.0
    small = exp(where(negative, x, x * -1.0))
    return where(negative, small, 1.0) / (small + 1.0)


ROUGH_ERROR = 1.0625
"""`rough_exp` is too large by a factor between 1 and this, apart from rounding."""


@inline
def rough_exp(x: Vector) -> Vector:
    """`eˣ` for x ≤ 0, in three operations: a line between powers of two. It stops at e⁻⁸⁷."""
    # The sum's lowest bits are a float's exponent and the first 14 bits of its fraction.
    shifted = fma(maximum(x, -87.0), _LOG2_E * 2**14, 2**23 + 127 * 2**14)
    return reinterpret(reinterpret(shifted) << 9)
