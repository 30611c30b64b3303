"""Routes rows to experts, sorts their copies by expert, and adds the copies up again.

Nothing is read on the host and nothing is atomic, so a step can be captured and keeps its bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.composed.experts import Routing

_BLOCK = 1024


@triton.jit
def _route(
    logits: tl.tensor,
    positions: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, BLOCK)
    values = tl.load(logits + row * COUNT + ids, ids < COUNT, -float("inf"))
    values = tl.where(values == values, values, -float("inf"))
    left = ids < COUNT
    for _ in range(TOP_K):
        best = tl.max(tl.where(left, values, -float("inf")))
        left &= ids != tl.min(tl.where(left & (values == best), ids, BLOCK))
    chosen = (ids < COUNT) & ~left
    masses = tl.exp(values - tl.max(values))
    shares = masses / tl.sum(tl.where(chosen, masses, 0.0) if RENORMALISE else masses)
    if scales is not None:
        shares *= tl.load(scales + ids, ids < COUNT, 0.0)
    real = tl.load(positions + row) >= 0
    slots = row * TOP_K + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(experts + slots, tl.where(real, ids, -1), chosen)
    tl.store(weights + slots, tl.where(real, shares, 0.0), chosen)


@triton.jit(do_not_specialize=["copies"])
def _sort_copies(
    experts: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    adapters: tl.tensor,
    lora_entries: tl.tensor,
    copies: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each expert. One more gives the total, and marks the padding."""
    expert = tl.program_id(0)
    last = tl.program_id(0) == tl.num_programs(0) - 1
    place = 0
    for first in range(0, copies, BLOCK):
        some = first + tl.arange(0, BLOCK)
        ids = tl.load(experts + some, some < copies, -1)
        place += tl.sum(((ids >= 0) & (ids < expert)).to(tl.int32))
    tl.store(starts + expert, place)
    for first in range(0, copies, BLOCK):
        some = first + tl.arange(0, BLOCK)
        own = tl.load(experts + some, some < copies, -2) == tl.where(last, -1, expert)
        ranks = tl.cumsum(own.to(tl.int32), 0)
        tl.store(places + some, tl.where(last, -1, place + ranks - 1), own)
        if adapters is not None:
            slots = tl.load(adapters + some // TOP_K, own, -1)
            entries = tl.where(slots < 0, -1, slots * (tl.num_programs(0) - 1) + expert)
            tl.store(lora_entries + place + ranks - 1, entries, own & ~last)
        place += tl.max(ranks)


def route(
    logits: Tensor,
    positions: Tensor,
    renormalise: bool,
    out: Routing,
    scales: Tensor | None,
    adapters: Tensor | None,
) -> None:
    rows, count = logits.shape
    top_k = out.experts.shape[1]
    constants = count, top_k, renormalise, triton.next_power_of_2(count)
    _route[(rows,)](logits, positions, out.experts, out.weights, scales, *constants, num_warps=1)
    _sort_copies[(count + 1,)](
        out.experts, out.places, out.starts, adapters, out.lora_entries, rows * top_k, top_k, _BLOCK
    )


@triton.jit
def _permute(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH)
    for slot in tl.static_range(TOP_K):
        place = tl.load(places + row * TOP_K + slot).to(tl.int64)
        tl.store(out + place * WIDTH + columns, values, (columns < WIDTH) & (place >= 0))


def permute(x: Tensor, routing: Routing, out: Tensor) -> None:
    rows, width = x.shape
    top_k = routing.places.shape[1]
    _permute[(rows, triton.cdiv(width, _BLOCK))](x, routing.places, out, top_k, width, _BLOCK)


@triton.jit
def _combine(
    x: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(TOP_K):
        place = tl.load(places + row * TOP_K + slot).to(tl.int64)
        values = tl.load(x + place * WIDTH + columns, (columns < WIDTH) & (place >= 0), 0.0)
        sums += values.to(tl.float32) * tl.load(weights + row * TOP_K + slot)
    tl.store(out + row * WIDTH + columns, sums.to(out.dtype.element_ty), columns < WIDTH)


def combine(x: Tensor, routing: Routing, out: Tensor) -> None:
    rows, width = out.shape
    top_k = routing.places.shape[1]
    grid = rows, triton.cdiv(width, _BLOCK)
    _combine[grid](x, routing.places, routing.weights, out, top_k, width, _BLOCK)
