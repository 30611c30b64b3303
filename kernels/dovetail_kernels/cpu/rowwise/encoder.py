"""The operations of encoders and embedders: LayerNorm, GELU and pooling."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, present
from dovetail_kernels.cpu.runtime.program import Absent, Launch, row_grain
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    exp,
    fma,
    load,
    sigmoid,
    splat,
    store,
    total,
    where,
)
from dovetail_kernels.interface.rowwise import GELU_TANH, Norm

_SLOPE = GELU_TANH.slope
_CUBIC_SLOPE = GELU_TANH.slope * GELU_TANH.cubic


class _LayerNormArgs(NamedTuple):
    x: Pointer
    add: Pointer
    weight: Pointer
    bias: Pointer
    out: Pointer
    width: int
    eps: float


@entry_point
def _layer_norm(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.width
    out = a.out + row * a.width
    sums = squares = splat(0.0)
    for i in range(0, a.width, WIDTH):
        values = load(x + i, a.width - i, 0.0)
        if present(a.add):
            values = values + load(a.add + (row * a.width + i), a.width - i, 0.0)
            store(x + i, a.width - i, values)
        sums = sums + values
    mean = np.float32(total(sums) / a.width)
    for i in range(0, a.width, WIDTH):
        centred = load(x + i, a.width - i, mean) - mean
        squares = fma(centred, centred, squares)
    inverse = 1.0 / np.sqrt(total(squares) / a.width + a.eps)
    for i in range(0, a.width, WIDTH):
        left = a.width - i
        normed = (load(x + i, left, 0.0) - mean) * inverse
        weight = load(a.weight + i, left, 0.0)
        store(out + i, left, fma(normed, weight, load(a.bias + i, left, 0.0)))


def layer_norm(
    x: Tensor, norm: Norm, bias: Tensor, add: Tensor | None, out: Tensor | None
) -> Launch:
    arguments = _LayerNormArgs(
        x=x,
        add=Absent() if add is None else add,
        weight=norm.weight,
        bias=bias,
        out=x if out is None else out,
        width=x.shape[1],
        eps=norm.eps,
    )
    return Launch(_layer_norm, len(x), arguments, row_grain(x.shape[1]))


class _GeluArgs(NamedTuple):
    x: Pointer
    width: int


@entry_point
def _gelu(arguments: Pointer, row: int) -> None:
    """The normal distribution's tail is Abramowitz and Stegun's 26.2.17, to within 10⁻⁷."""
    a = arguments[0]
    x = a.x + row * a.width
    for i in range(0, a.width, WIDTH):
        values = load(x + i, a.width - i, 0.0)
        negative = values < 0.0
        t = splat(1.0) / fma(where(negative, values * -1.0, values), 0.2316419, 1.0)
        series = fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937)
        series = fma(fma(series, t, -0.356563782), t, 0.319381530) * t
        tail = series * exp(values * values * -0.5) * 0.3989422804
        store(x + i, a.width - i, values * where(negative, tail, fma(tail, -1.0, 1.0)))


@entry_point
def _gelu_tanh(arguments: Pointer, row: int) -> None:
    """`(1 + tanh(y)) / 2` is `sigmoid(2y)`."""
    a = arguments[0]
    x = a.x + row * a.width
    for i in range(0, a.width, WIDTH):
        values = load(x + i, a.width - i, 0.0)
        steepened = values * fma(values * values, _CUBIC_SLOPE, _SLOPE)
        store(x + i, a.width - i, values * sigmoid(steepened))


def gelu(x: Tensor, tanh: bool) -> Launch:
    kernel = _gelu_tanh if tanh else _gelu
    return Launch(kernel, len(x), _GeluArgs(x, x.shape[1]), row_grain(x.shape[1]))


class _PoolArgs(NamedTuple):
    x: Pointer
    spans: Pointer
    out: Pointer
    width: int


@entry_point
def _pool(arguments: Pointer, index: int) -> None:
    a = arguments[0]
    first = a.spans[2 * index]
    count = a.spans[2 * index + 1]
    for i in range(0, a.width, WIDTH):
        sums = splat(0.0)
        for row in range(first, first + count):
            sums = sums + load(a.x + (row * a.width + i), a.width - i, 0.0)
        store(a.out + (index * a.width + i), a.width - i, sums / count)


def pool(x: Tensor, spans: Tensor, out: Tensor) -> Launch:
    return Launch(_pool, len(out), _PoolArgs(x, spans, out, x.shape[1]))
