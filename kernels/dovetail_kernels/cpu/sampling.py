"""The draw: temperature, top-k, min-p, top-p and Gumbel-max, with no sort of the row."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.native import Pointer, address, entry_point, function, inline
from dovetail_kernels.cpu.noise import bits_from, bits_needed, noise, noise_key
from dovetail_kernels.cpu.ranking import (
    BLOCK,
    FLOAT_MAX,
    best_ranks,
    block_maxima,
    load_clean,
    logit_of,
    rank_of,
    token_of,
)
from dovetail_kernels.cpu.simd import (
    WIDTH,
    Vector,
    count_from,
    exp,
    lane_bits,
    lowest_bit,
    splat,
    total,
    where,
)
from dovetail_kernels.cpu.team import Launch
from dovetail_kernels.draw import GREEDY_BELOW, SLACK, DrawSettings

_NEGLIGIBLE = -32.0  # A million tokens this far down hold a 10⁻⁸ share of the mass.
_UNREACHABLE = -27.0  # Noise spans less than this, so such a token cannot beat the best one.


class Draw(NamedTuple):
    """One row's settings."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: int


class _Row(NamedTuple):
    logits: Pointer
    size: int
    maxima: Pointer
    peak: float
    scale: float  # 1 / temperature


@inline
def _ranked_above(values: Vector, first_token: int, cut: int) -> Vector:
    logit = logit_of(cut)
    return (values > logit) | ((values == logit) & (count_from(first_token) < token_of(cut)))


@function
def _mass_above(row: _Row, cut: int) -> float:
    """The mass of the tokens ranked above `cut`, where the best token's is 1."""
    floor = max(logit_of(cut), row.peak + _NEGLIGIBLE / row.scale)
    mass = 0.0
    for start in range(0, row.size, BLOCK):
        if row.maxima[start // BLOCK] >= floor:
            sums = splat(0.0)
            for i in range(start, start + BLOCK, WIDTH):
                values = load_clean(row.logits, i, row.size)
                weights = exp((values - row.peak) * row.scale)
                sums = sums + where(_ranked_above(values, i, cut), weights, 0.0)
            mass += total(sums)
    return mass


@function
def _noisy_argmax(row: _Row, cut: int, key: int, best: int) -> int:
    """The rank of the winner among the tokens ranked above `cut`, of which `best` is the first."""
    winner, winning = best, noise(key, token_of(best))
    for start in range(0, row.size, BLOCK):
        peak = row.maxima[start // BLOCK]
        ceiling = (peak - row.peak) * row.scale
        if peak < logit_of(cut) or ceiling < _UNREACHABLE:
            continue
        limit = bits_needed(winning - ceiling)
        for i in range(start, min(start + BLOCK, row.size), WIDTH):
            lucky = lane_bits(bits_from(key, i) <= limit)
            if lucky:
                lucky &= lane_bits(_ranked_above(load_clean(row.logits, i, row.size), i, cut))
            while lucky:
                token = i + lowest_bit(lucky)
                lucky &= lucky - 1
                logit = min(row.logits[token], FLOAT_MAX)
                score = (logit - row.peak) * row.scale + noise(key, token)
                if score > winning:
                    winner, winning = rank_of(logit, token), score
    return winner


@function
def _draw_from_row(row: _Row, draw: Draw, best: int) -> int:
    """Draw with top-k off. A winner outside the top-p set rules out all that rank below it."""
    cut = rank_of(-np.inf, 0)
    if draw.min_p > 0.0:
        lowest = row.peak + (np.log(min(draw.min_p, 1.0)) - SLACK) / row.scale
        rounded = np.float32(max(lowest, -FLOAT_MAX))
        cut = rank_of(rounded, 0 if rounded < lowest else row.size)
    winner = _noisy_argmax(row, cut, draw.key, best)
    if draw.top_p < 1.0 and winner != best:
        allowed = (draw.top_p + SLACK) * _mass_above(row, cut)
        while winner != best and _mass_above(row, winner) > allowed:
            winner = _noisy_argmax(row, winner, draw.key, best)
    return token_of(winner)


@function
def draw_from_ranks(ranks: Pointer, count: int, draw: Draw) -> int:
    """Draw from the top-k set, given best first."""
    if count == 0:
        return -1
    if count == 1:
        return token_of(ranks[0])
    peak, scale = np.float64(logit_of(ranks[0])), 1.0 / draw.temperature
    mass, kept = 0.0, 0
    while kept < count:
        weight = np.exp((logit_of(ranks[kept]) - peak) * scale)
        if weight < min(draw.min_p, 1.0) * (1.0 - SLACK):
            break
        mass, kept = mass + weight, kept + 1
    allowed = (draw.top_p + SLACK) * mass
    winner, winning, before = -1, -np.inf, 0.0
    for i in range(kept):
        if before > allowed:
            break
        scaled = (logit_of(ranks[i]) - peak) * scale
        score = scaled + noise(draw.key, token_of(ranks[i]))
        if score > winning:
            winner, winning = token_of(ranks[i]), score
        before += np.exp(scaled)
    return winner


@function
def draw_token(logits: Pointer, size: int, draw: Draw, maxima: Any, ranks: Any) -> int:
    """Draw from a whole row. `maxima` has room for its blocks, and `ranks` for its top-k."""
    peak = block_maxima(logits, size, address(maxima))
    count = best_ranks(logits, size, address(maxima), len(ranks), address(ranks))
    if draw.top_k > 0 or count == 0:
        return draw_from_ranks(address(ranks), count, draw)
    row = _Row(logits, size, address(maxima), np.float64(peak), 1.0 / draw.temperature)
    return _draw_from_row(row, draw, ranks[0])


class _Sample(NamedTuple):
    logits: Pointer
    stride: int
    size: int
    temperature: Pointer
    top_p: Pointer
    min_p: Pointer
    top_k: Pointer
    seed: Pointer
    counter: Pointer
    tokens: Pointer


@entry_point
def _sample(arguments: Pointer, r: int) -> None:
    a = arguments[0]
    top_k = a.top_k[r] if 0 < a.top_k[r] < a.size else 0
    if not (a.temperature[r] >= GREEDY_BELOW and a.top_p[r] > 0.0):
        top_k = 1
    draw = Draw(a.temperature[r], top_k, a.top_p[r], a.min_p[r], noise_key(a.seed[r], a.counter[r]))
    maxima = np.empty((a.size + BLOCK - 1) // BLOCK, np.float32)
    ranks = np.empty(max(top_k, 1), np.int64)
    a.tokens[r] = draw_token(a.logits + r * a.stride, a.size, draw, maxima, ranks)


def sample(logits: Tensor, settings: DrawSettings, tokens: Tensor) -> Launch:
    arguments = _Sample(logits, logits.stride(0), logits.shape[1], tokens=tokens, **vars(settings))
    return Launch(_sample, len(logits), arguments)
