"""Adds up the results of each row's copies, inside the last product or in a launch of its own."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.experts.routing import RoutedRows

_BLOCK_N = 1024


@triton.jit
def _store_sums(
    results_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    is_ready: tl.tensor,
    mask_m: tl.tensor,
    offs_n: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """`out[m] = Σ results[m, k] * topk_weights[m, k]` in order of `k`, or 0 unless `is_ready`."""
    mask_n = offs_n < N
    out_ptrs = out_ptr + rows * N + offs_n
    acc = tl.zeros(out_ptrs.shape, tl.float32)
    # A small tile has the registers to wait for all of its loads at once.
    for k in tl.range(TOP_K, loop_unroll_factor=TOP_K if acc.numel <= 2048 else 2):
        copies = rows * TOP_K + k
        result_ptrs = results_ptr + copies * N + offs_n
        result = tl.load(result_ptrs, mask=is_ready & mask_n, other=0.0, cache_modifier=".cg")
        acc = tl.fma(result.to(tl.float32), tl.load(topk_weights_ptr + copies), acc)
    tl.store(out_ptrs, acc.to(out_ptr.dtype.element_ty), mask=mask_m & mask_n)


@triton.jit
def combine_if_last(
    results_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    mask_m: tl.tensor,
    pid_n: int,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Count in a tile that has stored a copy of these rows, and add up the rows that it completes.

    This is `arrives_last`, with a counter for each row and block of columns.
    """
    counter_ptrs = counters_ptr + rows * triton.cdiv(N, BLOCK_N) + pid_n
    tl.debug_barrier()
    earlier = tl.atomic_add(counter_ptrs, 1, mask=mask_m, sem="acq_rel", scope="gpu")
    is_last = mask_m & (earlier == TOP_K - 1)
    tl.store(counter_ptrs, 0, mask=is_last)
    tl.debug_barrier()  # One thread has acquired each row, and all of them read it.
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    is_last = is_last[:, None]
    _store_sums(
        results_ptr, topk_weights_ptr, out_ptr, rows[:, None], is_last, is_last, offs_n, N, TOP_K
    )


@triton.jit
def _combine_kernel(
    results_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`results` is `[M * TOP_K, N]` and `out` is `[M, N]`. A row of padding gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_token = tl.load(topk_ids_ptr + row * TOP_K) >= 0
    _store_sums(results_ptr, topk_weights_ptr, out_ptr, row, is_token, True, offs_n, N, TOP_K)


def combine(results: Tensor, routed: RoutedRows, out: Tensor) -> None:
    M, N = out.shape
    _combine_kernel[(M, triton.cdiv(N, _BLOCK_N))](
        results,
        routed.topk_ids,
        routed.topk_weights,
        out,
        N=N,
        TOP_K=routed.gate.top_k,
        BLOCK_N=_BLOCK_N,
        enable_fp_fusion=False,
    )
