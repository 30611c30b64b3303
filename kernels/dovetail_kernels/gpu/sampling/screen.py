"""The kernels of the screened head, which `dovetail_kernels.screening` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import screening
from dovetail_kernels.draw import MAX_CANDIDATES
from dovetail_kernels.gpu.sampling import ranking
from dovetail_kernels.gpu.sampling.filters import load_settings
from dovetail_kernels.gpu.sampling.noise import gumbel_noise
from dovetail_kernels.gpu.sampling.ranking import MAX_K, sanitise
from dovetail_kernels.gpu.sampling.sampler import sample
from dovetail_kernels.interface.sampling import DrawSettings

_GROUP_SIZE = tl.constexpr(screening.GROUP)
_MARGIN = tl.constexpr(screening.MARGIN)
_LEAST_NORM = tl.constexpr(screening.LEAST_NORM)
_BLOCK_V = 1024


@triton.jit
def _bound_logits_kernel(
    low_ptr: tl.tensor,
    high_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    radii_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    BLOCK_V: tl.constexpr,
) -> None:
    """`low, high = estimate ∓ radii[token] * norms[row]`. The estimate arrives in `low`."""
    row = tl.program_id(0).to(tl.int64)
    offs_v = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    offs = row * stride_logits + offs_v
    mask = offs_v < vocab_size
    estimate = tl.load(low_ptr + offs, mask=mask, other=0.0)
    radii = tl.load(radii_ptr + offs_v, mask=mask, other=0.0)
    max_error = radii * (tl.load(norms_ptr + row) + _LEAST_NORM)
    is_finite = tl.abs(estimate) + max_error < float("inf")
    tl.store(low_ptr + offs, tl.where(is_finite, estimate - max_error, float("-inf")), mask=mask)
    tl.store(high_ptr + offs, tl.where(is_finite, estimate + max_error, float("inf")), mask=mask)


def bound_logits(hidden: Tensor, radii: Tensor, low: Tensor, high: Tensor) -> None:
    """Turn the int8 copy's logits, which are in `low`, into the two bounds."""
    rows, vocab_size = low.shape
    norms = torch.linalg.vector_norm(hidden, dim=1, dtype=torch.float32)
    grid = (rows, triton.cdiv(vocab_size, _BLOCK_V))
    _bound_logits_kernel[grid](low, high, low.stride(0), vocab_size, radii, norms, BLOCK_V=_BLOCK_V)


@triton.jit
def _mark_contenders_kernel(
    low_ptr: tl.tensor,
    high_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    settings: tl.tuple,
    top_low_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    num_groups: int,
    BLOCK_V: tl.constexpr,
) -> None:
    """Mark each group with a token that could decide the draw. `marks` is `[rows, num_groups]`.

    `top_low` has each row's `MAX_K` largest lower bounds, and `winners` the token drawn from `low`.
    """
    BLOCK_GROUPS: tl.constexpr = BLOCK_V // _GROUP_SIZE
    row = tl.program_id(0).to(tl.int64)
    scale, top_k, top_p, min_p, key = load_settings(settings, row, vocab_size)
    offs_group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    offs_v = offs_group[:, None] * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)[None, :]
    high_ptrs = high_ptr + row * stride_logits + offs_v
    high = sanitise(tl.load(high_ptrs, mask=offs_v < vocab_size, other=float("-inf")))
    max_low = tl.load(top_low_ptr + row * MAX_K)
    winner = tl.load(winners_ptr + row)

    contends = high > float("-inf")
    if (top_k > 0) & (top_k <= MAX_K):
        contends &= high >= tl.load(top_low_ptr + row * MAX_K + top_k - 1)
    elif min_p > 0.0:
        contends &= high >= max_low + (tl.log(min_p) - _MARGIN) / scale - tl.abs(max_low) * 1e-6
    elif (top_k == 0) & (top_p >= 1.0) & (winner >= 0):
        winner_low = sanitise(tl.load(low_ptr + row * stride_logits + winner))
        score_to_beat = (winner_low - max_low) * scale + gumbel_noise(key, winner) - _MARGIN
        could_be_max = high >= max_low
        best_scores = (high - max_low) * scale + gumbel_noise(key, offs_v)
        contends &= could_be_max | (best_scores >= score_to_beat)

    mark_ptrs = marks_ptr + row * num_groups + offs_group
    marks = tl.max(contends.to(tl.int32), 1).to(tl.uint8)
    tl.store(mark_ptrs, marks, mask=offs_group < num_groups)


def contenders(low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
    rows, vocab_size = low.shape
    num_groups = triton.cdiv(vocab_size, screening.GROUP)
    marks = low.new_empty((rows, num_groups), dtype=torch.uint8)
    top_low = ranking.top_k(low, MAX_CANDIDATES).values
    winners = sample(low, settings, probs=False)
    grid = (rows, triton.cdiv(vocab_size, _BLOCK_V))
    _mark_contenders_kernel[grid](
        low,
        high,
        low.stride(0),
        vocab_size,
        settings,
        top_low,
        winners,
        marks,
        num_groups,
        BLOCK_V=_BLOCK_V,
        num_warps=8,
        maxnreg=128,
    )
    return marks
