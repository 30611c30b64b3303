"""A tile's patches, in the order in which a tower takes them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dovetail_engine.layers.rope import Rope
from dovetail_engine.protocol.images import Grid


@dataclass(frozen=True)
class Normalisation:
    """`(value * rescale - mean) / std`, for each channel."""

    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, values: np.ndarray) -> np.ndarray:
        """The fp32 values of rows of uint8, in which the three channels take turns."""
        rescaled = (np.arange(256) * self.rescale).astype(np.float32)
        mean = np.array(self.mean, np.float32)[:, None]
        std = np.array(self.std, np.float32)[:, None]
        levels = (rescaled - mean) / std
        channels = np.arange(values.shape[1], dtype=np.uint16) % 3
        return levels.take(values + 256 * channels)


class Patches(NamedTuple):
    """The patches of each token are adjacent, and the tokens go row by row.

    Attention does not depend on that order, and it lets a token be made from a view of its rows.
    """

    values: np.ndarray
    """uint8 `[patches, side * side * 3]`, by row, column and channel."""
    rows: np.ndarray
    """Each patch's row in `grid`."""
    columns: np.ndarray
    grid: Grid
    """The whole tile, in patches."""

    @classmethod
    def cut(cls, pixels: np.ndarray, side: int, merge: int) -> Self:
        """A token has `merge` by `merge` patches. Pixels past the last whole token are dropped."""
        token_rows = pixels.shape[0] // (side * merge)
        token_columns = pixels.shape[1] // (side * merge)
        grid = Grid(token_rows * merge, token_columns * merge)
        used = pixels[: grid.rows * side, : grid.columns * side]
        split = used.reshape(token_rows, merge, side, token_columns, merge, side * 3)
        values = split.transpose(0, 3, 1, 4, 2, 5).reshape(grid.tokens, -1)
        places = np.arange(grid.tokens, dtype=np.int32)
        squares = places.reshape(token_rows, merge, token_columns, merge).transpose(0, 2, 1, 3)
        rows, columns = np.divmod(squares.ravel(), np.int32(grid.columns))
        return cls(values, rows, columns, grid)

    def some(self, chosen: slice) -> "Patches":
        return Patches(self.values[chosen], self.rows[chosen], self.columns[chosen], self.grid)


def axial_angles(first: np.ndarray, second: np.ndarray, theta: float, head_dim: int) -> np.ndarray:
    """A rope table with a row for each patch. Each coordinate turns half of the pairs."""
    positions = int(max(first.max(), second.max())) + 1
    cosines, sines = np.hsplit(Rope(theta).table(positions, head_dim // 2).numpy(), 2)
    return np.hstack([cosines[first], cosines[second], sines[first], sines[second]])
