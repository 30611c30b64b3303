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
from dovetail_kernels.gpu.linear.matmul import MatmulConfig, matmul
from dovetail_kernels.gpu.linear.weight import TritonWeight

FUSED_ROWS = 512
_DEQUANTISED_BYTES = 32 << 20

SMALL_CONFIG = MatmulConfig(block_m=16, block_n=64, block_k_bytes=256, num_warps=4)
_MEDIUM_CONFIG = MatmulConfig(block_m=64, block_n=64, block_k_bytes=256, num_warps=4)
_LARGE_CONFIG = MatmulConfig(block_m=128, block_n=128, block_k_bytes=128, num_warps=8)
# Another shape of tile could get another tensor-core instruction, which may round differently.
INVARIANT_CONFIG = MatmulConfig(block_m=64, block_n=128, block_k_bytes=128, num_warps=8)
_UNSPLIT_CONFIG = INVARIANT_CONFIG._replace(split_k=False)


def _torch_linear(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if out.dtype == x.dtype and bias is not None:
        torch.addmm(bias.to(x.dtype), x, matrix.T, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, matrix.T, out=out)
    else:
        if x.is_cuda:
            torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)
        else:  # torch has `out_dtype` on CUDA only.
            torch.mm(x.float(), matrix.T.float(), out=out)
        if bias is not None:
            out += bias


def _cublas(x: Tensor, weight: TritonWeight, out: Tensor) -> None:
    _torch_linear(x, weight.data, weight.bias, out)


def _dequantise_then_cublas(x: Tensor, weight: TritonWeight, out: Tensor) -> None:
    assert weight.scheme is not None
    N = weight.out_features
    # Slices start on 64 columns, which keeps cuBLAS on its aligned kernels.
    slice_n = max(_DEQUANTISED_BYTES // x[0].nbytes // 64, 1) * 64
    scratch = x.new_empty(min(slice_n, N), weight.in_features)
    for start in range(0, N, slice_n):
        columns = slice(start, start + slice_n)
        matrix = scratch[: N - start]
        quantised.dequantise(weight.data[columns], weight.scheme, None, matrix)
        bias = None if weight.bias is None else weight.bias[columns]
        _torch_linear(x, matrix, bias, out[:, columns])


_Paths = dict[float, Callable[[Tensor, TritonWeight, Tensor], None]]
"""Ways to multiply, each under the most rows that it is chosen for. Each can take any number."""

_FLOAT_PATHS: _Paths = {math.inf: _cublas}
_QUANTISED_PATHS: _Paths = {
    16: partial(matmul, config=SMALL_CONFIG),
    64: partial(matmul, config=_MEDIUM_CONFIG),
    FUSED_ROWS: partial(matmul, config=_LARGE_CONFIG),
    math.inf: _dequantise_then_cublas,
}
_INVARIANT_PATHS: _Paths = {
    128: partial(matmul, config=INVARIANT_CONFIG),
    math.inf: partial(matmul, config=_UNSPLIT_CONFIG),
}


def linear_marked(x: Tensor, weight: TritonWeight, marks: Tensor, out: Tensor) -> None:
    """The marked columns get the bits that they have under `batch_invariant`."""
    matmul(x, weight, out, _UNSPLIT_CONFIG, marks)


class WarmupTracker:
    """A layer's first product compiles its kernels for every row count, so any warm-up will do."""

    def __init__(self) -> None:
        self._compiles = not triton.knobs.runtime.interpret
        self._seen: set[tuple[object, ...]] = set()

    def is_new(self, x: Tensor, weight: TritonWeight, out: Tensor) -> bool:
        """Whether this is the first product of its kind, whose kernels are yet to be compiled."""
        key = (
            weight.data.shape,
            weight.whole_rows,
            weight.scheme,
            weight.bias is None,
            x.dtype,
            out.dtype,
            out.stride(0),
            out.storage_offset(),
        )
        new = self._compiles and key not in self._seen
        self._seen.add(key)
        return new


class LinearDispatch:
    def __init__(self, batch_invariant: bool) -> None:
        self._float_paths = _INVARIANT_PATHS if batch_invariant else _FLOAT_PATHS
        self._quantised_paths = _INVARIANT_PATHS if batch_invariant else _QUANTISED_PATHS
        self._warmup = WarmupTracker()

    def linear(self, x: Tensor, weight: TritonWeight, out: Tensor) -> None:
        paths = self._quantised_paths if weight.scheme else self._float_paths
        if len(paths) > 1 and self._warmup.is_new(x, weight, out):
            for path in paths.values():
                path(x[:1], weight, out[:1])
        M = x.shape[0]
        path = next(path for max_m, path in paths.items() if max_m >= M)
        path(x, weight, out)
