"""The operations that images need: clamping, an affine map, and copies of chosen rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, copy_bytes, entry_point, present
from dovetail_kernels.cpu.runtime.program import Absent, Launch, row_grain
from dovetail_kernels.cpu.runtime.simd import WIDTH, fma, load, store, where


class _ClampArgs(NamedTuple):
    x: Pointer
    out: Pointer
    x_stride: int
    out_stride: int
    width: int
    low: float
    high: float


@entry_point
def _clamp(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.x_stride
    out = a.out + row * a.out_stride
    for i in range(0, a.width, WIDTH):
        values = load(x + i, a.width - i, 0.0)
        raised = where(values < a.low, a.low, values)
        store(out + i, a.width - i, where(raised > a.high, a.high, raised))


def clamp(x: Tensor, low: float, high: float, out: Tensor) -> Launch:
    arguments = _ClampArgs(
        x=x,
        out=out,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        width=x.shape[1],
        low=float(low),
        high=float(high),
    )
    return Launch(_clamp, len(x), arguments, row_grain(x.shape[1]))


class _AffineArgs(NamedTuple):
    x: Pointer
    weight: Pointer
    bias: Pointer
    width: int


@entry_point
def _affine(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.width
    for i in range(0, a.width, WIDTH):
        left = a.width - i
        weight = load(a.weight + i, left, 0.0)
        store(x + i, left, fma(load(x + i, left, 0.0), weight, load(a.bias + i, left, 0.0)))


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Launch:
    return Launch(_affine, len(x), _AffineArgs(x, weight, bias, x.shape[1]), row_grain(x.shape[1]))


class _TakeRowsArgs(NamedTuple):
    table: Pointer
    ids: Pointer
    axes: Pointer
    out: Pointer
    axis_stride: int
    width: int
    row_bytes: int


@entry_point
def _take_rows(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    out = a.out + row * a.width
    if present(a.axes):
        for column in range(a.width):
            source = a.ids[a.axes[column] * a.axis_stride + row]
            if source >= 0:
                out[column] = a.table[source * a.width + column]
    elif a.ids[row] >= 0:
        copy_bytes(a.table + a.ids[row] * a.width, out, a.row_bytes)


def take_rows(table: Tensor, ids: Tensor, out: Tensor, axes: Tensor | None) -> Launch:
    rows, width = out.shape
    arguments = _TakeRowsArgs(
        table=table,
        ids=ids,
        axes=Absent(torch.int32) if axes is None else axes,
        out=out,
        axis_stride=ids.stride(0),
        width=width,
        row_bytes=width * out.itemsize,
    )
    return Launch(_take_rows, rows, arguments, row_grain(width))
