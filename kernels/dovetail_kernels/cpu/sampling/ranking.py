"""Top-k without a sort of the row. Tokens are compared by the ranks of `dovetail_kernels.draw`."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, function, inline, stack
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import (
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
from dovetail_kernels.draw import FLOAT_MAX, MAX_CANDIDATES, NOTHING
from dovetail_kernels.interface.sampling import Candidates

BLOCK = 128
"""A row's maxima are kept for blocks of this many tokens, so that whole blocks can be skipped."""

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
        if start + BLOCK <= size:  # With a constant count, the loads need no test.
            for i in range(0, BLOCK, WIDTH):
                peaks = maximum(load(row + (start + i), WIDTH, 0.0), peaks)
        else:
            for i in range(start, size, WIDTH):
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


@inline
def clear_heap(heap: Pointer, k: int) -> None:
    for i in range(k):
        heap[i] = NOTHING


@function
def offer(heap: Pointer, k: int, rank: int) -> None:
    """Keep a rank if it is among the `k` best so far."""
    if rank > heap[0]:
        _sift_down(heap, k, rank)


@function
def offer_logits(heap: Pointer, k: int, logits: Pointer, size: int, first_token: int) -> None:
    """Offer adjacent tokens, whose ids are above all those offered before."""
    for i in range(0, size, WIDTH):
        # A later token loses a tie, so only a strictly larger logit displaces the worst so far.
        better = lane_bits(load(logits + i, size - i, -np.inf) > logit_of(heap[0]))
        while better:
            place = i + lowest_bit(better)
            better &= better - 1
            offer(heap, k, rank_of(min(logits[place], FLOAT_MAX), first_token + place))


@function
def sort_heap(heap: Pointer, k: int) -> int:
    """Sort the heap best first, and return how many of its ranks belong to real tokens."""
    found = k
    for last in range(k - 1, -1, -1):
        least = heap[0]
        _sift_down(heap, last, heap[last])
        heap[last] = least
        if least == NOTHING:
            found = last
    return found


@function
def best_ranks(row: Pointer, size: int, maxima: Pointer, k: int, ranks: Pointer) -> int:
    """Write the ranks of the `k` best tokens above -inf, best first, and return how many."""
    clear_heap(ranks, k)
    for start in range(0, size, BLOCK):
        if maxima[start // BLOCK] > logit_of(ranks[0]):
            offer_logits(ranks, k, row + start, min(BLOCK, size - start), start)
    return sort_heap(ranks, k)


@function
def write_candidates(heap: Pointer, k: int, values: Pointer, ids: Pointer) -> None:
    found = sort_heap(heap, k)
    for i in range(k):
        values[i] = logit_of(heap[i])
        ids[i] = token_of(heap[i]) if i < found else -1


class _TopKArgs(NamedTuple):
    logits: Pointer
    stride: int
    size: int
    values: Pointer
    ids: Pointer
    k: int


@entry_point
def _top_k(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    heap = stack(MAX_CANDIDATES, np.int64)
    clear_heap(heap, a.k)
    offer_logits(heap, a.k, a.logits + row * a.stride, a.size, 0)
    write_candidates(heap, a.k, a.values + row * a.k, a.ids + row * a.k)


def top_k(logits: Tensor, best: Candidates) -> Launch:
    arguments = _TopKArgs(
        logits=logits,
        stride=logits.stride(0),
        size=logits.shape[1],
        values=best.values,
        ids=best.ids,
        k=best.ids.shape[1],
    )
    return Launch(_top_k, len(logits), arguments)
