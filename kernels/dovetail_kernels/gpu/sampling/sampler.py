"""The sampler: temperature, top-k, min-p, top-p and Gumbel-max, with no sort or host round trip.

Each block of a row first offers one rank: its best, or its noisy argmax if the row has no filter.
That settles greedy and unfiltered rows, so the fused head offers the same ranks and writes no
logits for them. No kernel here lets the compiler fuse a multiply-add, which it does by context.

A row with a small top-k is drawn from its candidates. Any other row is sampled by rejection: the
noisy argmax of the tokens that top-k and min-p leave is accepted if top-p keeps it. If top-p drops
it, it also drops every token ranked below it, so the search repeats above it. The first two passes
nearly always settle a row, and are split over many programs. One program makes any further passes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.sampling.filters import (
    SLACK,
    SWEEP_BLOCK,
    is_unfiltered,
    load_settings,
    min_p_cutoff,
    top_k_cutoff,
)
from dovetail_kernels.gpu.sampling.noise import gumbel_noise, keep_winners
from dovetail_kernels.gpu.sampling.ranking import (
    BLOCKS_PER_CHUNK,
    MAX_K,
    NOTHING,
    find_block_max,
    load_block_max,
    load_ranks,
    logit_of,
    new_block_ranks,
    rank_of,
    row_blocks,
    sanitise,
    select_top_k,
    token_of,
)
from dovetail_kernels.interface.sampling import DrawSettings

_DONE = tl.constexpr(2**63 - 1)  # The cutoff of a row that has its token. Nothing ranks above it.


class KeptTokens(NamedTuple):
    """`table[cells[row]] = max(token, 0)`, unless the row's cell is -1. Both are int32."""

    table: Tensor
    cells: Tensor


@triton.jit
def _block_ranks_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    settings: tl.tuple,
    block_ranks_ptr: tl.tensor,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    """The rank that each block offers, into `[rows, PADDED_CHUNKS * BLOCKS_PER_CHUNK]`."""
    row = tl.program_id(0).to(tl.int64)
    offs_block = tl.program_id(1) * BLOCKS_PER_CHUNK + tl.arange(0, BLOCKS_PER_CHUNK)
    offs_v = offs_block[:, None] * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    logit_ptrs = logits_ptr + row * stride_logits + offs_v
    logits = sanitise(tl.load(logit_ptrs, mask=offs_v < vocab_size, other=float("-inf")))
    scale, top_k, top_p, min_p, key = load_settings(settings, row, vocab_size)
    if is_unfiltered(top_k, top_p, min_p):
        logits = keep_winners(logits, offs_v, scale, key, 1)
    out_ptrs = block_ranks_ptr + row * PADDED_CHUNKS * BLOCKS_PER_CHUNK + offs_block
    tl.store(out_ptrs, tl.max(rank_of(logits, offs_v), 1))


@triton.jit
def _sample_top_k(
    ranks: tl.tensor, scale: tl.tensor, top_p: tl.tensor, min_p: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Draw from a top-k set, given best first."""
    max_rank = tl.max(ranks)
    log_weights = (logit_of(ranks) - logit_of(max_rank)) * scale
    weights = tl.exp(log_weights)
    keep = (ranks > NOTHING) & (weights >= min_p * (1.0 - SLACK))
    masses = tl.where(keep, weights, 0.0).to(tl.float64)
    mass_above = tl.cumsum(masses, 0) - masses
    keep &= mass_above <= (top_p + SLACK) * tl.sum(masses)
    keep |= ranks == max_rank
    scores = tl.where(keep, log_weights + gumbel_noise(key, token_of(ranks)), float("-inf"))
    winner = tl.max(tl.where(scores == tl.max(scores), ranks, NOTHING))
    return token_of(winner)


@triton.jit
def _sample_start_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    settings: tl.tuple,
    block_max_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    max_logits_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    FROM_PROBS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    """Draw a row's token from its candidates, or find the cutoff of its top-k and min-p.

    `cutoffs`, `max_logits`, `tokens` and `sources` are `[rows]`. A negative source marks padding.
    """
    row = tl.program_id(0).to(tl.int64)
    if sources_ptr is not None:  # noqa: SIM102 (The compiler decides this one.)
        if tl.load(sources_ptr + row) < 0:
            tl.store(cutoffs_ptr + row, _DONE)
            tl.store(tokens_ptr + row, -1)
            return
    row_ptr = logits_ptr + row * stride_logits
    scale, top_k, top_p, min_p, key = load_settings(settings, row, vocab_size)
    block_max = load_block_max(block_max_ptr, row, vocab_size, BLOCK_V, PADDED_CHUNKS)
    max_rank = tl.max(block_max)
    max_logit = logit_of(max_rank)
    cutoff = tl.full([], NOTHING, tl.int64)
    unfiltered = is_unfiltered(top_k, top_p, min_p)
    if FROM_PROBS:
        cutoff = rank_of(tl.zeros([], tl.float32), tl.zeros([], tl.int32))
        unfiltered = False
    token = tl.where(max_rank > cutoff, token_of(max_rank), -1)
    if (max_rank <= cutoff) | (top_k == 1):
        cutoff = tl.full([], _DONE, tl.int64)
    elif unfiltered:
        _mass, _score, winner = _gumbel_max(block_max, cutoff, max_logit, scale, key, False)
        token = token_of(winner)
        cutoff = tl.full([], _DONE, tl.int64)
    elif (top_k > 0) & (top_k <= MAX_K):
        ranks = select_top_k(row_ptr, vocab_size, block_max, top_k, BLOCK_V)
        token = _sample_top_k(ranks, scale, top_p, min_p, key)
        cutoff = tl.full([], _DONE, tl.int64)
    else:
        if top_k > 0:
            cutoff = top_k_cutoff(row_ptr, vocab_size, top_k, max_rank)
        if min_p > 0.0:
            cutoff = tl.maximum(cutoff, min_p_cutoff(vocab_size, min_p, max_logit, scale))
    tl.store(cutoffs_ptr + row, cutoff)
    tl.store(max_logits_ptr + row, max_logit)
    tl.store(tokens_ptr + row, token)


@triton.jit
def _gumbel_max(
    ranks: tl.tensor,
    cutoff: tl.tensor,
    max_logit: tl.tensor,
    scale: tl.tensor,
    key: tl.tensor,
    FROM_PROBS: tl.constexpr,
) -> tl.tuple:
    """The mass of the tokens above `cutoff`, and the score and rank of their noisy argmax."""
    keep = ranks > cutoff
    if FROM_PROBS:
        # Scaled by a power of two, which keeps sums of dyadic probabilities exact.
        exponent = tl.minimum(max_logit.to(tl.int32, bitcast=True) >> 23, 253)
        weights = logit_of(ranks) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        log_weights = tl.log(tl.where(keep, weights, 1.0))
    else:
        log_weights = (logit_of(ranks) - max_logit) * scale
        weights = tl.exp(log_weights)
    scores = tl.where(keep, log_weights + gumbel_noise(key, token_of(ranks)), float("-inf"))
    score = tl.max(scores)
    winner = tl.max(tl.where(keep & (scores == score), ranks, NOTHING))
    mass = tl.sum(tl.where(keep, weights, 0.0))
    return mass, score, winner


@triton.jit
def _reduce_pass(
    masses_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    row_pass: tl.tensor,
    vocab_size: int,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> tl.tuple:
    """The mass and the winner of one pass over a row. `row_pass` is `2 * row + pass`."""
    offs_chunk = tl.arange(0, PADDED_CHUNKS)
    mask = offs_chunk * BLOCKS_PER_CHUNK * BLOCK_V < vocab_size
    start = row_pass * PADDED_CHUNKS
    masses = tl.load(masses_ptr + start + offs_chunk, mask=mask, other=0.0)
    mass = tl.sum(masses.to(tl.float64))
    scores = tl.load(scores_ptr + start + offs_chunk, mask=mask, other=float("-inf"))
    winners = tl.load(winners_ptr + start + offs_chunk, mask=mask, other=NOTHING)
    winner = tl.max(tl.where(scores == tl.max(scores), winners, NOTHING))
    return mass, winner


@triton.jit
def _sample_pass_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    settings: tl.tuple,
    block_max_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    max_logits_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    PASS: tl.constexpr,
    FROM_PROBS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    """Gumbel-max over one chunk: above the row's cutoff in pass 0, and above its winner in pass 1.

    `masses`, `scores` and `winners` are `[rows, 2, PADDED_CHUNKS]`.
    """
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    cutoff = tl.load(cutoffs_ptr + row)
    if cutoff == _DONE:
        return
    scale, _top_k, top_p, _min_p, key = load_settings(settings, row, vocab_size)
    if PASS == 1:
        _total_mass, first_winner = _reduce_pass(
            masses_ptr, scores_ptr, winners_ptr, 2 * row, vocab_size, BLOCK_V, PADDED_CHUNKS
        )
        cutoff = tl.where(top_p < 1.0, first_winner, _DONE)

    mass = tl.zeros([], tl.float32)
    score = tl.full([], float("-inf"), tl.float32)
    winner = tl.full([], NOTHING, tl.int64)
    offs_block = chunk * BLOCKS_PER_CHUNK + tl.arange(0, BLOCKS_PER_CHUNK)
    block_max_ptrs = block_max_ptr + row * PADDED_CHUNKS * BLOCKS_PER_CHUNK + offs_block
    block_max = tl.load(block_max_ptrs, mask=offs_block * BLOCK_V < vocab_size, other=NOTHING)
    if tl.max(block_max) > cutoff:
        offs_v = chunk * BLOCKS_PER_CHUNK * BLOCK_V + tl.arange(0, BLOCKS_PER_CHUNK * BLOCK_V)
        ranks = load_ranks(logits_ptr + row * stride_logits, offs_v, vocab_size)
        max_logit = tl.load(max_logits_ptr + row)
        mass, score, winner = _gumbel_max(ranks, cutoff, max_logit, scale, key, FROM_PROBS)

    offset = (2 * row + PASS) * PADDED_CHUNKS + chunk
    tl.store(masses_ptr + offset, mass)
    tl.store(scores_ptr + offset, score)
    tl.store(winners_ptr + offset, winner)


@triton.jit
def _keep_token(
    kept_ptr: tl.tensor, cells_ptr: tl.tensor, row: tl.tensor, token: tl.tensor
) -> None:
    if kept_ptr is not None:
        cell = tl.load(cells_ptr + row)
        tl.store(kept_ptr + cell, tl.maximum(token, 0).to(tl.int32), mask=cell >= 0)


@triton.jit
def _sample_finish_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    settings: tl.tuple,
    cutoffs_ptr: tl.tensor,
    max_logits_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    FROM_PROBS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    """Repeat the search above each winner, until `mass_above <= top_p * total_mass` accepts one."""
    row = tl.program_id(0).to(tl.int64)
    if tl.load(cutoffs_ptr + row) == _DONE:
        _keep_token(kept_ptr, cells_ptr, row, tl.load(tokens_ptr + row))
        return
    scale, _top_k, top_p, _min_p, key = load_settings(settings, row, vocab_size)
    max_logit = tl.load(max_logits_ptr + row)
    total_mass, winner = _reduce_pass(
        masses_ptr, scores_ptr, winners_ptr, 2 * row, vocab_size, BLOCK_V, PADDED_CHUNKS
    )
    mass_above, next_winner = _reduce_pass(
        masses_ptr, scores_ptr, winners_ptr, 2 * row + 1, vocab_size, BLOCK_V, PADDED_CHUNKS
    )
    if not FROM_PROBS:
        top_p += SLACK
    while mass_above > top_p * total_mass:
        winner = next_winner
        mass_above = tl.zeros([], tl.float64)
        max_score = tl.full([], float("-inf"), tl.float32)
        for start_v in range(0, vocab_size, SWEEP_BLOCK):
            row_ptr = logits_ptr + row * stride_logits
            ranks = load_ranks(row_ptr, start_v + tl.arange(0, SWEEP_BLOCK), vocab_size)
            if tl.max(ranks) > winner:
                mass, score, rank = _gumbel_max(ranks, winner, max_logit, scale, key, FROM_PROBS)
                mass_above += mass.to(tl.float64)
                next_winner = tl.where(score >= max_score, rank, next_winner)
                max_score = tl.maximum(max_score, score)
    tl.store(tokens_ptr + row, token_of(winner))
    _keep_token(kept_ptr, cells_ptr, row, token_of(winner))


def find_block_ranks(logits: Tensor, settings: DrawSettings) -> Tensor:
    rows, vocab_size = logits.shape
    blocks = row_blocks(vocab_size)
    block_ranks = new_block_ranks(logits)
    _block_ranks_kernel[(rows, blocks.num_chunks)](
        logits,
        logits.stride(0),
        vocab_size,
        settings,
        block_ranks,
        BLOCK_V=blocks.block_v,
        PADDED_CHUNKS=blocks.padded_chunks,
        enable_fp_fusion=False,
    )
    return block_ranks


def sample(logits: Tensor, settings: DrawSettings, probs: bool) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    block_ranks = find_block_max(logits) if probs else find_block_ranks(logits, settings)
    draw_from_blocks(logits, block_ranks, settings, tokens, probs=probs)
    return tokens


def draw_from_blocks(
    logits: Tensor,
    block_ranks: Tensor,
    settings: DrawSettings,
    tokens: Tensor,
    *,
    probs: bool = False,
    sources: Tensor | None = None,
    kept: KeptTokens | None = None,
) -> None:
    """Only the logits of rows with a filter are read. A row whose source is negative gets -1."""
    rows, vocab_size = logits.shape
    stride = logits.stride(0)
    blocks = row_blocks(vocab_size)
    cutoffs = logits.new_empty(rows, dtype=torch.int64)
    max_logits = logits.new_empty(rows)
    masses = logits.new_empty((rows, 2, blocks.padded_chunks), dtype=torch.float32)
    scores = logits.new_empty((rows, 2, blocks.padded_chunks), dtype=torch.float32)
    winners = logits.new_empty((rows, 2, blocks.padded_chunks), dtype=torch.int64)
    _sample_start_kernel[(rows,)](
        logits,
        stride,
        vocab_size,
        settings,
        block_ranks,
        cutoffs,
        max_logits,
        tokens,
        sources,
        FROM_PROBS=probs,
        BLOCK_V=blocks.block_v,
        PADDED_CHUNKS=blocks.padded_chunks,
        num_warps=8,
        maxnreg=128,  # Left to itself, ptxas may stop at 64 registers and spill.
        enable_fp_fusion=False,
    )
    for pass_index in range(2):
        _sample_pass_kernel[(rows, blocks.num_chunks)](
            logits,
            stride,
            vocab_size,
            settings,
            block_ranks,
            cutoffs,
            max_logits,
            masses,
            scores,
            winners,
            PASS=pass_index,
            FROM_PROBS=probs,
            BLOCK_V=blocks.block_v,
            PADDED_CHUNKS=blocks.padded_chunks,
            enable_fp_fusion=False,
        )
    _sample_finish_kernel[(rows,)](
        logits,
        stride,
        vocab_size,
        settings,
        cutoffs,
        max_logits,
        masses,
        scores,
        winners,
        tokens,
        kept.table if kept else None,
        kept.cells if kept else None,
        FROM_PROBS=probs,
        BLOCK_V=blocks.block_v,
        PADDED_CHUNKS=blocks.padded_chunks,
        num_warps=16,
        maxnreg=128,
        enable_fp_fusion=False,
    )
