"""Makes Triton's interpreter compute in bf16 as a GPU does.

The interpreter stores bf16 values as 16-bit integers. Unpatched, `tl.dot` multiplies those
integers, and a cast from fp32 truncates. Other arithmetic on bf16 stays wrong, but the kernels
widen to fp32 before any.
"""

import numpy as np
import torch


def patch_interpreter(monkeypatch):
    """Widen bf16 before a dot product, and round to the nearest even in a cast to bf16."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_impl(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(np.array(widened(source).data)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def create_dot(self, a, b, *rest):
        return dot(self, widened(a), widened(b), *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
