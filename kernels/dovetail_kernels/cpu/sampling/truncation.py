"""The distribution that the sampler draws from, written out for processed logprobs."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, address, entry_point, function
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import WIDTH, store, where
from dovetail_kernels.cpu.sampling.ranking import (
    BLOCK,
    best_ranks,
    block_maxima,
    load_clean,
    rank_of,
)
from dovetail_kernels.cpu.sampling.sampler import (
    LogitRow,
    RowSettings,
    count_kept,
    cut_for_min_p,
    mass_above,
    ranked_above,
    row_settings,
)
from dovetail_kernels.draw import FLOAT_MAX, SLACK
from dovetail_kernels.interface.sampling import DrawSettings


class _TruncateArgs(NamedTuple):
    logits: Pointer
    stride: int
    size: int
    tokens: Pointer
    temperature: Pointer
    top_p: Pointer
    min_p: Pointer
    top_k: Pointer
    seed: Pointer
    counter: Pointer


@function
def _cut_for_top_p(row: LogitRow, share: float, low: int, high: int) -> int:
    """The rank above which top-p keeps tokens, found by bisection."""
    allowed = share * mass_above(row, low)
    while low + 1 < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        # These ranks are those of -0, which compares equal to 0.
        probe = rank_of(0.0, row.size) if middle >> 32 == -1 else middle
        if mass_above(row, probe) > allowed:
            low = middle
        else:
            high = middle
    return low


@function
def _truncate_row(
    logits: Pointer, size: int, draw: RowSettings, token: int, maxima: Any, ranks: Any
) -> None:
    peak = np.float64(block_maxima(logits, size, address(maxima)))
    count = best_ranks(logits, size, address(maxima), len(ranks), address(ranks))
    scale = 1.0 if draw.top_k == 1 else 1.0 / draw.temperature
    row = LogitRow(logits, size, address(maxima), peak, scale, False)
    if draw.top_k > 0:
        cut = ranks[count_kept(address(ranks), count, draw) - 1] - 1
    else:
        cut = cut_for_min_p(row, draw.min_p)
        if draw.top_p < 1.0:
            cut = _cut_for_top_p(row, draw.top_p + SLACK, cut, ranks[0])
    cut = min(cut, rank_of(min(logits[token], FLOAT_MAX), token) - 1)
    for i in range(0, size, WIDTH):
        values = load_clean(logits, i, size)
        kept = ranked_above(values, i, cut)
        store(logits + i, size - i, where(kept, (values - peak) * scale, -np.inf))


@entry_point
def _truncate(arguments: Pointer, r: int) -> None:
    a = arguments[0]
    if a.tokens[r] >= 0:
        draw = row_settings(a, r)
        maxima = np.empty((a.size + BLOCK - 1) // BLOCK, np.float32)
        ranks = np.empty(max(draw.top_k, 1), np.int64)
        _truncate_row(a.logits + r * a.stride, a.size, draw, a.tokens[r], maxima, ranks)


def truncate(logits: Tensor, settings: DrawSettings, tokens: Tensor) -> Launch:
    arguments = _TruncateArgs(
        logits=logits,
        stride=logits.stride(0),
        size=logits.shape[1],
        tokens=tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        min_p=settings.min_p,
        top_k=settings.top_k,
        seed=settings.seed,
        counter=settings.counter,
    )
    return Launch(_truncate, len(logits), arguments)
