"""Multiplying by compact panels, with `vdpbf16ps`. They are expanded in registers.

That takes integer units, which the dot products leave idle. The sums are those of `floats.py`.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear import compact
from dovetail_kernels.cpu.linear.bf16 import skip_inputs
from dovetail_kernels.cpu.linear.compact import CHUNK, DEPTH, GROUP_ROWS, VALUES, ChunkReader
from dovetail_kernels.cpu.linear.dots import in_registers
from dovetail_kernels.cpu.linear.floats import HAS_DOUBLE_TILE, emit_fence, multiply
from dovetail_kernels.cpu.linear.panels import LOOK_AHEAD, PANEL, Strided
from dovetail_kernels.cpu.linear.turns import MANY_ROWS
from dovetail_kernels.cpu.runtime import x86
from dovetail_kernels.cpu.runtime.native import (
    I32,
    I64,
    LANES,
    READ_ONCE,
    Pointer,
    Signed,
    each_case,
    emit_load,
    emit_prefetch,
    emit_row,
    function,
    stack,
)
from dovetail_kernels.cpu.runtime.simd import emit_splat

_ROWS = 12  # Their sums take 24 registers.
_AHEAD = LOOK_AHEAD // 2
_GROUP_WORDS = 3 * PANEL


def _emit_prefetches(b: Any, first: Any, pace: Any) -> None:
    """Up to three tiles move on by over a line, and fetch what no outer cache needs to keep."""
    with b.if_else(b.icmp_signed(">", pace, I64(PANEL))) as (few_tiles, many_tiles):
        with few_tiles:
            for line in range(3):
                emit_prefetch(b, b.gep(first, [I64(line * PANEL)]), READ_ONCE)
        with many_tiles:
            emit_prefetch(b, first)


def _emit_products(b: Any, halves: list[Any], inputs: Any, sums: list[Any]) -> None:
    """Add a pair of one row's inputs, times the two halves of a panel, to that row's sums."""
    x = emit_splat(b, inputs, LANES)
    for half, running in zip(halves, sums, strict=True):
        b.store(x86.vdpbf16ps(b, b.load(running), half, x), running)
    if HAS_DOUBLE_TILE:  # LLVM would load many inputs first, and spill them.
        emit_fence(b, *map(b.load, sums))


@intrinsic
def _tile(
    _: Any, rows: Any, groups: Any, chunk: Any, inputs: Any, totals: Any, ahead: Any, pace: Any
) -> Signed:
    """Add a chunk's products to the totals. The prefetches move on by `pace` for each group."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        for count in each_case(b, args[0], _ROWS):
            reader = ChunkReader(b, args[2])
            starts = [emit_row(b, args[3], row) for row in range(count)]
            with in_registers(b, args[4], count, 2) as kept, cgutils.for_range(b, args[1]) as group:
                _emit_prefetches(b, b.gep(args[5], [b.mul(group.index, args[6])]), args[6])
                lines = reader.next_group(group.index)
                for pair, halves in enumerate((lines[:2], lines[2:])):
                    place = b.add(b.mul(group.index, I64(2)), I64(pair))
                    for start, sums in zip(starts, kept, strict=True):
                        _emit_products(b, halves, emit_load(b, start, place, I32), sums)

    integer = types.int64
    return types.void(integer, integer, chunk, inputs, totals, ahead, integer), emit


@function
def _add_chunk(
    rows: int, length: int, chunk: Pointer, inputs: Strided, totals: Strided, upcoming: Pointer
) -> None:
    if compact.is_spilt(chunk) or length % GROUP_ROWS:
        values = stack(VALUES, np.uint16)
        compact.expand(chunk, length, values)
        pairs = (compact.as_pairs(chunk, values),)
        multiply(rows, length, pairs, inputs, totals, totals, (upcoming,))
        return
    groups = length // GROUP_ROWS
    tiles = (rows + _ROWS - 1) // _ROWS
    pace = (_GROUP_WORDS + tiles) // tiles
    least, longer = divmod(rows, tiles)
    row = 0
    for tile in range(tiles):
        count = least + (tile < longer)
        own = (totals[0] + row * totals[1], totals[1])
        part = (inputs[0] + row * inputs[1], inputs[1])
        _tile(count, groups, chunk, part, own, upcoming + tile * groups * pace, pace)
        row += count


def multiply_compact(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    """`linear.project`, for compact panels. With many rows they take turns, a chunk at a time."""
    together = 1 if rows < MANY_ROWS else count
    for first in range(0, count, together):
        for k in range(0, depth, DEPTH):
            part = (skip_inputs(panels, inputs[0], k), inputs[1])
            for index in range(first, first + together):
                here = index * size + k // DEPTH * CHUNK
                if together == 1:
                    upcoming = here + _AHEAD
                elif index + 1 < count:
                    upcoming = here + size
                else:
                    upcoming = (k // DEPTH + 1) * CHUNK if k + DEPTH < depth else count * size
                own = (totals[0] + index * PANEL, totals[1])
                length = min(DEPTH, depth - k)
                _add_chunk(rows, length, panels + here, part, own, panels + upcoming)
