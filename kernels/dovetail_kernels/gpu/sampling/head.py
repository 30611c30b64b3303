"""The fused head, which reduces logits to top-k candidates and a summary as it computes them.

A program walks a strip of the vocabulary, tile by tile, keeping each row's best ranks in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.linear.layout import row_layout
from dovetail_kernels.gpu.linear.tile import matmul_tile
from dovetail_kernels.gpu.linear.weight import MatmulInput
from dovetail_kernels.gpu.sampling.edits import is_allowed
from dovetail_kernels.gpu.sampling.ranking import NOTHING, rank_of, sanitise, top_k
from dovetail_kernels.gpu.sampling.summary import merge_stats, softmax_stats
from dovetail_kernels.interface.sampling import Candidates, Masks, Summary
from dovetail_kernels.quantised import Scheme

_BLOCK_N = 128
_MAX_STRIPS = 512  # About four for each multiprocessor, so that some load while others select.
_UNUSED = tl.constexpr(2**63 - 1)


@triton.jit
def _update_top_k(top_ranks: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """In each row, swap the best of `ranks` for the worst of `top_ranks` while that is a gain."""
    best = tl.max(ranks, 1)
    worst = tl.min(top_ranks, 1)
    while tl.max((best > tl.maximum(worst, NOTHING)).to(tl.int32)) > 0:
        is_worst = top_ranks == worst[:, None]
        gains = best > tl.maximum(worst, NOTHING)
        top_ranks = tl.where(is_worst & gains[:, None], best[:, None], top_ranks)
        ranks = tl.where(ranks == best[:, None], NOTHING, ranks)
        best = tl.max(ranks, 1)
        worst = tl.min(top_ranks, 1)
    return top_ranks


@triton.jit(do_not_specialize=["num_words", "M", "top_k"])
def _head_topk_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bitmasks_ptr: tl.tensor,
    num_words: int,
    bitmask_ids_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    M: int,
    N: int,
    tiles_per_strip: int,
    top_k: int,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Reduce `logits = x @ w.T` over one strip of N, without storing them.

    `ranks`, `[M, strips, BLOCK_TOP_K]`, gets the best allowed tokens of each strip, in any order.
    `stats`, `[M, tiles, 3]`, gets the `softmax_stats` of each tile before the bitmask.
    """
    # Blocks of M vary fastest, so that those which read the same weights run together.
    offs_m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    strip = tl.program_id(1)
    mask_m = offs_m < M
    offs_top = tl.arange(0, BLOCK_TOP_K)[None, :]
    mask_top = offs_top < top_k
    # Empty slots differ, so that exactly one is the worst. Slots from top_k on are never the worst.
    top_ranks = tl.where(mask_top, NOTHING - offs_top.to(tl.int64), _UNUSED)
    top_ranks += tl.zeros([BLOCK_M, 1], tl.int64)

    num_tiles = tl.cdiv(N, BLOCK_N)
    first_tile = strip * tiles_per_strip
    end_tile = tl.minimum((strip + 1) * tiles_per_strip, num_tiles)
    for tile in range(first_tile, end_tile):
        offs_n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        tokens = offs_n[None, :]
        rows_n = tl.minimum(offs_n, N - 1).to(tl.int64)
        acc = matmul_tile(
            x_ptr,
            x_scales_ptr,
            offs_m,
            mask_m,
            w_ptr,
            rows_n,
            start_k=0,
            end_k=K,
            K=K,
            BLOCK_K=BLOCK_K,
            SPAN=None,
            LAYOUT=LAYOUT,
            NUM_STAGES=4,
            PLAIN=True,
        )
        acc = tl.trans(acc)
        mask = mask_m[:, None] & (tokens < N)
        logits = tl.where(mask, sanitise(acc), float("-inf"))

        m_i, l_i, moment = softmax_stats(logits, 1)
        stats_ptrs = stats_ptr + (offs_m * num_tiles + tile) * 3
        tl.store(stats_ptrs, m_i, mask=mask_m)
        tl.store(stats_ptrs + 1, l_i, mask=mask_m)
        tl.store(stats_ptrs + 2, moment, mask=mask_m)

        if num_words > 0:
            bitmask_ids = tl.load(bitmask_ids_ptr + offs_m, mask=mask_m, other=-1)
            bitmask_ids = bitmask_ids.to(tl.int64)[:, None]
            bitmask_ptrs = bitmasks_ptr + bitmask_ids * num_words
            allowed = is_allowed(bitmask_ptrs, tokens, mask & (bitmask_ids >= 0))
            logits = tl.where(allowed, logits, float("-inf"))
        top_ranks = _update_top_k(top_ranks, rank_of(logits, tokens))

    num_strips = tl.num_programs(1)
    rank_ptrs = ranks_ptr + (offs_m[:, None] * num_strips + strip) * BLOCK_TOP_K + offs_top
    tl.store(rank_ptrs, tl.where(mask_top, top_ranks, NOTHING), mask=mask_m[:, None])


def _block_top_k(k: int) -> int:
    if k == 1:
        return 1
    return 32 if k <= 32 else 64


def _block_k(itemsize: int, scheme: Scheme | None) -> int:
    if scheme and scheme.code == "e4m3":
        return scheme.group
    if itemsize == 2:
        return 64
    return 32 if scheme else 16


def head_topk(
    x: MatmulInput, matrix: Tensor, scheme: Scheme | None, N: int, k: int, masks: Masks | None
) -> tuple[Candidates, Summary]:
    hidden = x.values
    M, K = hidden.shape
    block_m = 16 if M <= 16 or hidden.itemsize > 2 else 32
    block_top_k = _block_top_k(k)
    num_tiles = triton.cdiv(N, _BLOCK_N)
    # A strip is several times as wide as what it keeps, or the selection would save nothing.
    tiles_per_strip = max(triton.cdiv(num_tiles, _MAX_STRIPS), block_top_k // 8)
    num_strips = triton.cdiv(num_tiles, tiles_per_strip)
    ranks = hidden.new_empty((M, num_strips * block_top_k), dtype=torch.int64)
    stats = hidden.new_empty((M, num_tiles, 3), dtype=torch.float32)
    unread = ranks.view(torch.int32)  # It stands in for the masks, so one variant serves both ways.
    _head_topk_kernel[(triton.cdiv(M, block_m), num_strips)](
        hidden,
        x.scales,
        matrix.contiguous(),
        masks.bits if masks else unread,
        masks.bits.shape[1] if masks else 0,
        masks.of_row if masks else unread,
        ranks,
        stats,
        M,
        N,
        tiles_per_strip,
        top_k=k,
        K=K,
        BLOCK_M=block_m,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_block_k(hidden.itemsize, scheme),
        BLOCK_TOP_K=block_top_k,
        LAYOUT=scheme and row_layout(scheme, K),
        num_warps=8 if scheme or block_m * hidden.itemsize > 32 else 4,  # Four would spill.
        maxnreg=255,  # Left to itself, ptxas may stop at 128 and spill.
        num_stages=4,
    )
    return top_k(ranks, k), merge_stats(stats)
