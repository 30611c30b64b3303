"""The grouped matmul: rows that are sorted by expert, each times its expert's matrix.

The grid has the most tiles that any routing of the rows can need, so a graph serves every routing.
A program finds its expert from the counts on the device, and those left over return at once.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.linear.dispatch import INVARIANT_TILE, FirstProducts
from dovetail_kernels.gpu.linear.matmul import Tile, add_products
from dovetail_kernels.gpu.linear.quantised import constants
from dovetail_kernels.gpu.linear.weight import TritonWeight

_TILES = {8: Tile(rows=16, columns=64, step_bytes=256, warps=4), math.inf: INVARIANT_TILE}
"""Each is under the most rows that an average expert has when it is chosen."""


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    stack: tl.tensor,
    stride: int,
    biases: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    size: int,
    EXPERTS: tl.constexpr,
    IDS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> None:
    # Columns vary fastest, so that one expert's tiles run together and share its weights in L2.
    strips = tl.cdiv(size, COLUMNS)
    tile = tl.program_id(0) // strips
    strip = tl.program_id(0) % strips
    ids = tl.arange(0, IDS)
    counts = tl.load(starts + ids + 1, ids < EXPERTS, 0) - tl.load(starts + ids, ids < EXPERTS, 0)
    tiles = tl.cdiv(counts, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.load(starts + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
    rows = (first + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    columns = (strip * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    has_row = rows < tl.load(starts + expert + 1)
    has_column = columns < size
    sums = add_products(
        tl.zeros([COLUMNS, ROWS], tl.float32),
        x + rows * DEPTH,
        has_row,
        stack + (expert * size + columns) * stride,
        has_column,
        0,
        DEPTH,
        DEPTH,
        STEP,
        BITS,
        GROUP,
        BLOCK,
        CODE,
        SCALE_BYTES,
    )
    if biases is not None:
        sums += tl.load(biases + expert * size + columns, has_column, 0.0).to(tl.float32)
    tl.store(out + rows * out_stride + columns, sums.to(out.dtype.element_ty), has_row & has_column)


def grouped_matmul(x: Tensor, stack: TritonWeight, starts: Tensor, out: Tensor, tile: Tile) -> None:
    copies, size = out.shape
    experts = stack.data.shape[0]
    used = min(copies, experts)
    tiles = used + (copies - used) // tile.rows
    _grouped_matmul[(tiles * triton.cdiv(size, tile.columns),)](
        *(x, stack.data, stack.data.stride(1), stack.bias, starts, out, out.stride(0), size),
        EXPERTS=experts,
        IDS=triton.next_power_of_2(experts),
        DEPTH=stack.in_features,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step_bytes // x.itemsize,
        **constants(stack.scheme),
        num_warps=tile.warps,
        num_stages=3 if stack.scheme else 4,
    )


class GroupedDispatch:
    def __init__(self, batch_invariant: bool) -> None:
        self._tiles = {math.inf: INVARIANT_TILE} if batch_invariant else _TILES
        self._first = FirstProducts()

    def matmul(self, x: Tensor, stack: TritonWeight, starts: Tensor, out: Tensor) -> None:
        if len(self._tiles) > 1 and self._first.is_new(x, stack, out):
            for tile in self._tiles.values():
                grouped_matmul(x, stack, starts, out, tile)
        rows = x.shape[0] / stack.data.shape[0]
        tile = next(tile for most, tile in self._tiles.items() if rows <= most)
        grouped_matmul(x, stack, starts, out, tile)
