"""The order in which a strip of float panels is multiplied. A turn is so many rows of a panel."""

from dovetail_kernels.cpu.linear.bf16 import skip_inputs
from dovetail_kernels.cpu.linear.floats import HAS_DOUBLE_TILE, TILE_ROWS, each_moved, multiply
from dovetail_kernels.cpu.linear.panels import IN_ORDER, LOOK_AHEAD, PANEL, Strided
from dovetail_kernels.cpu.runtime.native import Pointer, function

_SHORT_TURN = 16
_TURN = 128
_LONG_TURN = 256
_LOOK_AHEAD_VALUES = LOOK_AHEAD // 2  # Most panels have two bytes to a value.

_PAIRED_FROM = 2 * TILE_ROWS if IN_ORDER else 4 * TILE_ROWS + 1

MANY_ROWS = 25
"""The inputs of so many no longer stay in the level 1 cache by themselves."""


@function
def _take_turns(
    rows: int,
    depth: int,
    first: tuple[Pointer, ...],
    size: int,
    groups: int,
    turn: int,
    inputs: Strided,
    totals: Strided,
) -> None:
    """Multiply by groups of panels, from the group `first` on. Each turn prefetches a later one."""
    stride = len(first) * size
    turns = (depth + turn - 1) // turn
    turn = ((depth + turns - 1) // turns + 3) // 4 * 4  # Equal turns prefetch just enough.
    for k in range(0, depth, turn):
        part = (skip_inputs(first[0], inputs[0], k), inputs[1])
        for index in range(groups):
            here = index * stride + k * PANEL
            if rows <= TILE_ROWS:
                upcoming = here + (turn * PANEL if groups > 1 else _LOOK_AHEAD_VALUES)
            elif index + 1 < groups:
                upcoming = here + stride
            else:
                upcoming = (k + turn) * PANEL if k + turn < depth else groups * stride
            own = (totals[0] + index * len(first) * PANEL, totals[1])
            length = min(turn, depth - k)
            fetched = each_moved(first, upcoming)
            multiply(rows, length, each_moved(first, here), part, own, own, fetched)


def multiply_floats(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    """`linear.project`, for float panels.

    With many rows all the panels take turns, and share their inputs in the cache. With few rows
    only memory's speed counts, and `IN_ORDER` says which way of reading is the faster.
    """
    alone = IN_ORDER and rows < MANY_ROWS
    paired = count // 2 * 2 if HAS_DOUBLE_TILE and rows >= _PAIRED_FROM else 0
    together = 2 if alone else max(paired, 2)
    for index in range(0, paired, together):
        pair = (panels + index * size, panels + (index + 1) * size)
        own = (totals[0] + index * PANEL, totals[1])
        _take_turns(rows, depth, pair, size, together // 2, _TURN, inputs, own)
    together = 1 if alone else max(count - paired, 1)
    turn = _TURN if alone else _SHORT_TURN if rows <= TILE_ROWS else _LONG_TURN
    for index in range(paired, count, together):
        own = (totals[0] + index * PANEL, totals[1])
        _take_turns(rows, depth, (panels + index * size,), size, together, turn, inputs, own)
