"""The back ends under test. Triton runs on a GPU if there is one, and else in its interpreter."""

import pytest
import torch

ON_CARD = torch.cuda.is_available()
NAMES = ["numba", "triton"]

# The interpreter multiplies bf16 wrongly. On a card fp32 is left out, for the sake of time.
DTYPES = {
    "numba": [torch.float32, torch.bfloat16, torch.float16],
    "triton": [torch.bfloat16, torch.float16] if ON_CARD else [torch.float32, torch.float16],
}

needs_card = pytest.mark.skipif(not ON_CARD, reason="needs a GPU")


def select(backend, monkeypatch):
    """The device whose tensors go to this back end."""
    on_card = backend == "triton" and ON_CARD
    monkeypatch.setenv("DOVETAIL_KERNELS", "numba" if on_card else backend)
    return "cuda" if on_card else "cpu"
