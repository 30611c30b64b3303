"""The screened head: an int8 copy bounds every logit, and only contenders are computed in full.

By Cauchy and Schwarz, a logit is within `radius * |hidden|` of the copy's, where a token's radius
is the length of its row's quantisation error, plus an allowance for rounding. Masks, penalties and
biases never swap two values of one logit, so they can be applied to both bounds.

A token is a contender unless the bounds show that the draw does not depend on it:

- under top-k, its upper bound is below the k-th largest lower bound;
- under min-p, its upper bound is too far below the largest lower bound;
- with no filter, it is neither the best token nor, with its noise, the winner.

Top-p alone needs the whole distribution, so then every token is a contender.
"""

import torch
from torch import Tensor

from dovetail_kernels.draw import MAX_CANDIDATES, is_greedy
from dovetail_kernels.quantised import Quantised

GROUP = 16
"""Contenders are marked by groups of this many tokens."""

MARGIN = 1e-3
"""In log weight. It is far more than the samplers' rounding."""

LEAST_NORM = 1e-12
"""This is added to `|hidden|`, since the squares of smaller values are lost."""

_SLICE = 1 << 18


def can_screen(temperature: float, top_p: float, min_p: float, top_k: int) -> bool:
    """Whether a draw with these settings can have fewer contenders than there are tokens."""
    unfiltered = top_k <= 0 and top_p >= 1
    few = is_greedy(temperature, top_p, top_k) or 0 < top_k <= MAX_CANDIDATES
    return few or min_p > 0 or unfiltered


def radii(matrix: Tensor, copy: Quantised, dtype: torch.dtype, rounding: float) -> Tensor:
    """For a back end that widens the copy to `dtype`.

    `rounding` bounds what its two products lose, as a share of `|row| * |hidden|`.
    """
    found = []
    step = max(_SLICE // matrix.shape[1], 1)
    parts = (each.split(step) for each in (matrix, copy.codes, copy.scales))
    for rows, codes, scales in zip(*parts, strict=True):
        widened = codes.view(*scales.shape, -1) * scales.float()[..., None]
        error = (widened.flatten(1).to(dtype).float() - rows).norm(dim=1)
        found.append(error + rounding * (rows.float().norm(dim=1) + error))
    return torch.cat(found) * 1.001 + LEAST_NORM
