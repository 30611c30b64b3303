"""Linear layers.

Float weights go to cuBLAS. Quantised weights use a fused kernel for up to `FUSED_ROWS` rows. For
more rows they are dequantised in slices, which go to cuBLAS.
"""

import torch
from torch import Tensor

from dovetail_kernels.gpu.gemm import quantised
from dovetail_kernels.interface import Weight

FUSED_ROWS = 64
_WIDENED_BYTES = 32 << 20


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


def linear(x: Tensor, weight: Weight, out: Tensor) -> None:
    if weight.scheme is None:
        _multiply(x, weight.data, weight.bias, out)
    elif len(x) <= FUSED_ROWS:
        quantised.linear(x, weight, out)
    else:
        # Slices start on 64 columns, which keeps cuBLAS on its aligned kernels.
        step = max(_WIDENED_BYTES // x[0].nbytes // 64, 1) * 64
        scratch = x.new_empty(min(step, weight.out_features), weight.in_features)
        for first in range(0, weight.out_features, step):
            part = slice(first, first + step)
            widened = scratch[: weight.out_features - first]
            quantised.widen(weight.data[part], weight.scheme, None, widened)
            _multiply(x, widened, None if weight.bias is None else weight.bias[part], out[:, part])
