"""The operations of encoders and embedders: LayerNorm, GELU and pooling."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.rowwise import GELU_TANH, Norm

_GELU_BLOCK_N = 1024
_GELU_SLOPE = tl.constexpr(GELU_TANH.slope)
_GELU_CUBIC = tl.constexpr(GELU_TANH.cubic)
_POOL_BLOCK_M = 32
_POOL_BLOCK_N = 64


@triton.jit
def _layer_norm_kernel(
    x_ptr: tl.tensor,
    add_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`x += add`, and then `out = (x - mean) / sqrt(var + eps) * weight + bias`.

    Without `out`, the result replaces `x`, and the sum is never rounded.
    """
    offs_n = tl.arange(0, BLOCK_N)
    mask = offs_n < N
    row = tl.program_id(0).to(tl.int64)
    offs = row * N + offs_n
    x = tl.load(x_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    if add_ptr is not None:
        x += tl.load(add_ptr + offs, mask=mask, other=0.0).to(tl.float32)
        if out_ptr is not None:
            rounded = x.to(x_ptr.dtype.element_ty)
            tl.store(x_ptr + offs, rounded, mask=mask)
            x = rounded.to(tl.float32)
    mean = tl.sum(x) / N
    centred = tl.where(mask, x - mean, 0.0)
    var = tl.sum(centred * centred) / N
    x_hat = centred / tl.sqrt(var + eps)
    weight = tl.load(weight_ptr + offs_n, mask=mask, other=0.0)
    bias = tl.load(bias_ptr + offs_n, mask=mask, other=0.0)
    out = x_hat * weight + bias
    dst_ptr = x_ptr if out_ptr is None else out_ptr
    tl.store(dst_ptr + offs, out.to(x_ptr.dtype.element_ty), mask=mask)


def layer_norm(x: Tensor, norm: Norm, bias: Tensor, add: Tensor | None, out: Tensor | None) -> None:
    M, N = x.shape
    block_n = triton.next_power_of_2(N)
    num_warps = 4 if block_n <= 4096 else 8
    _layer_norm_kernel[(M,)](
        x, add, norm.weight, bias, out, norm.eps, N=N, BLOCK_N=block_n, num_warps=num_warps
    )


@triton.jit
def _gelu_kernel(x_ptr: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """`x = x / 2 * (1 + erf(x / √2))`, in place."""
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.program_id(0).to(tl.int64)
    x_ptrs = x_ptr + row * N + offs_n
    mask = offs_n < N
    x = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
    out = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    tl.store(x_ptrs, out.to(x_ptr.dtype.element_ty), mask=mask)


@triton.jit
def _gelu_tanh_kernel(x_ptr: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """`x = x / 2 * (1 + tanh(y))` in place, for GELU's cubic `y`. That is `x * sigmoid(2y)`."""
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.program_id(0).to(tl.int64)
    x_ptrs = x_ptr + row * N + offs_n
    mask = offs_n < N
    x = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
    argument = x * _GELU_SLOPE * (1.0 + x * x * _GELU_CUBIC)
    out = x / (1.0 + tl.exp(-argument))
    tl.store(x_ptrs, out.to(x_ptr.dtype.element_ty), mask=mask)


def gelu(x: Tensor, tanh: bool) -> None:
    M, N = x.shape
    grid = (M, triton.cdiv(N, _GELU_BLOCK_N))
    if tanh:
        _gelu_tanh_kernel[grid](x, N=N, BLOCK_N=_GELU_BLOCK_N)
    else:
        _gelu_kernel[grid](x, N=N, BLOCK_N=_GELU_BLOCK_N)


@triton.jit
def _mean_pool_kernel(
    x_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out[i] = x[start : start + length].mean(0)`, where `spans[i]` is `start, length`."""
    span = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < N
    start = tl.load(spans_ptr + 2 * span).to(tl.int64)
    length = tl.load(spans_ptr + 2 * span + 1)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start_m in range(0, length, BLOCK_M):
        offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
        mask = (offs_m < length) & mask_n
        acc += tl.load(x_ptr + (start + offs_m) * N + offs_n, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(acc, 0) / length
    tl.store(out_ptr + span * N + offs_n, mean.to(out_ptr.dtype.element_ty), mask=mask_n)


def pool(x: Tensor, spans: Tensor, out: Tensor) -> None:
    num_spans, N = out.shape
    grid = (num_spans, triton.cdiv(N, _POOL_BLOCK_N))
    _mean_pool_kernel[grid](x, spans, out, N=N, BLOCK_M=_POOL_BLOCK_M, BLOCK_N=_POOL_BLOCK_N)
