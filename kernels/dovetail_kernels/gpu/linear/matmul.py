"""The matmul of dense layers, for float and quantised weights, with an optional activation.

For few rows, each span of a quantised weight's K has programs of its own, and the last to finish
adds their sums. For many, one program makes the same additions itself, and gets the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import screening
from dovetail_kernels.gpu.arrivals import ArrivalCounters, arrives_last
from dovetail_kernels.gpu.linear.tile import (
    GROUP_ROWS,
    finish_tile,
    matmul_tile,
    tile_position,
    weight_rows,
)
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight
from dovetail_kernels.gpu.tuning.tiles import Tile
from dovetail_kernels.interface.rowwise import Gating

_MARK_GROUP = tl.constexpr(screening.GROUP)


@triton.jit(do_not_specialize=["M"])
def _matmul_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_om: int,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    num_groups: int,
    M: int,
    N: int,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    """`out = x @ w.T + bias`, or its gated activation.

    `x` is `[M, K]`, `out` is `[M, N]`, and `w` has `N` rows, or twice that with a `GATING`.
    `partials` is `[tiles, spans, BLOCK_M, BLOCK_N]`, and `marks` is `[M, num_groups]`.
    """
    COLUMNS: tl.constexpr = BLOCK_N if GATING is None else BLOCK_N // 2
    pid_m, pid_n = tile_position(tl.program_id(0), M, tl.cdiv(N, COLUMNS), BLOCK_M, GROUP_M)
    offs_m = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    offs_n = pid_n * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    rows_n = weight_rows(pid_n, N, BLOCK_N, GATING is not None)
    mask_m = offs_m < M
    out_ptrs = out_ptr + offs_m[None, :] * stride_om + offs_n
    out_mask = mask_m[None, :] & (offs_n < N)

    if marks_ptr is not None:
        BLOCK_GROUPS: tl.constexpr = BLOCK_N // _MARK_GROUP
        offs_group = pid_n * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
        mark_ptrs = marks_ptr + offs_m[None, :] * num_groups + offs_group
        marks = tl.load(mark_ptrs, mask=(offs_group < num_groups) & mask_m[None, :], other=0)
        if tl.max(marks) == 0:
            tl.store(out_ptrs, float("-inf"), mask=out_mask)
            return

    SPLIT_K: tl.constexpr = partials_ptr is not None
    span = tl.program_id(1)
    acc = matmul_tile(
        x_ptr,
        x_scales_ptr,
        offs_m,
        mask_m,
        w_ptr,
        rows_n,
        start_k=span * SPAN if SPLIT_K else 0,
        end_k=tl.minimum((span + 1) * SPAN, K) if SPLIT_K else K,
        K=K,
        BLOCK_K=BLOCK_K,
        SPAN=None if SPLIT_K else SPAN,
        LAYOUT=LAYOUT,
        NUM_STAGES=NUM_STAGES,
        PLAIN=PLAIN,
    )
    if SPLIT_K:
        NUM_SPANS: tl.constexpr = triton.cdiv(K, SPAN)
        TILE_SIZE: tl.constexpr = BLOCK_M * BLOCK_N
        partial_ptrs = partials_ptr + tl.program_id(0).to(tl.int64) * NUM_SPANS * TILE_SIZE
        partial_ptrs += tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        tl.store(partial_ptrs + span * TILE_SIZE, acc, mask=mask_m[None, :])
        if not arrives_last(counters_ptr + tl.program_id(0), NUM_SPANS):
            return
        acc = tl.zeros_like(acc)
        for index in tl.range(NUM_SPANS, loop_unroll_factor=8 if BLOCK_M <= 16 else 2):
            acc += tl.load(
                partial_ptrs + index * TILE_SIZE, mask_m[None, :], 0.0, cache_modifier=".cg"
            )

    out = finish_tile(acc, bias_ptr, rows_n, out_ptr.dtype.element_ty, GATING)
    tl.store(out_ptrs, out, mask=out_mask)


def matmul(
    x: MatmulInput,
    weight: TritonWeight,
    out: Tensor,
    tile: Tile,
    counters: ArrivalCounters,
    gating: Gating | None = None,
    marks: Tensor | None = None,
) -> None:
    """With `marks`, a tile that has no marked group is filled with -inf."""
    M, N = out.shape
    K = weight.in_features
    num_tiles = triton.cdiv(M, tile.block_m) * triton.cdiv(weight.out_features, tile.block_n)
    split_k = triton.cdiv(K, weight.span) if tile.split_k and weight.span else 1
    partials = None
    if split_k > 1:
        partials = out.new_empty(
            (num_tiles, split_k, tile.block_m, tile.block_n), dtype=torch.float32
        )
    _matmul_kernel[(num_tiles, split_k)](
        x.values,
        x.scales,
        weight.data,
        weight.bias,
        out,
        out.stride(0),
        partials,
        counters.take(num_tiles) if split_k > 1 else None,
        marks,
        num_groups=0 if marks is None else marks.shape[1],
        M=M,
        N=N,
        K=K,
        SPAN=weight.span,
        LAYOUT=weight.layout,
        GATING=gating,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        GROUP_M=GROUP_ROWS // tile.block_m,
        NUM_STAGES=tile.num_stages,
        PLAIN=tile.plain,
        num_warps=tile.num_warps,
        enable_fp_fusion=False,
    )
