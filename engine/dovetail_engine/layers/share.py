"""Which rows of each matrix a tensor-parallel rank holds.

Every matrix is split by its output rows, and the results are only ever gathered. So each value is
summed by one rank, in the order that a lone device uses.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dovetail_kernels.interface.runtime import Bounds

ALIGNMENT = 32
"""Where there are rows enough, a share starts on a multiple of this, as the kernels' tiles do."""


@dataclass(frozen=True)
class Share:
    rank: int
    size: int

    def bounds(self, total: int) -> Bounds:
        """Each rank's part of so many rows. They differ by `ALIGNMENT` at most."""
        unit = ALIGNMENT if total >= ALIGNMENT * self.size else 1
        units = -(-total // unit)
        return *(rank * units // self.size * unit for rank in range(self.size)), total

    def even_bounds(self, width: int) -> Bounds:
        """Those of parts that each have this width."""
        return tuple(range(0, (self.size + 1) * width, width))

    def rows(self, total: int) -> Tensor:
        """This rank's part of `bounds`."""
        return torch.arange(*self.bounds(total)[self.rank : self.rank + 2])

    def heads(self, count: int) -> Tensor:
        """This rank's heads. If there are fewer than ranks, neighbours hold the same one."""
        return self.rank * count // self.size + torch.arange(max(count // self.size, 1))


def deals_out(size: int, heads: int, shared_heads: int) -> bool:
    """Whether so many ranks can each have as many heads, with the ones that those share."""
    return heads % size == 0 and (shared_heads % size == 0 or size % shared_heads == 0)


def rows_of_heads(heads: Tensor, dim: int, first: int = 0) -> Tensor:
    """The rows of these heads, in a projection whose head 0 starts at the row `first`."""
    return first + (heads[:, None] * dim + torch.arange(dim)).flatten()
