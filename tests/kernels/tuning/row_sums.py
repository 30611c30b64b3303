"""A small problem whose tiles can go wrong in each of the ways that real ones can."""

import math
import weakref

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from dovetail_kernels.gpu.tuning.tiles import Tile

K = 4
PLAIN = Tile(4, 1, 1, 1, 1, plain=True)
SMALL = Tile(2, 1, 1, 1, 4)
MEDIUM = Tile(8, 1, 1, 1, 4)
LARGE = Tile(16, 1, 1, 1, 4)
OTHER = Tile(32, 1, 1, 1, 4)
REORDERED = Tile(8, 1, 2, 1, 4)
"""It adds the columns in pairs, which rounds differently."""
UNCOMPILABLE = Tile(3, 1, 1, 1, 4)


@triton.jit(do_not_specialize=["M"])
def _row_sums_kernel(
    x_ptr, out_ptr, M, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    acc = tl.zeros([BLOCK_M], tl.float32)
    for k in range(0, K, BLOCK_K):
        places = rows[:, None] * K + k + tl.arange(0, BLOCK_K)
        acc += tl.sum(tl.load(x_ptr + places, mask=rows[:, None] < M, other=0.0), 1)
    tl.store(out_ptr + rows, acc, mask=rows < M)


class RowSums:
    """`rows_written(tile, rows)` lets a test make a tile leave out some rows."""

    plain_tile = PLAIN

    def __init__(
        self,
        device,
        default_tiles=None,
        *,
        name="row sums",
        candidates=(SMALL, MEDIUM, LARGE, OTHER),
        most_stages=4,
        rows_written=lambda tile, rows: rows,
    ):
        self.name = name
        self.default_tiles = default_tiles or {4: SMALL, 24: MEDIUM, math.inf: LARGE}
        self.launches = []
        self.inputs = []
        """A weak reference to each sample."""
        self._device = device
        self._candidates = candidates
        self._most_stages = most_stages
        self._rows_written = rows_written

    def candidates(self, rows):
        return self._candidates

    def sample(self, rows):
        # In order, each row adds up to 1. In pairs, it adds up to 0.
        x = torch.tensor([2.0**25, 1, -(2.0**25), 1], device=self._device).repeat(rows, 1)
        out = x.new_empty(rows)
        self.inputs.append(weakref.ref(x))

        def run(tile):
            self.launches.append((tile, rows))
            if tile.num_stages > self._most_stages:
                # As in Triton, the error is a local of the frame that raises it.
                error = OutOfResources(tile.num_stages, self._most_stages, "shared memory")
                raise error
            grid = (triton.cdiv(rows, tile.block_m),)
            _row_sums_kernel[grid](
                x, out, self._rows_written(tile, rows), K, tile.block_m, tile.block_k
            )
            return out

        return run
