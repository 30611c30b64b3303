"""Finding a row's best tokens without sorting it.

A token's rank is one int64: its logit's bits, made monotonic, above its inverted id. A larger rank
is a larger logit or, among equal logits, a lower id.
"""

from typing import Any

import numpy as np

from dovetail_kernels.cpu.native import Pointer, function, inline
from dovetail_kernels.cpu.simd import (
    WIDTH,
    Vector,
    lane_bits,
    largest,
    load,
    lowest_bit,
    maximum,
    minimum,
    splat,
)

BLOCK = 128
"""Tokens that share one maximum, and are skipped together."""

FLOAT_MAX = float(np.finfo(np.float32).max)
_ID_BITS = 0xFFFFFFFF


@inline
def rank_of(logit: float, token: int) -> Any:
    bits = np.int64(np.float32(np.float32(logit) + np.float32(0.0)).view(np.int32))  # -0 is 0
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | _ID_BITS - token


@inline
def logit_of(rank: int) -> Any:
    bits = rank >> 32
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)


@inline
def token_of(rank: int) -> int:
    return _ID_BITS - (rank & _ID_BITS)


@inline
def load_clean(row: Pointer, start: int, size: int) -> Vector:
    """Logits, with NaN and the places past the end as -inf, and +inf as the largest float."""
    return minimum(maximum(load(row + start, size - start, -np.inf), -np.inf), FLOAT_MAX)


@function
def block_maxima(row: Pointer, size: int, maxima: Pointer) -> Any:
    """Fill in each block's largest logit, and return the row's."""
    peak = np.float32(-np.inf)
    for start in range(0, size, BLOCK):
        peaks = splat(-np.inf)
        for i in range(start, start + BLOCK, WIDTH):
            peaks = maximum(load(row + i, size - i, -np.inf), peaks)
        maxima[start // BLOCK] = min(largest(peaks), FLOAT_MAX)
        peak = max(peak, maxima[start // BLOCK])
    return peak


@inline
def _sift_down(heap: Pointer, size: int, rank: int) -> None:
    """Put `rank` in the place of a min-heap's root."""
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= rank:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = rank


@function
def best_ranks(row: Pointer, size: int, maxima: Pointer, k: int, ranks: Pointer) -> int:
    """Write the ranks of the `k` best tokens above -inf, best first, and return how many."""
    nothing = rank_of(-np.inf, 0)
    for i in range(k):
        ranks[i] = nothing
    # Ids ascend, so only a strictly larger logit displaces the worst so far.
    worst = np.float32(-np.inf)
    for start in range(0, size, BLOCK):
        if maxima[start // BLOCK] <= worst:
            continue
        for i in range(start, start + BLOCK, WIDTH):
            better = lane_bits(load_clean(row, i, size) > worst)
            while better:
                token = i + lowest_bit(better)
                better &= better - 1
                rank = rank_of(min(row[token], FLOAT_MAX), token)
                if rank > ranks[0]:
                    _sift_down(ranks, k, rank)
            worst = logit_of(ranks[0])
    found = k
    for last in range(k - 1, -1, -1):
        least = ranks[0]
        _sift_down(ranks, last, ranks[last])
        ranks[last] = least
        if least == nothing:
            found = last
    return found
