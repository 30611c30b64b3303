"""The online softmax of attention. A query's tally is its state, and then its weighted sums."""

import numpy as np

from dovetail_kernels.cpu.attention.paging import PAGE
from dovetail_kernels.cpu.linear.bf16 import addend, store_inputs
from dovetail_kernels.cpu.runtime.native import Pointer, function, inline, present
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    count_from,
    exp,
    fma,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where,
)

STATE = WIDTH
"""The floats before a tally's sums. They begin with the largest score and the total weight."""

_LOWEST = float(np.finfo(np.float32).min)


@inline
def clear(tally: Pointer, dim: int) -> None:
    for i in range(0, STATE + dim, WIDTH):
        store(tally + i, WIDTH, splat(0.0))
    tally[0] = _LOWEST


@inline
def add_sink(tally: Pointer, sinks: Pointer, head: int) -> None:
    """Start a clear tally with a head's sink, if the layer has any."""
    if present(sinks):
        tally[0] = sinks[head]
        tally[1] = 1.0


@inline
def advance(
    pages: Pointer,
    scores: Pointer,
    width: int,
    seen: tuple[int, int],
    tally: Pointer,
    dim: int,
) -> None:
    """Turn one query's scores for a span into weights, zero outside `seen`.

    The tally is rescaled. The type of `pages` says how its tile takes the weights.
    """
    sums = tally + STATE
    low = max(seen[0], 0)
    high = max(seen[1], 0)
    peaks = splat(tally[0])
    for i in range(0, width, WIDTH):
        values = load(scores + i, WIDTH, 0.0)
        if i < low or i + WIDTH > high:
            index = count_from(i)
            values = where((index >= low) & (index < high), values, -np.inf)
            store(scores + i, WIDTH, values)
        peaks = maximum(values, peaks)
    peak = largest(peaks)
    mass = splat(0.0)
    for i in range(0, width, WIDTH):
        weights = exp(load(scores + i, WIDTH, 0.0) - peak)
        mass = mass + store_inputs(pages, scores + i // PAGE * PAGE, i % PAGE, weights)
    if peak > tally[0]:
        shrink = exp(splat(tally[0] - peak))
        for i in range(0, dim, WIDTH):
            store(sums + i, WIDTH, addend(pages, load(sums + i, WIDTH, 0.0) * shrink))
        tally[0] = peak
        tally[1] *= largest(shrink)
    tally[1] += total(mass)


@function
def merge(tally: Pointer, other: Pointer, dim: int) -> None:
    """Add another tally to this one. An empty one changes no bit, on either side."""
    peak = max(tally[0], other[0])
    ours = exp(splat(tally[0] - peak))
    theirs = exp(splat(other[0] - peak))
    for i in range(0, STATE + dim, WIDTH):
        store(
            tally + i,
            WIDTH,
            fma(load(tally + i, WIDTH, 0.0), ours, load(other + i, WIDTH, 0.0) * theirs),
        )
    tally[0] = peak


@inline
def finish(tally: Pointer, dim: int, out: Pointer) -> None:
    for i in range(0, dim, WIDTH):
        store(out + i, dim - i, load(tally + (STATE + i), WIDTH, 0.0) / tally[1])
