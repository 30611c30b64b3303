"""The Triton matmul, for float and quantised weights, with one order of summation for each weight.

K is cut into spans that depend on the weight's shape alone. Each span is summed from zero, and the
spans' sums are added in order, in fp32. For decode, each span has programs of its own (split-K),
since a narrow weight has too few tiles to fill a GPU, and a second kernel adds the sums. A program
can also do the same additions itself, which needs no scratch memory and gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import screening
from dovetail_kernels.gpu.linear.quantised import dequantise_tile, scheme_constexprs
from dovetail_kernels.gpu.linear.weight import TritonWeight

_UNSPLIT_N = 16384  # A weight with this many output features has tiles enough without a split.
_SPAN_MULTIPLE = 512
_REDUCE_BLOCK_N = 1024
_MARK_GROUP = tl.constexpr(screening.GROUP)


class MatmulConfig(NamedTuple):
    """One program's share of a product."""

    block_m: int
    block_n: int
    block_k_bytes: int
    """`BLOCK_K` times the size of an activation."""
    num_warps: int
    split_k: bool = True
    """Whether a program sums one span of K, or all of them, which takes more registers."""


def span_of(weight: TritonWeight) -> int:
    """The length of the spans that a weight's K is cut into. The last may be shorter."""
    num_spans = triton.cdiv(_UNSPLIT_N, weight.whole_rows)
    return triton.cdiv(weight.in_features, num_spans * _SPAN_MULTIPLE) * _SPAN_MULTIPLE


@triton.jit
def matmul_tile(
    x_ptrs: tl.tensor,
    mask_m: tl.tensor,
    w_ptrs: tl.tensor,
    mask_n: tl.tensor,
    lo: int,
    hi: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> tl.tensor:
    """`w[:, lo:hi] @ x[:, lo:hi].T`, as fp32 `[BLOCK_N, BLOCK_M]`.

    `x_ptrs` is `[1, BLOCK_M]` and `w_ptrs` is `[BLOCK_N, 1]`, and both point to the starts of rows.
    The product is transposed because tensor cores take their left operand from registers.
    """
    acc = tl.zeros([w_ptrs.shape[0], x_ptrs.shape[1]], tl.float32)
    for k in range(lo, hi, BLOCK_K):
        offs_xk = k + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(x_ptrs + offs_xk, mask=mask_m & (offs_xk < K), other=0.0)
        if BITS == 0:
            offs_wk = k + tl.arange(0, BLOCK_K)[None, :]
            w = tl.load(w_ptrs + offs_wk, mask=mask_n & (offs_wk < K), other=0.0)
        else:
            w = dequantise_tile(
                w_ptrs, mask_n, k, K, BLOCK_K, BITS, GROUP_SIZE, SUPER_BLOCK, CODE_TYPE, SCALE_BYTES
            )
        acc = tl.dot(w.to(x.dtype), x, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["M"])
def _matmul_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    stride_wn: int,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_om: int,
    M: int,
    N: int,
    marks_ptr: tl.tensor,
    num_groups: int,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS_PER_PROGRAM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> None:
    """`out[pid_k] = x @ w.T + bias`, over the spans of K that belong to `pid_k`.

    `x` is `[M, K]`, `w` is `[N, K]`, `out` is `[split_k, M, N]` and `marks` is `[M, num_groups]`.
    """
    # Blocks of M vary fastest, so that those which read the same weights run together.
    pid_m = tl.program_id(0)
    offs_m = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    pid_n = tl.program_id(1)
    offs_n = (pid_n * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    w_ptrs = w_ptr + offs_n * stride_wn
    mask_n = offs_n < N
    mask_m = offs_m < M

    if marks_ptr is not None:
        BLOCK_GROUPS: tl.constexpr = BLOCK_N // _MARK_GROUP
        offs_group = pid_n * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
        mark_ptrs = marks_ptr + offs_m * num_groups + offs_group
        marks = tl.load(mark_ptrs, mask=(offs_group < num_groups) & mask_m, other=0)
        if tl.max(marks) == 0:
            tl.store(out_ptr + offs_m * stride_om + offs_n, float("-inf"), mask=mask_n & mask_m)
            return

    pid_k = tl.program_id(2)
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for span in range(SPANS_PER_PROGRAM):
        lo = (pid_k * SPANS_PER_PROGRAM + span) * SPAN
        x_ptrs = x_ptr + offs_m * K
        hi = tl.minimum(lo + SPAN, K)
        acc += matmul_tile(
            x_ptrs,
            mask_m,
            w_ptrs,
            mask_n,
            lo,
            hi,
            K,
            BLOCK_K,
            BITS,
            GROUP_SIZE,
            SUPER_BLOCK,
            CODE_TYPE,
            SCALE_BYTES,
        )

    out_ptrs = out_ptr + (pid_k * M + offs_m) * stride_om
    mask = mask_n & mask_m
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, mask=mask_n, other=0.0).to(tl.float32)
    tl.store(out_ptrs + offs_n, acc.to(out_ptr.dtype.element_ty), mask=mask)


@triton.jit
def _reduce_split_k_kernel(
    partials_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_om: int,
    N: int,
    SPLIT_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out = partials.sum(0) + bias`, added in order. `partials` is `[SPLIT_K, M, N]`."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    M = tl.num_programs(0)
    mask_n = offs_n < N
    acc = tl.zeros([BLOCK_N], tl.float32)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(partials_ptr + (split * M + row) * N + offs_n, mask=mask_n)
    out_ptr += row * stride_om
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, mask=mask_n, other=0.0).to(tl.float32)
    tl.store(out_ptr + offs_n, acc.to(out_ptr.dtype.element_ty), mask=mask_n)


def matmul(
    x: Tensor, weight: TritonWeight, out: Tensor, config: MatmulConfig, marks: Tensor | None = None
) -> None:
    """With `marks`, a tile that has no marked group is filled with -inf. K must not be split."""
    M, N = out.shape
    K = weight.in_features
    span = span_of(weight)
    num_spans = triton.cdiv(K, span)
    split_k = num_spans if config.split_k else 1
    partials = x.new_empty((split_k * M, N), dtype=torch.float32) if split_k > 1 else out
    grid = (triton.cdiv(M, config.block_m), triton.cdiv(N, config.block_n), split_k)
    _matmul_kernel[grid](
        x,
        weight.data,
        weight.data.stride(0),
        weight.bias if split_k == 1 else None,
        partials,
        partials.stride(0),
        M,
        N,
        marks,
        num_groups=0 if marks is None else marks.shape[1],
        K=K,
        SPAN=span,
        SPANS_PER_PROGRAM=num_spans // split_k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k_bytes // x.itemsize,
        **scheme_constexprs(weight.scheme),
        num_warps=config.num_warps,
        num_stages=3 if weight.scheme else 4,
    )
    if split_k > 1:
        _reduce_split_k_kernel[(M, triton.cdiv(N, _REDUCE_BLOCK_N))](
            partials, weight.bias, out, out.stride(0), N, SPLIT_K=split_k, BLOCK_N=_REDUCE_BLOCK_N
        )
