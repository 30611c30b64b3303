"""Makes Triton's interpreter compute in bf16 as a GPU does.

The interpreter stores bf16 values as 16-bit integers. Unpatched, `tl.dot` and the binary operators
work on those integers, and a cast from fp32 truncates. Reductions and functions of bf16 stay wrong,
but the kernels widen to fp32 before any.
"""

import numpy as np
import torch


def patch_interpreter(monkeypatch):
    """Widen bf16 before any product or operator, and round to the nearest even on the way back."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast = InterpreterBuilder.cast_impl
    binary = InterpreterBuilder.binary_op

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_impl(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(np.array(widened(source).data)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def create_dot(self, a, b, sums, *_):
        # On some processors BLAS sums a result in an order that depends on its place in the tile,
        # which a tensor core does not. einsum has one order, and in fp64 its products are exact.
        left, right = (widened(x).data.astype(np.float64, order="C") for x in (a, b))
        products = np.einsum("...ik,...kj->...ij", left, right).astype(sums.data.dtype)
        return TensorHandle(products + sums.data, sums.dtype.scalar)

    def binary_op(self, a, b, *rest):
        result = binary(self, widened(a), widened(b), *rest)
        narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return cast_impl(self, result, tl.bfloat16) if narrow else result

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
