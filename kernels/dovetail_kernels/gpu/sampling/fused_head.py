"""The head's product, with the sampler's first pass as its epilogue.

A tile is one of the sampler's blocks of tokens, and offers the rank that the sampler would find in
the written logits. That settles a greedy or unfiltered draw. A draw with a filter also stores its
logits: a store takes no arithmetic, while an exact top-k in each tile would cost a large batch
nearly as much as the product does.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.linear.tile import finish_tile, matmul_tile, weight_rows
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight
from dovetail_kernels.gpu.rowwise.decoder import soft_capped
from dovetail_kernels.gpu.sampling.filters import is_unfiltered, load_settings
from dovetail_kernels.gpu.sampling.noise import keep_winners, noise_key
from dovetail_kernels.gpu.sampling.ranking import new_block_ranks, rank_of, sanitise
from dovetail_kernels.gpu.tuning.tiles import Tile
from dovetail_kernels.interface.sampling import DrawSettings
from dovetail_kernels.interface.step import Draws, OutputHead

_PADDING = tl.constexpr(0)
_GREEDY = tl.constexpr(1)
_UNFILTERED = tl.constexpr(2)
_FILTERED = tl.constexpr(3)
_NOISE_M = tl.constexpr(16)  # So many draws get their noise at a time.


class GatheredDraws(NamedTuple):
    """What each draw needs, worked out once and not in each of a thousand tiles."""

    hidden: Tensor
    settings: DrawSettings
    """Their counters include the rows' positions."""
    kinds: Tensor  # int32: padding, greedy, unfiltered or filtered
    scales: Tensor  # fp32: 1 / temperature
    keys: Tensor  # uint64: those of the noise


@triton.jit
def _gather_draws_kernel(
    hidden_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    settings: tl.tuple,
    vocab_size: int,
    out_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:
    """`out = hidden[rows]`, with zeros for padding, and the other fields of `GatheredDraws`."""
    draw = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + draw).to(tl.int64)
    offs_k = tl.arange(0, PADDED_K)
    x = tl.load(hidden_ptr + row * K + offs_k, mask=(offs_k < K) & (row >= 0), other=0.0)
    tl.store(out_ptr + draw * K + offs_k, x, mask=offs_k < K)
    position = tl.load(positions_ptr + row, mask=row >= 0, other=0)
    counter = tl.load(settings.counter + draw) + position
    tl.store(counters_ptr + draw, counter)
    if row < 0:
        tl.store(kinds_ptr + draw, _PADDING)
        return

    scale, top_k, top_p, min_p, _key = load_settings(settings, draw, vocab_size)
    kind = tl.where(is_unfiltered(top_k, top_p, min_p), _UNFILTERED, _FILTERED)
    tl.store(kinds_ptr + draw, tl.where(top_k == 1, _GREEDY, kind))
    tl.store(scales_ptr + draw, scale)
    tl.store(keys_ptr + draw, noise_key(tl.load(settings.seed + draw), counter))


def gather_draws(hidden: Tensor, positions: Tensor, draws: Draws, vocab_size: int) -> GatheredDraws:
    M = len(draws.rows)
    K = hidden.shape[1]
    gathered = GatheredDraws(
        hidden=hidden.new_empty((M, K)),
        settings=draws.settings._replace(counter=hidden.new_empty(M, dtype=torch.int64)),
        kinds=hidden.new_empty(M, dtype=torch.int32),
        scales=hidden.new_empty(M, dtype=torch.float32),
        keys=hidden.new_empty(M, dtype=torch.uint64),
    )
    _gather_draws_kernel[(M,)](
        hidden,
        positions,
        draws.rows,
        draws.settings,
        vocab_size,
        gathered.hidden,
        gathered.settings.counter,
        gathered.kinds,
        gathered.scales,
        gathered.keys,
        K=K,
        PADDED_K=triton.next_power_of_2(K),
        enable_fp_fusion=False,
    )
    return gathered


@triton.jit
def _allowed_in_block(
    bitmask_ptr: tl.tensor, block: int, N: int, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Each token's bit. The words are read as scalars, or the tile would take the load's layout."""
    offs_n = tl.arange(0, BLOCK_N)
    words = tl.zeros([BLOCK_N], tl.int32)
    for index in tl.static_range(BLOCK_N // 32):
        place = block * (BLOCK_N // 32) + index
        word = tl.load(bitmask_ptr + place, mask=place * 32 < N, other=0)
        words = tl.where(offs_n // 32 == index, word, words)
    return (words >> (offs_n % 32)) & 1 != 0


@triton.jit
def _best_ranks(logits: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`max(rank_of(logits, tokens), 0)`, without the registers that a tile of int64 would take."""
    peak = tl.max(logits, 0)
    token = tl.min(tl.where(logits == peak[None, :], tokens, 0x7FFFFFFF), 0)
    return rank_of(peak, token)


@triton.jit
def _column_slice(tile: tl.tensor, index: int, WIDTH: tl.constexpr) -> tl.tensor:
    """`tile[:, index * WIDTH :][:, :WIDTH]`. No value leaves its thread."""
    NUM_SLICES: tl.constexpr = tile.shape[1] // WIDTH
    slices = tl.reshape(tile, [tile.shape[0], NUM_SLICES, WIDTH])
    is_wanted = tl.arange(0, NUM_SLICES)[None, :, None] == index
    return tl.max(tl.where(is_wanted, slices, float("-inf")), 1)


@triton.jit(do_not_specialize=["M"])
def _fused_head_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    cap: float,
    allowed_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    stride_logits: int,
    ranks_ptr: tl.tensor,
    stride_ranks: int,
    M: int,
    N: int,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    LAYOUT: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """From `logits = softcap(x @ w.T)`, the rank that each block offers, into `[M, blocks]`."""
    # Blocks of M vary fastest, so that those which read the same weights run together.
    start_m = tl.program_id(0) * BLOCK_M
    block = tl.program_id(1)
    offs_m = start_m + tl.arange(0, BLOCK_M)
    kinds = tl.load(kinds_ptr + offs_m, mask=offs_m < M, other=_PADDING)
    highest_kind = tl.max(kinds)
    if highest_kind == _PADDING:
        return
    has_noise = tl.max((kinds == _UNFILTERED).to(tl.int32)) > 0

    rows_n = weight_rows(block, N, BLOCK_N, False)
    acc = matmul_tile(
        x_ptr,
        x_scales_ptr,
        offs_m.to(tl.int64),
        offs_m < M,
        w_ptr,
        rows_n,
        start_k=0,
        end_k=K,
        K=K,
        BLOCK_K=BLOCK_K,
        SPAN=SPAN,
        LAYOUT=LAYOUT,
        NUM_STAGES=NUM_STAGES,
        PLAIN=False,
    )
    logits = finish_tile(acc, bias_ptr, rows_n, tl.float32, None)
    if CAPPED:
        logits = soft_capped(logits, cap)
    tokens = block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    drawable = tokens < N
    if allowed_ptr is not None:
        drawable &= _allowed_in_block(allowed_ptr, block, N, BLOCK_N)[:, None]
    logits = tl.where(drawable, sanitise(logits), float("-inf"))

    ranks_ptr += block
    if has_noise:
        # A whole tile's noise would spill, and its code would outgrow the instruction cache.
        for index in range(tl.cdiv(tl.minimum(M - start_m, BLOCK_M), _NOISE_M)):
            draws = start_m + index * _NOISE_M + tl.arange(0, _NOISE_M)
            is_noisy = tl.load(kinds_ptr + draws, mask=draws < M, other=_PADDING) == _UNFILTERED
            scales = tl.load(scales_ptr + draws, mask=is_noisy, other=1.0)
            keys = tl.load(keys_ptr + draws, mask=is_noisy, other=0)
            columns = _column_slice(logits, index, _NOISE_M)
            winners = keep_winners(columns, tokens, scales[None, :], keys[None, :], 0)
            ranks = _best_ranks(tl.where(is_noisy[None, :], winners, columns), tokens)
            tl.store(ranks_ptr + draws * stride_ranks, ranks, mask=draws < M)
    else:
        tl.store(ranks_ptr + offs_m * stride_ranks, _best_ranks(logits, tokens), mask=offs_m < M)

    # This comes last, because the store takes the tile to another layout, in other registers.
    if highest_kind == _FILTERED:
        logit_ptrs = logits_ptr + offs_m[None, :].to(tl.int64) * stride_logits + tokens
        tl.store(logit_ptrs, logits, mask=(kinds == _FILTERED)[None, :] & (tokens < N))


def fused_head(
    x: MatmulInput, weight: TritonWeight, head: OutputHead, draws: GatheredDraws, tile: Tile
) -> Tensor:
    """As `find_block_ranks`, but for padding. `tile.block_n` must be the size of those blocks."""
    M = len(draws.kinds)
    block_ranks = new_block_ranks(head.logits[:M, : head.size])
    _fused_head_kernel[(triton.cdiv(M, tile.block_m), triton.cdiv(head.size, tile.block_n))](
        x.values,
        x.scales,
        weight.data,
        weight.bias,
        float(head.cap or 0),
        head.allowed,
        draws.kinds,
        draws.scales,
        draws.keys,
        head.logits,
        head.logits.stride(0),
        block_ranks,
        block_ranks.stride(0),
        M,
        head.size,
        K=weight.in_features,
        SPAN=weight.span,
        LAYOUT=weight.layout,
        CAPPED=bool(head.cap),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        NUM_STAGES=tile.num_stages,
        num_warps=tile.num_warps,
        enable_fp_fusion=False,
    )
    return block_ranks
