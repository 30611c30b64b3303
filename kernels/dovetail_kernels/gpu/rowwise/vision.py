"""The operations that images need: clamping, an affine map, and copies of chosen rows."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_N = 1024


@triton.jit
def _clamp_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    low: float,
    high: float,
    STRIDE_XM: tl.constexpr,
    STRIDE_OM: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out = min(max(x, low), high)`, and NaN where `x` is."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    x = tl.load(x_ptr + row * STRIDE_XM + offs_n, mask=mask, other=0.0).to(tl.float32)
    x = tl.where(x < low, low, x)
    x = tl.where(x > high, high, x)
    tl.store(out_ptr + row * STRIDE_OM + offs_n, x.to(out_ptr.dtype.element_ty), mask=mask)


def clamp(x: Tensor, low: float, high: float, out: Tensor) -> None:
    M, N = x.shape
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _clamp_kernel[grid](
        x,
        out,
        float(low),
        float(high),
        STRIDE_XM=x.stride(0),
        STRIDE_OM=out.stride(0),
        N=N,
        BLOCK_N=_BLOCK_N,
    )


@triton.jit
def _affine_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`x = x * weight + bias`, in place."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    x_ptrs = x_ptr + row * N + offs_n
    x = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + offs_n, mask=mask, other=0.0)
    bias = tl.load(bias_ptr + offs_n, mask=mask, other=0.0)
    tl.store(x_ptrs, tl.fma(x, weight, bias).to(x_ptr.dtype.element_ty), mask=mask)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> None:
    M, N = x.shape
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _affine_kernel[grid](x, weight, bias, N=N, BLOCK_N=_BLOCK_N)


@triton.jit(
    do_not_specialize=["stride_axis"],
    do_not_specialize_on_alignment=["table_ptr", "ids_ptr", "axes_ptr", "out_ptr"],
)
def _take_rows_kernel(
    table_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_axis: int,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out[r, c] = table[ids[axes[c], r], c]`, unless that id is negative.

    Without `axes`, `ids` has one axis. Callers pass slices that start at any row, so nothing here
    is specialised on an alignment.
    """
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    if axes_ptr is None:
        ids = tl.load(ids_ptr + row)
    else:
        axes = tl.load(axes_ptr + offs_n, mask=mask, other=0).to(tl.int64)
        ids = tl.load(ids_ptr + axes * stride_axis + row, mask=mask, other=-1)
    mask &= ids >= 0
    values = tl.load(table_ptr + ids.to(tl.int64) * N + offs_n, mask=mask)
    tl.store(out_ptr + row * N + offs_n, values, mask=mask)


def take_rows(table: Tensor, ids: Tensor, out: Tensor, axes: Tensor | None) -> None:
    M, N = out.shape
    block_n = min(triton.next_power_of_2(N), _BLOCK_N)
    grid = (M, triton.cdiv(N, block_n))
    _take_rows_kernel[grid](table, ids, axes, out, ids.stride(0), N=N, BLOCK_N=block_n)
