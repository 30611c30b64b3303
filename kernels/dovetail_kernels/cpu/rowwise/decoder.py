"""Operations on one row at a time: RMSNorm, scaling and gates."""

from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, function, present
from dovetail_kernels.cpu.runtime.program import CLAIM_VALUES, Absent, Launch, row_grain
from dovetail_kernels.cpu.runtime.simd import WIDTH, fma, load, sigmoid, splat, store, total, where
from dovetail_kernels.interface.rowwise import SILU, Gating, Norm


@function
def normalise(x: Pointer, weight: Pointer, eps: float, width: int, out: Pointer) -> None:
    squares = splat(0.0)
    for i in range(0, width, WIDTH):
        values = load(x + i, width - i, 0.0)
        squares = fma(values, values, squares)
    inverse = 1.0 / np.sqrt(total(squares) / width + eps)
    for i in range(0, width, WIDTH):
        left = width - i
        store(out + i, left, load(x + i, left, 0.0) * inverse * load(weight + i, left, 0.0))


class _RmsNormArgs(NamedTuple):
    x: Pointer
    add: Pointer
    weight: Pointer
    out: Pointer
    width: int
    out_stride: int
    eps: float
    add_scale: float


@entry_point
def _rms_norm(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.width
    if present(a.add):
        add = a.add + row * a.width
        for i in range(0, a.width, WIDTH):
            left = a.width - i
            store(x + i, left, load(x + i, left, 0.0) + load(add + i, left, 0.0) * a.add_scale)
    normalise(x, a.weight, a.eps, a.width, a.out + row * a.out_stride)


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None, add_scale: float) -> Launch:
    addend = Absent() if add is None else add
    arguments = _RmsNormArgs(
        x=x,
        add=addend,
        weight=norm.weight,
        out=out,
        width=x.shape[1],
        out_stride=out.stride(0),
        eps=norm.eps,
        add_scale=float(add_scale),
    )
    return Launch(_rms_norm, len(x), arguments, row_grain(x.shape[1]))


class _ScaleArgs(NamedTuple):
    x: Pointer
    add: Pointer
    width: int
    factor: float


@entry_point
def _scale(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    for i in range(0, a.width, WIDTH):
        at = row * a.width + i
        left = a.width - i
        x = load(a.x + at, left, 0.0)
        store(a.x + at, left, (x + load(a.add + at, left, 0.0) if present(a.add) else x) * a.factor)


def scale(x: Tensor, factor: float, add: Tensor | None) -> Launch:
    addend = Absent() if add is None else add
    return Launch(
        _scale, len(x), _ScaleArgs(x, addend, x.shape[1], float(factor)), row_grain(x.shape[1])
    )


class _SoftcapArgs(NamedTuple):
    x: Pointer
    stride: int
    width: int
    cap: float


@entry_point
def _softcap(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.stride
    for i in range(0, a.width, WIDTH):
        doubled = load(x + i, a.width - i, 0.0) * (2 / a.cap)
        store(x + i, a.width - i, fma(sigmoid(doubled), 2 * a.cap, -a.cap))


def softcap(x: Tensor, cap: float) -> Launch:
    return Launch(_softcap, len(x), _SoftcapArgs(x, x.stride(0), x.shape[1], float(cap)))


class _GluArgs(NamedTuple):
    gates: Pointer
    gate_stride: int
    ups: Pointer
    up_stride: int
    out: Pointer
    width: int
    is_silu: int
    slope: float
    cubic: float
    limit: float
    offset: float


@entry_point
def _glu(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    row, part = divmod(task, (a.width + CLAIM_VALUES - 1) // CLAIM_VALUES)
    gates = a.gates + row * a.gate_stride
    ups = a.ups + row * a.up_stride
    for i in range(part * CLAIM_VALUES, min((part + 1) * CLAIM_VALUES, a.width), WIDTH):
        left = a.width - i
        steepened = gate = load(gates + i, left, 0.0)
        up = load(ups + i, left, 0.0)
        if not a.is_silu:
            gate = where(gate > a.limit, a.limit, gate)
            up = where(up > a.limit, a.limit, where(up < -a.limit, -a.limit, up)) + a.offset
            steepened = gate * fma(gate * gate, a.slope * a.cubic, a.slope)
        store(a.out + (row * a.width + i), left, gate * sigmoid(steepened) * up)


def glu(gates: Tensor, ups: Tensor, out: Tensor, gating: Gating) -> Launch:
    slope, cubic, limit, offset = map(float, astuple(gating))
    width = out.shape[1]
    arguments = _GluArgs(
        gates=gates,
        gate_stride=gates.stride(0),
        ups=ups,
        up_stride=ups.stride(0),
        out=out,
        width=width,
        is_silu=int(gating == SILU),
        slope=slope,
        cubic=cubic,
        limit=limit,
        offset=offset,
    )
    return Launch(_glu, len(out) * -(-width // CLAIM_VALUES), arguments, row_grain(width))


class _SigmoidGateArgs(NamedTuple):
    x: Pointer
    gates: Pointer
    add: Pointer
    out: Pointer
    width: int
    gate_width: int


@entry_point
def _sigmoid_gate(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    gates = a.gates + row * a.gate_width
    for i in range(0, a.width, WIDTH):
        at = row * a.width + i
        left = a.width - i
        gate = splat(gates[0]) if a.gate_width == 1 else load(gates + i, left, 0.0)
        gated = load(a.x + at, left, 0.0) * sigmoid(gate)
        store(a.out + at, left, gated + load(a.add + at, left, 0.0) if present(a.add) else gated)


def sigmoid_gate(x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None) -> Launch:
    addend = Absent() if add is None else add
    arguments = _SigmoidGateArgs(x, gates, addend, out, x.shape[1], gates.shape[1])
    return Launch(_sigmoid_gate, len(x), arguments, row_grain(x.shape[1]))
