"""The distribution that the sampler draws from, written out for processed logprobs."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.sampling.filters import (
    SLACK,
    SWEEP_BLOCK,
    load_settings,
    midpoint,
    min_p_cutoff,
    top_k_cutoff,
)
from dovetail_kernels.gpu.sampling.ranking import NOTHING, load_ranks, logit_of
from dovetail_kernels.interface.sampling import DrawSettings


@triton.jit
def _mass_above(
    row_ptr: tl.tensor, vocab_size: int, cutoff: tl.tensor, max_logit: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """`Σ exp((logit - max_logit) * scale)` over the tokens ranked above `cutoff`."""
    acc = tl.zeros([SWEEP_BLOCK], tl.float32)
    for start_v in range(0, vocab_size, SWEEP_BLOCK):
        ranks = load_ranks(row_ptr, start_v + tl.arange(0, SWEEP_BLOCK), vocab_size)
        acc += tl.where(ranks > cutoff, tl.exp((logit_of(ranks) - max_logit) * scale), 0.0)
    return tl.sum(acc.to(tl.float64))


@triton.jit
def _truncate_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    settings: tl.tuple,
    tokens_ptr: tl.tensor,
) -> None:
    """`x = (x - max(x)) / temperature` in place, or -inf where a filter drops the token.

    The token that was drawn is always kept.
    """
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens_ptr + row).to(tl.int32)
    if token < 0:
        return
    row_ptr = logits_ptr + row * stride_logits
    scale, top_k, top_p, min_p, _key = load_settings(settings, row, vocab_size)
    drawn_rank = tl.max(load_ranks(row_ptr, token + tl.arange(0, 1), vocab_size))
    max_rank = drawn_rank
    for start_v in range(0, vocab_size, SWEEP_BLOCK):
        ranks = load_ranks(row_ptr, start_v + tl.arange(0, SWEEP_BLOCK), vocab_size)
        max_rank = tl.maximum(max_rank, tl.max(ranks))
    max_logit = logit_of(max_rank)

    cutoff = tl.full([], NOTHING, tl.int64)
    if top_k == 1:
        cutoff = max_rank - 1
    elif top_k > 0:
        cutoff = top_k_cutoff(row_ptr, vocab_size, top_k, max_rank)
    if min_p > 0.0:
        cutoff = tl.maximum(cutoff, min_p_cutoff(vocab_size, min_p, max_logit, scale))
    if top_p < 1.0:
        max_mass = (top_p + SLACK) * _mass_above(row_ptr, vocab_size, cutoff, max_logit, scale)
        hi = drawn_rank
        while cutoff + 1 < hi:
            mid = midpoint(cutoff, hi)
            too_much = _mass_above(row_ptr, vocab_size, mid, max_logit, scale) > max_mass
            cutoff = tl.where(too_much, mid, cutoff)
            hi = tl.where(too_much, hi, mid)
    cutoff = tl.minimum(cutoff, drawn_rank - 1)

    tl.debug_barrier()  # No thread may write while another still reads.
    for start_v in range(0, vocab_size, SWEEP_BLOCK):
        offs_v = start_v + tl.arange(0, SWEEP_BLOCK)
        ranks = load_ranks(row_ptr, offs_v, vocab_size)
        log_weights = tl.where(ranks > cutoff, (logit_of(ranks) - max_logit) * scale, float("-inf"))
        tl.store(row_ptr + offs_v, log_weights, mask=offs_v < vocab_size)


def truncate(logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
    rows, vocab_size = logits.shape
    _truncate_kernel[(rows,)](
        logits, logits.stride(0), vocab_size, settings, tokens, num_warps=16, maxnreg=128
    )
