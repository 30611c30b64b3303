"""Weights: how they are packed, and how they are multiplied."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dovetail_kernels.quantised import Quantised


@dataclass(frozen=True)
class Weight:
    """An `[out_features, in_features]` matrix and its bias, or a stack of one for each expert.

    Each back end has a subclass that holds its own layout, which nothing outside it can read.
    """

    out_features: int
    in_features: int


class LinearKernels(Protocol):
    def pack(self, matrix: Tensor | Quantised, bias: Tensor | None = None) -> Weight:
        """Copy an `[out_features, in_features]` matrix to the device."""

    def part_of(self, weight: Weight, whole_rows: int) -> Weight:
        """The same memory, as some of the rows of a matrix that has `whole_rows`.

        They are summed in the order of the whole matrix, so they give its bits.
        """

    def pack_stack(
        self, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> Weight:
        """`pack` a matrix for each expert, of one shape and format. `biases` has a row for each."""

    def overwrite(
        self, weight: Weight, matrix: Tensor | Quantised, bias: Tensor | None = None
    ) -> None:
        """Replace the values of a packed matrix in place, so that captures see the new ones.

        The arguments must have the shapes and the format of those that `pack` was given.
        """

    def overwrite_stack(
        self, weight: Weight, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> None:
        """`overwrite`, for what `pack_stack` gave."""

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        """`out[r] = table[ids[r]]`, for int32 ids."""

    def matmul(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        """`out = x @ weight.T + bias`.

        `out` may be fp32 whatever `x` is, and may be some of the columns of a wider tensor.
        """
