"""The back ends under test. Triton runs on a GPU if there is one, and else in its interpreter."""

import pytest
import torch

from tests import triton_hazards

ON_GPU = torch.cuda.is_available()
NAMES = ["numba", "triton"]
_ALL_DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# On a GPU fp32 is left out, for the sake of time.
DTYPES = {
    "numba": _ALL_DTYPES,
    "triton": [torch.bfloat16, torch.float16] if ON_GPU else _ALL_DTYPES,
}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def select(backend, monkeypatch):
    """The device whose tensors go to this back end."""
    on_gpu = backend == "triton" and ON_GPU
    monkeypatch.setenv("DOVETAIL_KERNELS", "numba" if on_gpu else backend)
    if backend == "triton" and not on_gpu:
        from dovetail_kernels.gpu.interpreter import emulate_gpu

        emulate_gpu()
        triton_hazards.patch_interpreter(monkeypatch)
    return "cuda" if on_gpu else "cpu"
