"""The sampler: temperature, top-k, min-p, top-p and Gumbel-max, with no sort or host round trip.

A row with a small top-k is drawn from its candidates. Any other row is sampled by rejection: the
noisy argmax of the tokens that top-k and min-p leave is accepted if top-p keeps it. If top-p drops
it, it also drops every token ranked below it, so the search repeats above it. The first two passes
nearly always settle a row, and are split over many programs. One program makes any further passes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import draw
from dovetail_kernels.gpu.sampling.noise import noise, noise_key
from dovetail_kernels.gpu.sampling.ranking import (
    CHUNK_BLOCKS,
    FLOAT_MAX,
    MAX_K,
    NOTHING,
    RowBlocks,
    clean,
    load_bests,
    load_ranks,
    logit_of,
    rank_blocks,
    rank_of,
    take_best,
    token_of,
)
from dovetail_kernels.interface.sampling import DrawSettings

_GREEDY_BELOW = tl.constexpr(draw.GREEDY_BELOW * (1 - 1e-7))  # Triton's literals are fp32.
SLACK = tl.constexpr(draw.SLACK)
_SETTLED = tl.constexpr(2**63 - 1)  # A cut that nothing ranks above.
SWEEP = tl.constexpr(4096)  # A program that reads a whole row takes this many tokens at a time.


@triton.jit
def load_settings(settings: tl.tuple, row: tl.tensor, size: int) -> tl.tuple:
    """1 / temperature, top-k (0 if off, 1 if greedy), top-p, min-p and the noise key."""
    temperatures, top_ps, min_ps, top_ks, seeds, counters = settings
    temperature = tl.load(temperatures + row)
    top_p = tl.load(top_ps + row)
    top_k = tl.load(top_ks + row)
    top_k = tl.where((top_k > 0) & (top_k < size), top_k, 0).to(tl.int32)
    top_k = tl.where((temperature >= _GREEDY_BELOW) & (top_p > 0.0), top_k, 1)
    scale = tl.maximum((1.0 / tl.maximum(temperature, _GREEDY_BELOW)).to(tl.float32), 1e-37)
    min_p = tl.minimum(tl.load(min_ps + row), 1.0).to(tl.float32)
    return scale, top_k, top_p, min_p, noise_key(tl.load(seeds + row), tl.load(counters + row))


@triton.jit
def _draw_from_ranks(
    ranks: tl.tensor, scale: tl.tensor, top_p: tl.tensor, min_p: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Draw from a top-k set, given best first."""
    best = tl.max(ranks)
    scaled = (logit_of(ranks) - logit_of(best)) * scale
    weights = tl.exp(scaled)
    kept = (ranks > NOTHING) & (weights >= min_p * (1.0 - SLACK))
    masses = tl.where(kept, weights, 0.0).to(tl.float64)
    kept = kept & (tl.cumsum(masses, 0) - masses <= (top_p + SLACK) * tl.sum(masses))
    scores = tl.where(kept | (ranks == best), scaled + noise(key, token_of(ranks)), float("-inf"))
    return token_of(tl.max(tl.where(scores == tl.max(scores), ranks, NOTHING)))


@triton.jit
def cut_for_top_k(logits: tl.tensor, size: int, k: tl.tensor, best: tl.tensor) -> tl.tensor:
    """A rank that exactly `k` tokens are above, or all if there are fewer, by bisection."""
    low = tl.full([], NOTHING, tl.int64)
    high = best
    while low + 1 < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        counts = tl.zeros([SWEEP], tl.int32)
        for first in range(0, size, SWEEP):
            counts += (load_ranks(logits, first + tl.arange(0, SWEEP), size) > middle).to(tl.int32)
        count = tl.sum(counts)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return low


@triton.jit
def cut_for_min_p(size: int, min_p: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    lowest = peak.to(tl.float64) + ((tl.log(min_p) - SLACK) / scale).to(tl.float64)
    rounded = clean(tl.maximum(lowest, -FLOAT_MAX).to(tl.float32))
    return rank_of(rounded, tl.where(rounded < lowest, 0, size))


@triton.jit
def _open(
    logits: tl.tensor,
    stride: int,
    size: int,
    settings: tl.tuple,
    bests: tl.tensor,
    cuts: tl.tensor,
    peaks: tl.tensor,
    tokens: tl.tensor,
    PROBS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Settle a row from its candidates, or find the cut that top-k and min-p make in it."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    scale, top_k, top_p, min_p, key = load_settings(settings, row, size)
    leaders = load_bests(bests, row, size, BLOCK, CHUNKS)
    best = tl.max(leaders)
    peak = logit_of(best)
    cut = tl.full([], NOTHING, tl.int64)
    if PROBS:
        cut = rank_of(tl.zeros([], tl.float32), tl.zeros([], tl.int32))
    token = tl.where(best > cut, token_of(best), -1)
    if (best <= cut) | (top_k == 1):
        cut = tl.full([], _SETTLED, tl.int64)
    elif (top_k > 0) & (top_k <= MAX_K):
        ranks = take_best(logits, size, leaders, top_k, BLOCK)
        token = _draw_from_ranks(ranks, scale, top_p, min_p, key)
        cut = tl.full([], _SETTLED, tl.int64)
    else:
        if top_k > 0:
            cut = cut_for_top_k(logits, size, top_k, best)
        if min_p > 0.0:
            cut = tl.maximum(cut, cut_for_min_p(size, min_p, peak, scale))
    tl.store(cuts + row, cut)
    tl.store(peaks + row, peak)
    tl.store(tokens + row, token)


@triton.jit
def _weigh(ranks: tl.tensor, cut: tl.tensor, row: tl.tuple, PROBS: tl.constexpr) -> tl.tuple:
    """The mass of the tokens above `cut`, and the score and rank of their noisy argmax."""
    peak, scale, key = row
    above = ranks > cut
    if PROBS:
        # Scaled by a power of two, which keeps sums of dyadic probabilities exact.
        exponent = tl.minimum(peak.to(tl.int32, bitcast=True) >> 23, 253)
        weights = logit_of(ranks) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        scaled = tl.log(tl.where(above, weights, 1.0))
    else:
        scaled = (logit_of(ranks) - peak) * scale
        weights = tl.exp(scaled)
    scores = tl.where(above, scaled + noise(key, token_of(ranks)), float("-inf"))
    score = tl.max(scores)
    winner = tl.max(tl.where(above & (scores == score), ranks, NOTHING))
    return tl.sum(tl.where(above, weights, 0.0)), score, winner


@triton.jit
def _gather(
    partials: tl.tuple, at: tl.tensor, size: int, BLOCK: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tuple:
    """Combine the chunks' results into the mass and the winner of one pass over a row."""
    masses, scores, winners = partials
    chunks = tl.arange(0, CHUNKS)
    inside = chunks * CHUNK_BLOCKS * BLOCK < size
    mass = tl.sum(tl.load(masses + at * CHUNKS + chunks, inside, 0.0).to(tl.float64))
    score = tl.load(scores + at * CHUNKS + chunks, inside, float("-inf"))
    winner = tl.load(winners + at * CHUNKS + chunks, inside, NOTHING)
    return mass, tl.max(tl.where(score == tl.max(score), winner, NOTHING))


@triton.jit
def _pass(
    logits: tl.tensor,
    stride: int,
    size: int,
    settings: tl.tuple,
    bests: tl.tensor,
    cuts: tl.tensor,
    peaks: tl.tensor,
    partials: tl.tuple,
    SECOND: tl.constexpr,
    PROBS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Weigh one chunk: above the row's cut, or in the second pass above the first one's winner."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    cut = tl.load(cuts + row)
    if cut == _SETTLED:
        return
    scale, _k, top_p, _min_p, key = load_settings(settings, row, size)
    if SECOND:
        _mass, cut = _gather(partials, 2 * row, size, BLOCK, CHUNKS)
        cut = tl.where(top_p < 1.0, cut, _SETTLED)
    mass = tl.zeros([], tl.float32)
    score = tl.full([], float("-inf"), tl.float32)
    winner = tl.full([], NOTHING, tl.int64)
    leaders = tl.load(bests + (row * CHUNKS + chunk) * CHUNK_BLOCKS + tl.arange(0, CHUNK_BLOCKS))
    if tl.max(leaders) > cut:
        places = chunk * CHUNK_BLOCKS * BLOCK + tl.arange(0, CHUNK_BLOCKS * BLOCK)
        ranks = load_ranks(logits + row * stride, places, size)
        mass, score, winner = _weigh(ranks, cut, (tl.load(peaks + row), scale, key), PROBS)
    masses, scores, winners = partials
    at = (2 * row + SECOND) * CHUNKS + chunk
    tl.store(masses + at, mass)
    tl.store(scores + at, score)
    tl.store(winners + at, winner)


@triton.jit
def _close(
    logits: tl.tensor,
    stride: int,
    size: int,
    settings: tl.tuple,
    cuts: tl.tensor,
    peaks: tl.tensor,
    partials: tl.tuple,
    tokens: tl.tensor,
    PROBS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Accept the first winner, or repeat the search until a winner is inside the top-p set."""
    row = tl.program_id(0).to(tl.int64)
    if tl.load(cuts + row) == _SETTLED:
        return
    scale, _k, top_p, _min_p, key = load_settings(settings, row, size)
    peak = tl.load(peaks + row)
    total, winner = _gather(partials, 2 * row, size, BLOCK, CHUNKS)
    before, successor = _gather(partials, 2 * row + 1, size, BLOCK, CHUNKS)
    if not PROBS:
        top_p += SLACK
    while before > top_p * total:
        winner = successor
        before = tl.zeros([], tl.float64)
        leading = tl.full([], float("-inf"), tl.float32)
        for first in range(0, size, SWEEP):
            ranks = load_ranks(logits + row * stride, first + tl.arange(0, SWEEP), size)
            if tl.max(ranks) > winner:
                mass, score, rank = _weigh(ranks, winner, (peak, scale, key), PROBS)
                before += mass.to(tl.float64)
                successor = tl.where(score >= leading, rank, successor)
                leading = tl.maximum(leading, score)
    tl.store(tokens + row, token_of(winner))


def sample(logits: Tensor, settings: DrawSettings, probs: bool) -> Tensor:
    rows = len(logits)
    blocks = RowBlocks(logits.shape[1])
    constants = blocks.constants | {"PROBS": probs}
    tokens, cuts = (logits.new_empty(rows, dtype=torch.int64) for _ in range(2))
    peaks = logits.new_empty(rows)
    partials = tuple(
        logits.new_empty((rows, 2, constants["CHUNKS"]), dtype=dtype)
        for dtype in (torch.float32, torch.float32, torch.int64)
    )
    inputs = logits, logits.stride(0), blocks.size, tuple(settings)
    bests = rank_blocks(logits)
    _open[(rows,)](*inputs, bests, cuts, peaks, tokens, num_warps=8, **constants)
    for second in (0, 1):
        _pass[(rows, blocks.chunks)](*inputs, bests, cuts, peaks, partials, second, **constants)
    # Left to itself, ptxas would stop at 64 registers and spill.
    launch = {"num_warps": 16, "maxnreg": 128}
    _close[(rows,)](*inputs, cuts, peaks, partials, tokens, **launch, **constants)
    return tokens
