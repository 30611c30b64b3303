"""Operations on one row at a time: RMSNorm with its residual, scaling and gates."""

import math

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.rowwise import Gating, Norm

_BLOCK_N = 1024


@triton.jit
def _rms_norm_kernel(
    x_ptr: tl.tensor,
    add_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    add_scale: float,
    N: tl.constexpr,
    STRIDE_OM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`x += add * add_scale` in place, and then `out = x / sqrt(mean(x²) + eps) * weight`."""
    offs_n = tl.arange(0, BLOCK_N)
    mask = offs_n < N
    row = tl.program_id(0).to(tl.int64)
    offs = row * N + offs_n
    x = tl.load(x_ptr + offs, mask=mask, other=0.0)
    if add_ptr is not None:
        add = tl.load(add_ptr + offs, mask=mask, other=0.0).to(tl.float32) * add_scale
        x = (x.to(tl.float32) + add).to(x_ptr.dtype.element_ty)
        tl.store(x_ptr + offs, x, mask=mask)
    x = x.to(tl.float32)
    rstd = 1.0 / tl.sqrt(tl.sum(x * x) / N + eps)
    x_hat = x * rstd
    out = x_hat * tl.load(weight_ptr + offs_n, mask=mask, other=0.0)
    tl.store(out_ptr + row * STRIDE_OM + offs_n, out.to(out_ptr.dtype.element_ty), mask=mask)


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None, add_scale: float) -> None:
    M, N = x.shape
    block_n = triton.next_power_of_2(N)
    _rms_norm_kernel[(M,)](
        x,
        add,
        norm.weight,
        out,
        norm.eps,
        float(add_scale),
        N=N,
        STRIDE_OM=out.stride(0),
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 16),
    )


@triton.jit
def _scale_kernel(
    x_ptr: tl.tensor, add_ptr: tl.tensor, factor: float, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """`x = (x + add) * factor`, in place."""
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    row = tl.program_id(0).to(tl.int64)
    offs = row * N + offs_n
    x = tl.load(x_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    if add_ptr is not None:
        x += tl.load(add_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    tl.store(x_ptr + offs, (x * factor).to(x_ptr.dtype.element_ty), mask=mask)


def scale(x: Tensor, factor: float, add: Tensor | None) -> None:
    M, N = x.shape
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _scale_kernel[grid](x, add, float(factor), N=N, BLOCK_N=_BLOCK_N)


@triton.jit
def _softcap_kernel(
    x_ptr: tl.tensor, stride_xm: int, N: int, cap: float, BLOCK_N: tl.constexpr
) -> None:
    """`x = cap * tanh(x / cap)` in place, with `tanh(y) = 1 - 2 / (1 + exp(2y))`."""
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.program_id(0).to(tl.int64)
    x_ptrs = x_ptr + row * stride_xm + offs_n
    mask = offs_n < N
    x = tl.load(x_ptrs, mask=mask, other=0.0)
    exp_2y = tl.exp(x * (2.0 / cap))
    tl.store(x_ptrs, cap - 2.0 * cap / (1.0 + exp_2y), mask=mask)


def softcap(x: Tensor, cap: float) -> None:
    M, N = x.shape
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _softcap_kernel[grid](x, x.stride(0), N, float(cap), BLOCK_N=_BLOCK_N)


@triton.jit
def _glu_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    STRIDE_GM: tl.constexpr,
    STRIDE_UM: tl.constexpr,
    N: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out = gate * sigmoid(SLOPE * (gate + CUBIC * gate³)) * (up + OFFSET)`.

    With a `LIMIT`, `gate` is first clamped from above and `up` from both sides.
    """
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    gate = tl.load(gate_ptr + row * STRIDE_GM + offs_n, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + row * STRIDE_UM + offs_n, mask=mask, other=0.0).to(tl.float32)
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT)
        up = tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    slope = SLOPE + SLOPE * CUBIC * gate * gate if CUBIC != 0 else SLOPE
    activation = gate / (1.0 + tl.exp(-gate * slope))
    out = activation * (up + OFFSET)
    tl.store(out_ptr + row * N + offs_n, out.to(out_ptr.dtype.element_ty), mask=mask)


def glu(gate: Tensor, up: Tensor, out: Tensor, gating: Gating) -> None:
    M, N = out.shape
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _glu_kernel[grid](
        gate,
        up,
        out,
        STRIDE_GM=gate.stride(0),
        STRIDE_UM=up.stride(0),
        N=N,
        SLOPE=gating.slope,
        CUBIC=gating.cubic,
        LIMIT=gating.limit if gating.limit < math.inf else None,
        OFFSET=gating.offset,
        BLOCK_N=_BLOCK_N,
    )


@triton.jit
def _sigmoid_gate_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    add_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    GATE_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out = x * sigmoid(gate) + add`. `gate` is `[M, N]` or `[M, 1]`."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    offs = row * N + offs_n
    if GATE_N == 1:
        gate = tl.load(gate_ptr + row)
    else:
        gate = tl.load(gate_ptr + offs, mask=mask, other=0.0)
    x = tl.load(x_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    out = x / (1.0 + tl.exp(-gate.to(tl.float32)))
    if add_ptr is not None:
        out += tl.load(add_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + offs, out.to(out_ptr.dtype.element_ty), mask=mask)


def sigmoid_gate(x: Tensor, gate: Tensor, out: Tensor, add: Tensor | None) -> None:
    M, N = x.shape
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _sigmoid_gate_kernel[grid](x, gate, add, out, N=N, GATE_N=gate.shape[1], BLOCK_N=_BLOCK_N)
