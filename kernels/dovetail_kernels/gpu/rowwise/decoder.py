"""Operations on one row at a time: RMSNorm with its residual, scaling and gates."""

import math

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.rowwise import Gating, Norm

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
def _scale(
    x: tl.tensor, add: tl.tensor, factor: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if add is not None:
        values += tl.load(add + places, inside, 0.0).to(tl.float32)
    tl.store(x + places, (values * factor).to(x.dtype.element_ty), inside)


def scale(x: Tensor, factor: float, add: Tensor | None) -> None:
    rows, width = x.shape
    _scale[(rows, triton.cdiv(width, _BLOCK))](x, add, float(factor), width, _BLOCK)


@triton.jit
def _softcap(x: tl.tensor, stride: int, width: int, cap: float, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = x + tl.program_id(0).to(tl.int64) * stride + columns
    growth = tl.exp(tl.load(places, columns < width, 0.0) * (2.0 / cap))
    tl.store(places, cap - 2.0 * cap / (1.0 + growth), columns < width)


def softcap(x: Tensor, cap: float) -> None:
    rows, width = x.shape
    _softcap[(rows, triton.cdiv(width, _BLOCK))](x, x.stride(0), width, float(cap), _BLOCK)


@triton.jit
def _glu(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gates + row * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    up = tl.load(ups + row * UP_STRIDE + columns, inside, 0.0).to(tl.float32)
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT)
        up = tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    slope = SLOPE + SLOPE * CUBIC * gate * gate if CUBIC != 0 else SLOPE
    gated = gate / (1.0 + tl.exp(-gate * slope)) * (up + OFFSET)
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), inside)


def glu(gates: Tensor, ups: Tensor, out: Tensor, gating: Gating) -> None:
    rows, width = out.shape
    limit = gating.limit if gating.limit < math.inf else None
    _glu[(rows, triton.cdiv(width, _BLOCK))](
        *(gates, ups, out, gates.stride(0), ups.stride(0), width),
        *(gating.slope, gating.cubic, limit, gating.offset, _BLOCK),
    )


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
    inside = columns < WIDTH
    places = row * WIDTH + columns
    gate = tl.load(gates + row) if GATE_WIDTH == 1 else tl.load(gates + places, inside, 0.0)
    gated = tl.load(x + places, inside, 0.0).to(tl.float32) / (1.0 + tl.exp(-gate.to(tl.float32)))
    if add is not None:
        gated += tl.load(add + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, gated.to(out.dtype.element_ty), inside)


def sigmoid_gate(x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None) -> None:
    rows, width = x.shape
    grid = rows, triton.cdiv(width, _BLOCK)
    _sigmoid_gate[grid](x, gates, add, out, width, gates.shape[1], _BLOCK)
