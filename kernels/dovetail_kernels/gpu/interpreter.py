"""Makes Triton's interpreter compute as a GPU does, and with the same bits on any processor.

Triton's own stores bf16 and FP8 as integers and computes on those, truncates in casts, rounds
twice in `tl.fma`, and leaves `tl.dot` to BLAS and `tl.exp` to NumPy, whose bits follow the tile and
the processor. Sums and scans of bf16 stay wrong, so a kernel must widen to fp32 before one.

These are not a card's bits: a tensor core truncates inside a step, and its `exp` is approximate.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_E4M3_MAX = 448.0
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_TF32_BITS = np.uint32(0xFFFFE000)

_LN2 = 0.6931471805599453
_LOG2E = 1.4426950408889634
_EXP_SERIES = [1 / math.factorial(n) for n in range(13, -1, -1)]
_ATANH_SERIES = [2 / n for n in range(21, 0, -2)]

_plain_binary_op = InterpreterBuilder.binary_op
_plain_cast = InterpreterBuilder.cast_impl
_plain_fp_to_fp = InterpreterBuilder.create_fp_to_fp
_plain_argument = interpreter._implicit_cvt


@functools.cache
def emulate_gpu() -> None:
    """Replace the interpreter's arithmetic, for the rest of the process."""
    builder = InterpreterBuilder
    builder.binary_op = _binary_op
    builder.cast_impl = _cast
    builder.create_fp_to_fp = _fp_to_fp
    builder.create_fma = _fma
    builder.create_dot = _dot
    builder.create_exp = _elementwise(lambda x: _exp2(x * _LOG2E))
    builder.create_exp2 = _elementwise(_exp2)
    builder.create_log = _elementwise(lambda x: _log2(x) * _LN2)
    builder.create_log2 = _elementwise(_log2)
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    builder.get_bf16 = _bf16_constant
    interpreter._implicit_cvt = _argument


def _bf16_constant(builder: InterpreterBuilder, value: float) -> TensorHandle:
    """The compiler makes one from text with six decimals, so a smaller value becomes zero."""
    return _cast(builder, builder.get_fp32(float(f"{value:f}")), tl.bfloat16)


def _argument(value: Any) -> Any:
    """A float reaches a compiled kernel as fp32, and not as a constant that takes any type."""
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return _plain_argument(value)


def _widen(x: TensorHandle) -> TensorHandle:
    """The two types that NumPy lacks become fp32."""
    name = x.dtype.scalar.name
    if name == "bf16":
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if name == "fp8e4nv":
        return TensorHandle(_E4M3_VALUES[x.data], tl.float32)
    return x


def _round_to_odd(rounded: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Of the two floats around `rounded + error`, the one whose last bit is set.

    Rounding that to a narrower type gives what rounding the exact value would.
    """
    inexact = (error != 0) & np.isfinite(error)
    if not inexact.any():
        return rounded
    too_far = inexact & (np.signbit(error) != np.signbit(rounded))
    bits = rounded.view(f"u{rounded.itemsize}")
    return ((bits - too_far) | inexact).view(rounded.dtype)


def _cast(builder: InterpreterBuilder, source: TensorHandle, target: tl.dtype) -> TensorHandle:
    """Rounds once, to the nearest even. FP8 saturates."""
    source = _widen(source)
    name = target.scalar.name
    if name not in ("bf16", "fp8e4nv"):
        return _plain_cast(builder, source, target)
    with np.errstate(over="ignore", invalid="ignore"):
        values = source.data.astype(np.float32)
        if not np.can_cast(source.data.dtype, np.float32):
            values = _round_to_odd(values, source.data - values)
    if name == "bf16":
        bits = torch.from_numpy(values).bfloat16().view(torch.uint16)
    else:
        saturated = torch.from_numpy(values).clamp(-_E4M3_MAX, _E4M3_MAX)
        bits = saturated.to(torch.float8_e4m3fn).view(torch.uint8)
    return TensorHandle(bits.numpy(), target.scalar)


def _fp_to_fp(
    builder: InterpreterBuilder, source: TensorHandle, target: tl.dtype, rounding: Any
) -> TensorHandle:
    if tl.float8e4nv in (source.dtype.scalar, target.scalar):
        return _cast(builder, source, target)
    return _plain_fp_to_fp(builder, source, target, rounding)


def _binary_op(
    builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, operation: np.ufunc
) -> TensorHandle:
    """fp32 has over twice the digits of bf16, so rounding through it changes no result."""
    result = _plain_binary_op(builder, _widen(a), _widen(b), operation)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    elif a.dtype.scalar.name == "bf16":
        return _cast(builder, result, tl.bfloat16)
    return result


def _fma(
    builder: InterpreterBuilder, x: TensorHandle, y: TensorHandle, z: TensorHandle
) -> TensorHandle:
    """Rounds once in fp32 and narrower types, whose products are exact in fp64."""
    with np.errstate(over="ignore", invalid="ignore"):
        product = np.multiply(_widen(x).data, _widen(y).data, dtype=np.float64)
        addend = _widen(z).data.astype(np.float64)
        total = product + addend
        if z.dtype.scalar != tl.float64:
            added = total - product
            total = _round_to_odd(total, (product - (total - added)) + (addend - added))
        return _cast(builder, TensorHandle(total, tl.float64), z.dtype)


def _dot(
    builder: InterpreterBuilder,
    a: TensorHandle,
    b: TensorHandle,
    acc: TensorHandle,
    input_precision: Any,
    max_num_imprecise_acc: int,
) -> TensorHandle:
    """As on a tensor core, K is taken in steps, and each step's sum is added to `acc` in turn."""
    dtype = a.dtype.scalar
    if dtype.is_int():
        return TensorHandle(np.matmul(a.data, b.data, dtype=np.int32) + acc.data, tl.int32)
    if acc.dtype.scalar != tl.float32:
        raise NotImplementedError(f"The interpreter's dot adds to fp32, not to {acc.dtype}.")

    def operand(x: TensorHandle) -> np.ndarray:
        values = _widen(x).data
        if dtype == tl.float32 and input_precision.name == "TF32":
            values = (values.view(np.uint32) & _TF32_BITS).view(np.float32)
        return np.array(values, np.float64, order="C", ndmin=3)

    out = np.array(acc.data, order="C", ndmin=3)
    _accumulate(operand(a), operand(b), out, 32 if dtype.is_fp8() else 16)
    return TensorHandle(out.reshape(acc.data.shape), tl.float32)


@numba.njit
def _accumulate(a: np.ndarray, b: np.ndarray, acc: np.ndarray, step: int) -> None:
    """acc [batch, M, N] += a [batch, M, K] @ b [batch, K, N], rounded to fp32 after each step."""
    batches, rows, depth = a.shape
    columns = b.shape[2]
    sums = np.empty(columns)
    for batch in range(batches):
        for m in range(rows):
            for start in range(0, depth, step):
                for n in range(columns):
                    sums[n] = acc[batch, m, n]
                for k in range(start, min(start + step, depth)):
                    left = a[batch, m, k]
                    for n in range(columns):
                        sums[n] += left * b[batch, k, n]
                for n in range(columns):
                    acc[batch, m, n] = sums[n]


def _elementwise(function: Callable[[np.ndarray], np.ndarray]) -> Callable[..., TensorHandle]:
    """A method of the builder that computes `function` in fp64."""

    def method(builder: InterpreterBuilder, x: TensorHandle) -> TensorHandle:
        with np.errstate(all="ignore"):
            values = function(x.data.astype(np.float64))
            return TensorHandle(values.astype(x.data.dtype), x.dtype.scalar)

    return method


def _exp2(x: np.ndarray) -> np.ndarray:
    """A series, since IEEE 754 fixes the bits of + and *, and not those of a library's `exp`."""
    x = np.clip(x, -1100, 1100)
    whole = np.rint(x)
    return np.ldexp(np.polyval(_EXP_SERIES, (x - whole) * _LN2), whole.astype(np.int32))


def _log2(x: np.ndarray) -> np.ndarray:
    """With x = m * 2**e and m near 1, ln m = 2 atanh((m - 1) / (m + 1))."""
    _, exponent = np.frexp(x * math.sqrt(0.5))
    mantissa = np.ldexp(x, -exponent)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = exponent + ratio * np.polyval(_ATANH_SERIES, ratio * ratio) * _LOG2E
    return np.where((x > 0) & (x < np.inf), series, np.log2(x))
