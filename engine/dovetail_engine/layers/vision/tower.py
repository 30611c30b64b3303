"""What every vision tower is: an embedding of patches, a stack of blocks, and a projection."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN
from dovetail_engine.layers.vision.patches import Normalisation, Patches
from dovetail_kernels.interface.attention import Heads
from dovetail_kernels.interface.linear import Weight


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    hidden_size: int
    intermediate_size: int = 0
    heads: Heads | None = None
    """A tower with no blocks has none."""
    norm_eps: float
    norm_offset: float = 0.0
    patch_size: int
    merge_size: int
    """A token is made of a square of so many patches a side."""
    out_size: int
    """The text model's hidden size."""
    normalisation: Normalisation

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2


class TowerBlock(Module, ABC):
    """A block runs in two halves, so that a tile can go through it a few rows at a time.

    Every row of the tile must have been through `cache_rows` before any is finished.
    """

    @abstractmethod
    def cache_rows(
        self,
        context: ForwardContext,
        x: Tensor,
        qkv: Tensor,
        cache: LayerCache,
        angles: Tensor | None,
    ) -> None:
        """Leave the rows' queries in `qkv`, and their keys and values in the cache."""

    @abstractmethod
    def finish(self, context: ForwardContext, x: Tensor, qkv: Tensor, cache: LayerCache) -> None:
        """Add the attention and the MLP to `x`."""


class Tower(Module, ABC):
    config: TowerConfig
    blocks: Sequence[TowerBlock] = ()

    def children(self) -> Iterator[Module]:
        yield from super().children()
        yield from self.blocks

    def angles(self, patches: Patches) -> np.ndarray | None:
        """The rope table of a whole tile, if the blocks have a rope."""
        return None

    @abstractmethod
    def embed(self, context: ForwardContext, patches: Patches, x: Tensor) -> None:
        """Write the input of the first block."""

    @abstractmethod
    def project(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        """Turn the last block's rows into tokens. `context` has a row for each token."""

    def _pixels(self, context: ForwardContext, values: np.ndarray) -> Tensor:
        return context.upload_rows(self.config.normalisation.apply(values))

    def _average(self, context: ForwardContext, x: Tensor) -> Tensor:
        """The mean of each token's patches."""
        count = self.config.patches_per_token
        spans = np.full((len(x) // count, 2), count, np.int32)
        spans[:, 0] = np.arange(0, len(x), count)
        pooled = context.buffer("pooled", x.shape[1])
        (uploaded,) = context.kernels.runtime.upload([spans])
        context.kernels.rowwise.pool(x, uploaded, pooled)
        return pooled


def add_table_rows(context: ForwardContext, table: Weight, places: np.ndarray, x: Tensor) -> None:
    """`x += table[places]`."""
    kernels = context.kernels
    rows = context.buffer(HIDDEN, x.shape[1])
    (indices,) = kernels.runtime.upload([places])
    kernels.linear.embed(indices, table, rows)
    kernels.rowwise.scale(x, 1.0, rows)
