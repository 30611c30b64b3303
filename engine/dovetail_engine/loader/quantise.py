"""Quantises float weights to Q8_0 as they are loaded."""

import math

import torch
from torch import Tensor

from dovetail_engine.layers.linear_methods import BlockMethod, FloatMethod, Matrix
from dovetail_engine.loader.gguf.weights import GGUFWeights
from dovetail_engine.loader.safetensors import Safetensors
from dovetail_kernels.quantised import SCHEMES, to_q8_0

_Q8_0 = SCHEMES["Q8_0"]


def _divides(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] % _Q8_0.block == 0


def _quantised(matrix: Matrix) -> Matrix:
    if matrix.method == FloatMethod() and _divides(matrix.data.shape):
        return Matrix(BlockMethod(_Q8_0), to_q8_0(matrix.data))
    return matrix


class Q8Source:
    """A source whose float matrices come as Q8_0, if their rows divide into its blocks."""

    def __init__(self, source: Safetensors | GGUFWeights) -> None:
        self._source = source

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def take(self, name: str, *shape: int) -> Tensor:
        return self._source.take(name, *shape)

    def take_matrix(
        self, name: str, rows: int, columns: int, selected: Tensor | None = None
    ) -> Matrix:
        return _quantised(self._source.take_matrix(name, rows, columns, selected))

    def take_stack(
        self,
        name: str,
        count: int,
        rows: int,
        columns: int,
        transposed: bool = False,
        selected: Tensor | None = None,
    ) -> list[Matrix]:
        stack = self._source.take_stack(name, count, rows, columns, transposed, selected)
        return [*map(_quantised, stack)]

    def discard(self, *prefixes: str) -> None:
        self._source.discard(*prefixes)

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        weights = sum(map(math.prod, filter(_divides, self._source.float_shapes(prefix))))
        saved = weights * dtype.itemsize - weights // _Q8_0.block * _Q8_0.block_bytes
        return self._source.bytes_of(prefix, dtype) - saved

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        self._source.check_all_taken(ignored)
