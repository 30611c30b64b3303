"""Inputs and comparisons that suit whichever back end is under test."""

import torch

from dovetail_kernels.interface.sampling import DrawSettings
from dovetail_kernels.quantised import Scheme
from dovetail_kernels.reference.linear import round_inputs, round_to_fp8

FP32_ERROR = 4e-6
"""What fp32 arithmetic may lose in a whole operation, on values of the order of one."""


def roundoff(dtype):
    """The largest relative error of one rounding: 2⁻⁸ for bf16 and 2⁻¹¹ for fp16."""
    return torch.finfo(dtype).eps / 2


def in_fp8(kernels, x, stored):
    is_fp8 = isinstance(stored, Scheme) and stored.code == "e4m3"
    return is_fp8 and kernels.fp8_products and x.itemsize == 2


def fp8_core_error(kernels, x, stored):
    """Inside a group, Hopper's FP8 sums keep only 13 bits."""
    return 2e-3 if x.is_cuda and in_fp8(kernels, x, stored) else 0.0


def cublas_error(out):
    """cuBLAS may split a sum, and round each part to the output's type."""
    return 2 * roundoff(out.dtype) if out.is_cuda else 0.0


def activations(kernels, dtype, *shape):
    return torch.randn(shape).to(kernels.device, kernels.runtime.activation_dtype(dtype))


def multiplied(kernels, x, stored):
    """The rows as this back end multiplies them by a matrix of the type or scheme `stored`."""
    if in_fp8(kernels, x, stored):
        return round_to_fp8(x.cpu(), stored.group)
    return round_inputs(x.cpu(), stored) if kernels.precision == "fast" else x.cpu().double()


def rounds_attention(kernels, dtype, head_dim):
    """Whether the reference's attention must be `rounded`. The bf16 tile takes values in pairs."""
    return kernels.precision == "fast" and dtype == torch.bfloat16 and head_dim % 2 == 0


def blank(like, *shape):
    return like.new_full(shape, torch.nan)


def assert_matches(actual, expected, inner_error=0.0):
    """Allow one rounding to `actual`'s type, and the error of the arithmetic before it.

    `inner_error` is for an operation that also rounds to a 16-bit type on the way.
    """
    error = FP32_ERROR + inner_error
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu(), rtol=roundoff(actual.dtype) + error, atol=error
    )


def assert_matches_but_for_ties(actual, expected, share=0.05):
    """For a reference that rounds to bf16 on the way, where a near tie may go either way.

    At most `share` of the values may miss the limit of `assert_matches`, by one rounding.
    """
    assert_matches(actual, expected, roundoff(torch.bfloat16))
    rtol = roundoff(actual.dtype) + FP32_ERROR
    close = torch.isclose(actual.cpu().double(), expected.cpu(), rtol=rtol, atol=FP32_ERROR)
    assert close.double().mean() >= 1 - share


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
    return kernels.sampling.sample(on_device, settings(len(logits), kernels.device, **given)).cpu()
