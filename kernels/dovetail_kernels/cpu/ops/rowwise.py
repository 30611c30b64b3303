"""Operations on one row at a time: RMSNorm, scaling and gates."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, function, present
from dovetail_kernels.cpu.runtime.simd import WIDTH, fma, load, sigmoid, splat, store, total
from dovetail_kernels.cpu.runtime.thread_pool import Absent, Launch
from dovetail_kernels.interface import Norm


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
    sizes = x.shape[1], out.stride(0)
    arguments = _RmsNormArgs(x, addend, norm.weight, out, *sizes, norm.eps, float(add_scale))
    return Launch(_rms_norm, len(x), arguments)


class _ScaleArgs(NamedTuple):
    x: Pointer
    width: int
    factor: float


@entry_point
def _scale(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x = a.x + row * a.width
    for i in range(0, a.width, WIDTH):
        store(x + i, a.width - i, load(x + i, a.width - i, 0.0) * a.factor)


def scale(x: Tensor, factor: float) -> Launch:
    return Launch(_scale, len(x), _ScaleArgs(x, x.shape[1], float(factor)))


class _SiluGateArgs(NamedTuple):
    gate_up: Pointer
    out: Pointer
    width: int


@entry_point
def _silu_gate(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    gates = a.gate_up + 2 * row * a.width
    for i in range(0, a.width, WIDTH):
        left = a.width - i
        gate, up = load(gates + i, left, 0.0), load(gates + (a.width + i), left, 0.0)
        store(a.out + (row * a.width + i), left, gate * sigmoid(gate) * up)


def silu_gate(gate_up: Tensor, out: Tensor) -> Launch:
    return Launch(_silu_gate, len(out), _SiluGateArgs(gate_up, out, out.shape[1]))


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
        at, left = row * a.width + i, a.width - i
        gate = splat(gates[0]) if a.gate_width == 1 else load(gates + i, left, 0.0)
        gated = load(a.x + at, left, 0.0) * sigmoid(gate)
        store(a.out + at, left, gated + load(a.add + at, left, 0.0) if present(a.add) else gated)


def sigmoid_gate(x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None) -> Launch:
    addend = Absent() if add is None else add
    arguments = _SigmoidGateArgs(x, gates, addend, out, x.shape[1], gates.shape[1])
    return Launch(_sigmoid_gate, len(x), arguments)
