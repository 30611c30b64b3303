"""A table with a row for each token. Ranks split it by vocabulary, as they do a tied head."""

from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_engine.layers.linear_methods import Matrix
from dovetail_engine.layers.module import ForwardContext
from dovetail_engine.layers.share import Share
from dovetail_engine.layers.weights import Projection, TensorSource, WeightLoader
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.runtime import Bounds


class TokenRows(NamedTuple):
    """The shape of an embedding or a head, and the share of its rows that a rank holds."""

    vocab_size: int
    width: int
    share: Share | None = None

    @property
    def bounds(self) -> Bounds | None:
        return self.share.bounds(self.vocab_size) if self.share else None

    def take(self, source: TensorSource, name: str) -> Matrix:
        selected = self.share.rows(self.vocab_size) if self.share else None
        return source.take_matrix(name, self.vocab_size, self.width, selected)

    def pack(self, loader: WeightLoader, matrix: Matrix) -> Weight:
        return loader.part_of(loader.pack([Projection(matrix)]), self.vocab_size)


class TokenTable(NamedTuple):
    weight: Weight
    bounds: Bounds | None

    def look_up(self, context: ForwardContext, out: Tensor) -> None:
        """The rows of the batch's tokens."""
        kernels = context.kernels
        if self.bounds is None:
            kernels.linear.embed(context.tokens, self.weight, out)
            return
        assert kernels.collectives is not None
        ids = context.buffer("local_ids", 1, torch.int32).view(-1)
        own = context.buffer("own_embedding", out.shape[1])
        kernels.collectives.local_ids(context.tokens, self.bounds, ids)
        kernels.linear.embed(ids, self.weight, own)
        kernels.collectives.gather_rows(own, context.tokens, self.bounds, out)
