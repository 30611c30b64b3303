"""The distribution that the sampler draws from, written out for processed logprobs."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.sampling.ranking import NOTHING, load_ranks, logit_of
from dovetail_kernels.gpu.sampling.sampler import (
    SLACK,
    SWEEP,
    cut_for_min_p,
    cut_for_top_k,
    load_settings,
)
from dovetail_kernels.interface.sampling import DrawSettings


@triton.jit
def _mass_above(
    logits: tl.tensor, size: int, cut: tl.tensor, peak: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    masses = tl.zeros([SWEEP], tl.float32)
    for first in range(0, size, SWEEP):
        ranks = load_ranks(logits, first + tl.arange(0, SWEEP), size)
        masses += tl.where(ranks > cut, tl.exp((logit_of(ranks) - peak) * scale), 0.0)
    return tl.sum(masses.to(tl.float64))


@triton.jit
def _truncate(
    logits: tl.tensor, stride: int, size: int, settings: tl.tuple, tokens: tl.tensor
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row).to(tl.int32)
    if token < 0:
        return
    logits += row * stride
    scale, top_k, top_p, min_p, _key = load_settings(settings, row, size)
    drawn = tl.max(load_ranks(logits, token + tl.arange(0, 1), size))
    best = drawn
    for first in range(0, size, SWEEP):
        best = tl.maximum(best, tl.max(load_ranks(logits, first + tl.arange(0, SWEEP), size)))
    peak = logit_of(best)
    cut = tl.full([], NOTHING, tl.int64)
    if top_k == 1:
        cut = best - 1
    elif top_k > 0:
        cut = cut_for_top_k(logits, size, top_k, best)
    if min_p > 0.0:
        cut = tl.maximum(cut, cut_for_min_p(size, min_p, peak, scale))
    if top_p < 1.0:
        allowed = (top_p + SLACK) * _mass_above(logits, size, cut, peak, scale)
        high = drawn
        while cut + 1 < high:
            middle = (cut >> 1) + (high >> 1) + (cut & high & 1)
            too_much = _mass_above(logits, size, middle, peak, scale) > allowed
            cut = tl.where(too_much, middle, cut)
            high = tl.where(too_much, high, middle)
    cut = tl.minimum(cut, drawn - 1)
    tl.debug_barrier()  # No thread may write while another still reads.
    for first in range(0, size, SWEEP):
        places = first + tl.arange(0, SWEEP)
        ranks = load_ranks(logits, places, size)
        scaled = tl.where(ranks > cut, (logit_of(ranks) - peak) * scale, float("-inf"))
        tl.store(logits + places, scaled, places < size)


def truncate(logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
    inputs = logits, logits.stride(0), logits.shape[1], tuple(settings), tokens
    _truncate[(len(logits),)](*inputs, num_warps=16, maxnreg=128)
