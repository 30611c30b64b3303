"""Operations on one row at a time: RMSNorm with its residual, scaling and gates."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.rowwise.fp8 import Fp8Rows, store_fp8
from dovetail_kernels.gpu.rowwise.gating import apply_gating
from dovetail_kernels.interface.rowwise import Gating, Norm

_BLOCK_N = 1024


@triton.jit
def _rms_norm_kernel(
    x_ptr: tl.tensor,
    add_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    eps: float,
    add_scale: float,
    N: tl.constexpr,
    STRIDE_OM: tl.constexpr,
    FP8_GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`x += add * add_scale` in place, and then `out = x / sqrt(mean(x²) + eps) * weight`.

    With an `FP8_GROUP`, it also stores `out` rounded to FP8.
    """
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
    out = out.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * STRIDE_OM + offs_n, out, mask=mask)
    if FP8_GROUP is not None:
        store_fp8(out, codes_ptr, scales_ptr, row, 0, N, FP8_GROUP)


def rms_norm(
    x: Tensor,
    norm: Norm,
    out: Tensor,
    add: Tensor | None,
    add_scale: float,
    fp8: Fp8Rows | None = None,
) -> None:
    M, N = x.shape
    block_n = triton.next_power_of_2(N)
    _rms_norm_kernel[(M,)](
        x,
        add,
        norm.weight,
        out,
        fp8.codes if fp8 else None,
        fp8.scales if fp8 else None,
        norm.eps,
        float(add_scale),
        N=N,
        STRIDE_OM=out.stride(0),
        FP8_GROUP=fp8.group if fp8 else None,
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
def soft_capped(x: tl.tensor, cap: float) -> tl.tensor:
    """`cap * tanh(x / cap)`, with `tanh(y) = 1 - 2 / (1 + exp(2y))`."""
    exp_2y = tl.exp(x * (2.0 / cap))
    return cap - 2.0 * cap / (1.0 + exp_2y)


@triton.jit
def _softcap_kernel(
    x_ptr: tl.tensor, stride_xm: int, N: int, cap: float, BLOCK_N: tl.constexpr
) -> None:
    """`x = soft_capped(x, cap)` in place."""
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.program_id(0).to(tl.int64)
    x_ptrs = x_ptr + row * stride_xm + offs_n
    mask = offs_n < N
    x = tl.load(x_ptrs, mask=mask, other=0.0)
    tl.store(x_ptrs, soft_capped(x, cap), mask=mask)


def softcap(x: Tensor, cap: float) -> None:
    M, N = x.shape
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _softcap_kernel[grid](x, x.stride(0), N, float(cap), BLOCK_N=_BLOCK_N, enable_fp_fusion=False)


@triton.jit
def _glu_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    STRIDE_GM: tl.constexpr,
    STRIDE_UM: tl.constexpr,
    N: tl.constexpr,
    GATING: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out = activation(gate) * up`, as `GATING` says."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    gate = tl.load(gate_ptr + row * STRIDE_GM + offs_n, mask=mask, other=0.0)
    up = tl.load(up_ptr + row * STRIDE_UM + offs_n, mask=mask, other=0.0)
    out = apply_gating(gate, up, GATING)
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
        GATING=gating,
        BLOCK_N=_BLOCK_N,
        enable_fp_fusion=False,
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
