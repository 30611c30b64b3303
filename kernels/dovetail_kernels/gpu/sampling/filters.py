"""A row's sampling settings, and the cutoffs of its filters. Tokens ranked above a cutoff stay."""

import triton
import triton.language as tl

from dovetail_kernels import draw
from dovetail_kernels.gpu.sampling.noise import noise_key
from dovetail_kernels.gpu.sampling.ranking import FLOAT_MAX, NOTHING, load_ranks, rank_of, sanitise

SLACK = tl.constexpr(draw.SLACK)
SWEEP_BLOCK = tl.constexpr(4096)  # A program that reads a whole row takes so many tokens at a time.
_GREEDY_BELOW = tl.constexpr(draw.GREEDY_BELOW * (1 - 1e-7))  # Triton's literals are fp32.


@triton.jit
def load_settings(settings: tl.tuple, row: tl.tensor, vocab_size: int) -> tl.tuple:
    """From the pointers of a `DrawSettings`: 1 / temperature, top-k, top-p, min-p, the noise key.

    Top-k is 0 if it is off, and 1 if the row is greedy.
    """
    temperature = tl.load(settings.temperature + row)
    top_p = tl.load(settings.top_p + row)
    top_k = tl.load(settings.top_k + row)
    top_k = tl.where((top_k > 0) & (top_k < vocab_size), top_k, 0).to(tl.int32)
    is_random = (temperature >= _GREEDY_BELOW) & (top_p > 0.0)
    top_k = tl.where(is_random, top_k, 1)
    scale = (1.0 / tl.maximum(temperature, _GREEDY_BELOW)).to(tl.float32)
    scale = tl.maximum(scale, 1e-37)
    min_p = tl.minimum(tl.load(settings.min_p + row), 1.0).to(tl.float32)
    seed = tl.load(settings.seed + row)
    counter = tl.load(settings.counter + row)
    return scale, top_k, top_p, min_p, noise_key(seed, counter)


@triton.jit
def is_unfiltered(top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """Whether a row is drawn by its temperature alone. These are as `load_settings` gives them."""
    return (top_k == 0) & (top_p >= 1.0) & (min_p <= 0.0)


@triton.jit
def midpoint(lo: tl.tensor, hi: tl.tensor) -> tl.tensor:
    """`(lo + hi) // 2`, with no overflow."""
    return (lo >> 1) + (hi >> 1) + (lo & hi & 1)


@triton.jit
def top_k_cutoff(
    row_ptr: tl.tensor, vocab_size: int, k: tl.tensor, max_rank: tl.tensor
) -> tl.tensor:
    """A rank that exactly `k` tokens are above, or all if there are fewer, by bisection."""
    lo = tl.full([], NOTHING, tl.int64)
    hi = max_rank
    while lo + 1 < hi:
        mid = midpoint(lo, hi)
        counts = tl.zeros([SWEEP_BLOCK], tl.int32)
        for start_v in range(0, vocab_size, SWEEP_BLOCK):
            ranks = load_ranks(row_ptr, start_v + tl.arange(0, SWEEP_BLOCK), vocab_size)
            counts += (ranks > mid).to(tl.int32)
        count = tl.sum(counts)
        lo = tl.where(count >= k, mid, lo)
        hi = tl.where(count <= k, mid, hi)
    return lo


@triton.jit
def min_p_cutoff(
    vocab_size: int, min_p: tl.tensor, max_logit: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """The rank just below the logit `max_logit + log(min_p) * temperature`."""
    min_logit = max_logit.to(tl.float64) + ((tl.log(min_p) - SLACK) / scale).to(tl.float64)
    rounded = sanitise(tl.maximum(min_logit, -FLOAT_MAX).to(tl.float32))
    return rank_of(rounded, tl.where(rounded < min_logit, 0, vocab_size))
