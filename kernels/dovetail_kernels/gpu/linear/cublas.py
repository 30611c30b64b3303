"""Float products by cuBLAS, for `batch_invariant=False`. Their bits follow the row count."""

import torch
from torch import Tensor


def matmul(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> None:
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
