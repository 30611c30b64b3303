"""Tiles, and the operations that choose among them by their row count."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Tile(NamedTuple):
    """One program's share of an operation."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: bool = False
    """Whether several programs share a sum, of which the last to finish adds up the parts."""
    plain: bool = False
    """Whether the kernel must leave out its inline assembly and its other short cuts."""

    def __str__(self) -> str:
        blocks = f"{self.block_m}x{self.block_n}x{self.block_k}"
        marks = " split" * self.split_k + " plain" * self.plain
        return f"{blocks} {self.num_warps}/{self.num_stages}{marks}"


TileTable = Mapping[float, Tile]
"""Each tile is under the most rows that it is chosen for. The keys ascend, and end in infinity."""

TileRunner = Callable[[Tile], Tensor]
"""Runs a tile on fixed inputs. After a tile's first run it only launches, so it can be captured.

It writes every element of its result, which the caller may overwrite.
"""


def tile_for(table: TileTable, rows: float) -> Tile:
    return next(tile for max_rows, tile in table.items() if rows <= max_rows)


class Problem(Protocol):
    """An operation on one shape and format, for any number of rows. Any tile takes any number."""

    @property
    def name(self) -> str:
        """Users see it. Problems with one name have the same compiled kernels and table."""

    @property
    def plain_tile(self) -> Tile:
        """The simplest form, whose bits every other tile must give."""

    @property
    def default_tiles(self) -> TileTable:
        """From published measurements."""

    def candidates(self, rows: int) -> Sequence[Tile]:
        """The tiles that are worth timing for this many rows. Some may not fit the chip."""

    def sample(self, rows: int) -> TileRunner:
        """Make random inputs, and scratch memory that no operation in progress is using."""
