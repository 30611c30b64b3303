"""The sampler: temperature, top-k, min-p, top-p and Gumbel-max, with no sort of the row."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import (
    Pointer,
    address,
    entry_point,
    function,
    inline,
)
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import (
    ROUGH_ERROR,
    WIDTH,
    Vector,
    count_from,
    exp,
    lane_bits,
    lowest_bit,
    rough_exp,
    splat,
    total,
    where,
)
from dovetail_kernels.cpu.sampling.noise import bits_from, bits_needed, fraction, noise, noise_key
from dovetail_kernels.cpu.sampling.ranking import (
    BLOCK,
    best_ranks,
    block_maxima,
    load_clean,
    logit_of,
    rank_of,
    token_of,
)
from dovetail_kernels.draw import FLOAT_MAX, GREEDY_BELOW, SLACK
from dovetail_kernels.interface.sampling import DrawSettings

HOTTEST = 1e37  # The highest temperature. Its inverse is still an fp32 number.

# These levels are log weights, relative to the best token's.
_NEGLIGIBLE = -32.0  # A million tokens this far down hold a 10⁻⁸ share of the mass.
_FAINT = -9.0  # Blocks this far down share one bound, which saves a logarithm for each.
_UNREACHABLE = -27.0  # Noise spans less than this, so such a token cannot beat the best one.

_MARGIN = 1.002  # This is far more than all rounding in a bound from `_rough_weights`.


class RowSettings(NamedTuple):
    """One row's settings."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: int


class LogitRow(NamedTuple):
    logits: Pointer
    size: int
    maxima: Pointer
    peak: float
    scale: float  # 1 / temperature; for probabilities, a power of two that brings the peak near 1
    probs: bool


@inline
def _log_weight(row: LogitRow, logit: float) -> float:
    return np.log(max(logit, 0.0) * row.scale) if row.probs else (logit - row.peak) * row.scale


@inline
def _at_level(row: LogitRow, level: float) -> float:
    """The value in the row whose log weight is this far from the best token's."""
    return row.peak * np.exp(level) if row.probs else row.peak + level / row.scale


@inline
def ranked_above(values: Vector, first_token: int, cut: int) -> Vector:
    logit = logit_of(cut)
    return (values > logit) | ((values == logit) & (count_from(first_token) < token_of(cut)))


@inline
def _rough_weights(row: LogitRow, values: Vector) -> Vector:
    return values * row.scale if row.probs else rough_exp((values - row.peak) * row.scale)


@function
def _surely_within(row: LogitRow, winner: int, cut: int, share: float) -> bool:
    """Whether one cheap pass shows that less than `share` of the mass ranks above `winner`.

    Its ties count against it, and faint blocks below it are left out. Nearly every winner that is
    in the top-p set passes.
    """
    logit = logit_of(winner)
    lowest = logit_of(cut)
    floor = min(logit, _at_level(row, _FAINT))
    before = 0.0
    after = 0.0
    for start in range(0, row.size, BLOCK):
        if row.maxima[start // BLOCK] >= floor:
            upper = splat(0.0)
            lower = splat(0.0)
            for i in range(start, start + BLOCK, WIDTH):
                values = load_clean(row.logits, i, row.size)
                weights = where(values > lowest, _rough_weights(row, values), 0.0)
                upper = upper + where(values >= logit, weights, 0.0)
                lower = lower + where(values >= logit, 0.0, weights)
            before = before + total(upper)
            after = after + total(lower)
    before = before * _MARGIN
    after = after / (ROUGH_ERROR * _MARGIN)
    return logit > lowest and before < share * (before + after) / _MARGIN


@function
def mass_above(row: LogitRow, cut: int) -> float:
    """The mass ranked above `cut`. The best token's is about 1."""
    floor = max(logit_of(cut), _at_level(row, _NEGLIGIBLE))
    mass = 0.0
    for start in range(0, row.size, BLOCK):
        if row.maxima[start // BLOCK] >= floor:
            sums = splat(0.0)
            for i in range(start, start + BLOCK, WIDTH):
                values = load_clean(row.logits, i, row.size)
                weights = values * row.scale if row.probs else exp((values - row.peak) * row.scale)
                sums = sums + where(ranked_above(values, i, cut), weights, 0.0)
            mass += total(sums)
    return mass


@function
def noisy_argmax(row: LogitRow, cut: int, key: int, best: int) -> int:
    """The rank of the winner among the tokens ranked above `cut`, of which `best` is the first."""
    winner = best
    winning = _log_weight(row, row.peak) + noise(key, token_of(best))
    floor = max(logit_of(cut), _at_level(row, _UNREACHABLE))
    faint = _at_level(row, _FAINT)
    faint_limit = bits_needed(winning - _log_weight(row, faint))
    reach = np.exp(-winning) * _MARGIN
    for start in range(0, row.size, BLOCK):
        peak = row.maxima[start // BLOCK]
        if peak < floor:
            continue
        limit = faint_limit if peak <= faint else bits_needed(winning - _log_weight(row, peak))
        if limit < 2**32 // BLOCK:  # The block's best logit is then likely to rule it all out.
            any_lucky = bits_from(key, start) <= limit
            for i in range(WIDTH, BLOCK, WIDTH):
                any_lucky = any_lucky | (bits_from(key, start + i) <= limit)
            if not lane_bits(any_lucky):
                continue
        for i in range(start, min(start + BLOCK, row.size), WIDTH):
            # This is `bits_needed` again, with each token's own weight.
            values = load_clean(row.logits, i, row.size)
            lucky = lane_bits(fraction(bits_from(key, i)) <= _rough_weights(row, values) * reach)
            if lucky:
                lucky &= lane_bits(ranked_above(values, i, cut))
            while lucky:
                token = i + lowest_bit(lucky)
                lucky &= lucky - 1
                logit = min(row.logits[token], FLOAT_MAX)
                score = _log_weight(row, logit) + noise(key, token)
                if score > winning:
                    winner = rank_of(logit, token)
                    winning = score
                    reach = np.exp(-winning) * _MARGIN
    return winner


@inline
def cut_for_min_p(row: LogitRow, min_p: float) -> int:
    """The rank above which min-p keeps tokens."""
    cut = rank_of(0.0 if row.probs else -np.inf, 0)
    if min_p > 0.0:
        lowest = row.peak + (np.log(min(min_p, 1.0)) - SLACK) / row.scale
        rounded = np.float32(max(lowest, -FLOAT_MAX))
        cut = rank_of(rounded, 0 if rounded < lowest else row.size)
    return cut


@function
def _draw_from_row(row: LogitRow, draw: RowSettings, best: int) -> int:
    """Sample a row whose top-k is off, by rejection.

    If the winner is outside the top-p set, so are all tokens that rank below it, and the search is
    repeated above it.
    """
    cut = cut_for_min_p(row, draw.min_p)
    winner = noisy_argmax(row, cut, draw.key, best)
    if draw.top_p >= 1.0 or winner == best:
        return token_of(winner)
    share = draw.top_p + (0.0 if row.probs else SLACK)
    if not _surely_within(row, winner, cut, share):
        allowed = share * mass_above(row, cut)
        while mass_above(row, winner) > allowed:
            winner = noisy_argmax(row, winner, draw.key, best)
    return token_of(winner)


@function
def count_kept(ranks: Pointer, count: int, draw: RowSettings) -> int:
    """How many of the top-k set, given best first, min-p and top-p keep."""
    if count <= 1:
        return count
    peak = np.float64(logit_of(ranks[0]))
    scale = 1.0 / draw.temperature
    mass = 0.0
    likely = 0
    while likely < count:
        weight = np.exp((logit_of(ranks[likely]) - peak) * scale)
        if weight < min(draw.min_p, 1.0) * (1.0 - SLACK):
            break
        mass = mass + weight
        likely = likely + 1
    allowed = (draw.top_p + SLACK) * mass
    before = 0.0
    kept = 0
    while kept < likely and before <= allowed:
        before = before + np.exp((logit_of(ranks[kept]) - peak) * scale)
        kept = kept + 1
    return kept


@function
def _draw_from_ranks(ranks: Pointer, count: int, draw: RowSettings) -> int:
    """Draw from the top-k set, given best first."""
    if count <= 1:
        return token_of(ranks[0]) if count else -1
    peak = np.float64(logit_of(ranks[0]))
    scale = 1.0 / draw.temperature
    winner = -1
    winning = -np.inf
    for i in range(count_kept(ranks, count, draw)):
        score = (logit_of(ranks[i]) - peak) * scale + noise(draw.key, token_of(ranks[i]))
        if score > winning:
            winner = token_of(ranks[i])
            winning = score
    return winner


@function
def _draw_token(
    logits: Pointer, size: int, probs: bool, draw: RowSettings, maxima: Any, ranks: Any
) -> int:
    """Draw from a whole row. `maxima` has room for its blocks, and `ranks` for its top-k."""
    peak = np.float64(block_maxima(logits, size, address(maxima)))
    if peak <= (0.0 if probs else -np.inf):
        return -1
    count = best_ranks(logits, size, address(maxima), len(ranks), address(ranks))
    if draw.top_k > 0:
        return _draw_from_ranks(address(ranks), count, draw)
    scale = 2.0 ** min(max(-np.floor(np.log2(peak)), -126), 127) if probs else 1 / draw.temperature
    return _draw_from_row(
        LogitRow(logits, size, address(maxima), peak, scale, probs), draw, ranks[0]
    )


class _SampleArgs(NamedTuple):
    logits: Pointer
    stride: int
    size: int
    probs: int
    tokens: Pointer
    temperature: Pointer
    top_p: Pointer
    min_p: Pointer
    top_k: Pointer
    seed: Pointer
    counter: Pointer


@inline
def row_settings(a: Any, r: int) -> RowSettings:
    """Row `r`'s settings. A top-k that keeps all of the row is off."""
    top_k = max(a.top_k[r], 0)
    if not (a.temperature[r] >= GREEDY_BELOW and a.top_p[r] > 0.0):
        top_k = 1
    elif top_k >= a.size:
        top_k = 0
    key = noise_key(a.seed[r], a.counter[r])
    return RowSettings(min(a.temperature[r], HOTTEST), top_k, a.top_p[r], a.min_p[r], key)


@entry_point
def _sample(arguments: Pointer, r: int) -> None:
    a = arguments[0]
    draw = row_settings(a, r)
    maxima = np.empty((a.size + BLOCK - 1) // BLOCK, np.float32)
    ranks = np.empty(max(draw.top_k, 1), np.int64)
    a.tokens[r] = _draw_token(a.logits + r * a.stride, a.size, a.probs != 0, draw, maxima, ranks)


def sample(logits: Tensor, settings: DrawSettings, probs: bool, tokens: Tensor) -> Launch:
    rows, size = logits.shape
    arguments = _SampleArgs(
        logits=logits,
        stride=logits.stride(0),
        size=size,
        probs=int(probs),
        tokens=tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        min_p=settings.min_p,
        top_k=settings.top_k,
        seed=settings.seed,
        counter=settings.counter,
    )
    return Launch(_sample, rows, arguments)
