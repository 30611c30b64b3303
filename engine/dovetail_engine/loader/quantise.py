"""Quantises float weights to Q8_0 as they are loaded."""

import math

import torch
from torch import Tensor

from dovetail_engine.layers.linear_methods import BlockMethod, FloatMethod, Matrix
from dovetail_engine.loader.gguf.weights import GGUFWeights
from dovetail_engine.loader.safetensors import Safetensors
from dovetail_kernels.quantised import SCHEMES, Quantised

_Q8_0 = SCHEMES["Q8_0"]
_SLICE_BLOCKS = 1 << 13  # What is made from a slice stays in the cache.
_UNDER_HALF = torch.tensor(0.5 - 2**-25)


def to_q8_0(matrix: Tensor) -> Quantised:
    """Bit for bit what llama.cpp makes: `code = round(weight * (1 / scale))`, all in fp32."""
    blocks = matrix.reshape(-1, _Q8_0.block)
    codes = torch.empty(blocks.shape, dtype=torch.int8)
    scales = torch.empty(len(blocks), 1, dtype=torch.float16)
    for first in range(0, len(blocks), _SLICE_BLOCKS):
        part = slice(first, first + _SLICE_BLOCKS)
        weights = blocks[part].float()
        scales[part] = scale = weights.abs().amax(1, keepdim=True) / 127
        scaled = weights * scale.reciprocal().nan_to_num_(posinf=0)
        # The copy truncates, so halves round away from zero as in C, and not to even as in torch.
        codes[part] = scaled.add_(_UNDER_HALF.copysign(scaled))
    return Quantised(_Q8_0, codes.view(matrix.shape), scales.view(len(matrix), -1))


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

    def take_matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return _quantised(self._source.take_matrix(name, rows, columns))

    def take_stack(
        self, name: str, count: int, rows: int, columns: int, transposed: bool = False
    ) -> list[Matrix]:
        return [*map(_quantised, self._source.take_stack(name, count, rows, columns, transposed))]

    def discard(self, *prefixes: str) -> None:
        self._source.discard(*prefixes)

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        weights = sum(map(math.prod, filter(_divides, self._source.float_shapes(prefix))))
        saved = weights * dtype.itemsize - weights // _Q8_0.block * _Q8_0.block_bytes
        return self._source.bytes_of(prefix, dtype) - saved

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        self._source.check_all_taken(ignored)
