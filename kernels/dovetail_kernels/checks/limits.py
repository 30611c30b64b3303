"""The largest error that each kind of operation may have, as a share of `1 + |expected|`."""

import torch

from dovetail_kernels.checks.target import CheckTarget
from dovetail_kernels.quantised import Scheme

_FP32_ERROR = 4e-6  # What fp32 arithmetic may lose in a whole operation.
_INT16_ERROR = 3e-4  # What rounding a row of activations to 16-bit integers may lose.
_FP32_SCALE_ERROR = 3e-3  # Under an fp32 scale, the int8 tile's sums are off by under one unit.
_FP8_CORE_ERROR = 2e-3  # Inside a group, Hopper's FP8 sums keep only 13 bits.


def _roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding to a type."""
    return torch.finfo(dtype).eps / 2


def exact(_: CheckTarget) -> float:
    return 0.0


def fp32(_: CheckTarget) -> float:
    return _FP32_ERROR


def one_rounding(target: CheckTarget) -> float:
    """For an operation that computes in fp32 and rounds only its result."""
    return _FP32_ERROR + _roundoff(target.activation_dtype)


def product(target: CheckTarget) -> float:
    """cuBLAS may split a sum, and round each part as well as the result."""
    return one_rounding(target) * (2 if target.kernels.device.type == "cuda" else 1)


def lora(target: CheckTarget) -> float:
    """Triton also rounds the rows between the two products."""
    return _FP32_ERROR + 2 * _roundoff(target.activation_dtype)


def attention(target: CheckTarget) -> float:
    """A key, a value or a softmax weight that is near a tie may be rounded either way."""
    return one_rounding(target) + _roundoff(target.dtype)


def chain(target: CheckTarget) -> float:
    """For products in a row. A value between them that is near a tie may be rounded either way."""
    between = torch.bfloat16 if target.rounds_to_bf16 else target.activation_dtype
    return product(target) + _roundoff(between)


def quantised(scheme: Scheme, target: CheckTarget) -> float:
    if scheme.code == "e4m3":
        on_fp8_cores = target.kernels.fp8_products and target.kernels.device.type == "cuda"
        return product(target) + _FP8_CORE_ERROR * on_fp8_cores
    if target.kernels.precision == "precise":
        return max(_INT16_ERROR, product(target))
    return _FP32_SCALE_ERROR if scheme.scale_bytes == 4 else _FP32_ERROR
