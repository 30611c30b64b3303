"""Inputs and comparisons that suit whichever back end is under test."""

import torch

from dovetail_kernels.draw import DrawSettings

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def activations(kernels, dtype, *shape):
    return torch.randn(shape).to(kernels.device, kernels.activation_dtype(dtype))


def blank(like, *shape):
    return like.new_full(shape, torch.nan)


def assert_matches(actual, expected, precision=None):
    tolerance = TOLERANCE[precision or actual.dtype]
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu(), rtol=tolerance, atol=tolerance
    )


def settings(rows, device="cpu", **given):
    """Draw settings from scalars or lists, with every filter off and row r seeded with r."""
    floats = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0}
    integers = {"top_k": 0, "seed": range(rows), "counter": 0}
    return DrawSettings(
        **{
            name: torch.tensor(given.get(name, default), dtype=dtype, device=device)
            .expand(rows)
            .contiguous()
            for defaults, dtype in [(floats, torch.float64), (integers, torch.int64)]
            for name, default in defaults.items()
        }
    )


def draw(kernels, logits, **given):
    on_device = logits.to(kernels.device)
    return kernels.sample(on_device, settings(len(logits), kernels.device, **given)).cpu()
