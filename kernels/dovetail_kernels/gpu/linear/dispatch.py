"""Linear layers: which kernel multiplies, by fixed rules on the weight's format and the row count.

Float weights go to cuBLAS. Quantised weights go to the Triton matmul, which dequantises them in
registers, for up to `FUSED_ROWS` rows. For more they are dequantised in slices, which go to cuBLAS.
With `batch_invariant`, every product goes to the Triton matmul, with one shape of tile.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import triton
from torch import Tensor

from dovetail_kernels.gpu.linear import quantised
from dovetail_kernels.gpu.linear.matmul import Tile, matmul
from dovetail_kernels.gpu.linear.weight import TritonWeight

FUSED_ROWS = 512
_WIDENED_BYTES = 32 << 20

_Paths = dict[float, Callable[[Tensor, TritonWeight, Tensor], None]]
"""Ways to multiply, each under the most rows that it is chosen for. Each can take any number."""


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if out.dtype == x.dtype and bias is not None:
        torch.addmm(bias.to(x.dtype), x, matrix.T, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, matrix.T, out=out)
    else:
        if x.is_cuda:
            torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)
        else:  # torch widens a product's result on CUDA only.
            torch.mm(x.float(), matrix.T.float(), out=out)
        if bias is not None:
            out += bias


def _cublas(x: Tensor, weight: TritonWeight, out: Tensor) -> None:
    _multiply(x, weight.data, weight.bias, out)


def _widened(x: Tensor, weight: TritonWeight, out: Tensor) -> None:
    assert weight.scheme is not None
    # Slices start on 64 columns, which keeps cuBLAS on its aligned kernels.
    step = max(_WIDENED_BYTES // x[0].nbytes // 64, 1) * 64
    scratch = x.new_empty(min(step, weight.out_features), weight.in_features)
    for first in range(0, weight.out_features, step):
        part = slice(first, first + step)
        widened = scratch[: weight.out_features - first]
        quantised.widen(weight.data[part], weight.scheme, None, widened)
        _multiply(x, widened, None if weight.bias is None else weight.bias[part], out[:, part])


_FLOAT: _Paths = {math.inf: _cublas}
_QUANTISED: _Paths = {
    16: partial(matmul, tile=Tile(rows=16, columns=64, step_bytes=256, warps=4)),
    64: partial(matmul, tile=Tile(rows=64, columns=64, step_bytes=256, warps=4)),
    FUSED_ROWS: partial(matmul, tile=Tile(rows=128, columns=128, step_bytes=128, warps=8)),
    math.inf: _widened,
}
# Another shape of tile could get another tensor-core instruction, which may round differently.
INVARIANT_TILE = Tile(rows=64, columns=128, step_bytes=128, warps=8)
_INVARIANT: _Paths = {
    128: partial(matmul, tile=INVARIANT_TILE),
    math.inf: partial(matmul, tile=INVARIANT_TILE._replace(split=False)),
}


def linear_marked(x: Tensor, weight: TritonWeight, marks: Tensor, out: Tensor) -> None:
    """The marked columns get the bits that they have under `batch_invariant`."""
    matmul(x, weight, out, INVARIANT_TILE._replace(split=False), marks)


class FirstProducts:
    """A layer's first product compiles its kernels for every row count, so any warm-up will do."""

    def __init__(self) -> None:
        self._compiles = not triton.knobs.runtime.interpret
        self._compiled: set[tuple[object, ...]] = set()

    def is_new(self, x: Tensor, weight: TritonWeight, out: Tensor) -> bool:
        """Whether this is the first product of its kind, whose kernels are yet to be compiled."""
        layer = weight.data.shape, weight.scheme, weight.bias is None
        key = *layer, x.dtype, out.dtype, out.stride(0), out.storage_offset()
        new = self._compiles and key not in self._compiled
        self._compiled.add(key)
        return new


class LinearDispatch:
    def __init__(self, batch_invariant: bool) -> None:
        self._float = _INVARIANT if batch_invariant else _FLOAT
        self._quantised = _INVARIANT if batch_invariant else _QUANTISED
        self._first = FirstProducts()

    def linear(self, x: Tensor, weight: TritonWeight, out: Tensor) -> None:
        paths = self._quantised if weight.scheme else self._float
        if len(paths) > 1 and self._first.is_new(x, weight, out):
            for path in paths.values():
                path(x[:1], weight, out[:1])
        rows = x.shape[0]
        next(path for most, path in paths.items() if rows <= most)(x, weight, out)
