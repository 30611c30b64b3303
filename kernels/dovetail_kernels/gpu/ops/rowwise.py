"""Operations on one row at a time: RMSNorm with its residual, scaling and gates."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface import Norm

_BLOCK = 1024


@triton.jit
def _rms_norm(
    x: tl.tensor,
    add: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    add_scale: float,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64)
    places = row * WIDTH + columns
    values = tl.load(x + places, inside, 0.0)
    if add is not None:
        addend = tl.load(add + places, inside, 0.0).to(tl.float32) * add_scale
        values = (values.to(tl.float32) + addend).to(x.dtype.element_ty)
        tl.store(x + places, values, inside)
    wide = values.to(tl.float32)
    inverse = 1.0 / tl.sqrt(tl.sum(wide * wide) / WIDTH + eps)
    normed = wide * inverse * tl.load(weight + columns, inside, 0.0)
    tl.store(out + row * OUT_STRIDE + columns, normed.to(out.dtype.element_ty), inside)


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None, add_scale: float) -> None:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(rows,)](
        x,
        add,
        norm.weight,
        out,
        norm.eps,
        float(add_scale),
        width,
        out.stride(0),
        block,
        num_warps=warps,
    )


@triton.jit
def _scale(x: tl.tensor, factor: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    scaled = tl.load(places, inside, 0.0).to(tl.float32) * factor
    tl.store(places, scaled.to(x.dtype.element_ty), inside)


def scale(x: Tensor, factor: float) -> None:
    rows, width = x.shape
    _scale[(rows, triton.cdiv(width, _BLOCK))](x, float(factor), width, _BLOCK)


@triton.jit
def _silu_gate(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    gated = gate / (1.0 + tl.exp(-gate)) * up
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), inside)


def silu_gate(gate_up: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    _silu_gate[(rows, triton.cdiv(width, _BLOCK))](gate_up, out, width, _BLOCK)


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,
    gates: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, row * WIDTH + columns
    gate = tl.load(gates + row) if GATE_WIDTH == 1 else tl.load(gates + places, inside, 0.0)
    gated = tl.load(x + places, inside, 0.0).to(tl.float32) / (1.0 + tl.exp(-gate.to(tl.float32)))
    if add is not None:
        gated += tl.load(add + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, gated.to(out.dtype.element_ty), inside)


def sigmoid_gate(x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None) -> None:
    rows, width = x.shape
    grid = rows, triton.cdiv(width, _BLOCK)
    _sigmoid_gate[grid](x, gates, add, out, width, gates.shape[1], _BLOCK)
