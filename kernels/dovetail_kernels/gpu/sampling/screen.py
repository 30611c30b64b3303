"""The kernels of the screened head, which `dovetail_kernels.screening` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import screening
from dovetail_kernels.draw import MAX_CANDIDATES
from dovetail_kernels.gpu.sampling.noise import noise
from dovetail_kernels.gpu.sampling.ranking import MAX_K, clean, top_k
from dovetail_kernels.gpu.sampling.sampler import load_settings, sample
from dovetail_kernels.interface.sampling import DrawSettings

GROUP = tl.constexpr(screening.GROUP)
_MARGIN = tl.constexpr(screening.MARGIN)
_LEAST_NORM = tl.constexpr(screening.LEAST_NORM)
_BLOCK = 1024


@triton.jit
def _spread(
    low: tl.tensor,
    high: tl.tensor,
    stride: int,
    size: int,
    radii: tl.tensor,
    norms: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = row * stride + tokens
    inside = tokens < size
    rough = tl.load(low + at, inside, 0.0)
    reach = tl.load(radii + tokens, inside, 0.0) * (tl.load(norms + row) + _LEAST_NORM)
    finite = tl.abs(rough) + reach < float("inf")
    tl.store(low + at, tl.where(finite, rough - reach, float("-inf")), inside)
    tl.store(high + at, tl.where(finite, rough + reach, float("inf")), inside)


def spread(hidden: Tensor, radii: Tensor, low: Tensor, high: Tensor) -> None:
    """Turn the copy's logits, which are in `low`, into the two bounds."""
    rows, size = low.shape
    norms = torch.linalg.vector_norm(hidden, dim=1, dtype=torch.float32)
    _spread[(rows, triton.cdiv(size, _BLOCK))](low, high, low.stride(0), size, radii, norms, _BLOCK)


@triton.jit
def _contenders(
    low: tl.tensor,
    high: tl.tensor,
    stride: int,
    size: int,
    settings: tl.tuple,
    best: tl.tensor,
    winners: tl.tensor,
    marks: tl.tensor,
    groups: int,
    BLOCK: tl.constexpr,
) -> None:
    """`best` has each row's largest lower bounds, and `winners` the token drawn from those."""
    row = tl.program_id(0).to(tl.int64)
    scale, k, top_p, min_p, key = load_settings(settings, row, size)
    own = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    tokens = own[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = clean(tl.load(high + row * stride + tokens, tokens < size, float("-inf")))
    peak = tl.load(best + row * MAX_K)
    winner = tl.load(winners + row)
    possible = values > float("-inf")
    if (k > 0) & (k <= MAX_K):
        possible &= values >= tl.load(best + row * MAX_K + k - 1)
    elif min_p > 0.0:
        possible &= values >= peak + (tl.log(min_p) - _MARGIN) / scale - tl.abs(peak) * 1e-6
    elif (k == 0) & (top_p >= 1.0) & (winner >= 0):
        drawn = clean(tl.load(low + row * stride + winner))
        winning = (drawn - peak) * scale + noise(key, winner) - _MARGIN
        possible &= (values >= peak) | ((values - peak) * scale + noise(key, tokens) >= winning)
    tl.store(
        marks + row * groups + own, tl.max(possible.to(tl.int32), 1).to(tl.uint8), own < groups
    )


def contenders(low: Tensor, high: Tensor, settings: DrawSettings, marks: Tensor) -> None:
    rows, size = low.shape
    found = top_k(low, MAX_CANDIDATES).values, sample(low, settings, probs=False)
    _contenders[(rows, triton.cdiv(size, _BLOCK))](
        low,
        high,
        low.stride(0),
        size,
        tuple(settings),
        *found,
        marks,
        marks.shape[1],
        _BLOCK,
        num_warps=8,
        maxnreg=128,
    )
