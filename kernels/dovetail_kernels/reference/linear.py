"""Products in float64, and the roundings of their inputs that back ends make."""

from dataclasses import replace

import torch
from torch import Tensor

from dovetail_kernels.quantised import Quantised, Scheme, dequantise

_RUN = 32


def matmul(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    out = x.double() @ matrix.double().T
    return out if bias is None else out + bias.double()


def round_to_bf16(x: Tensor) -> Tensor:
    """Ties go to the even value. The input is taken as fp32, and the result is float64."""
    return x.float().bfloat16().double()


def round_to_int8(x: Tensor) -> Tensor:
    """Each run of 32 values becomes integers up to 127, times one scale.

    The input, the scale and its inverse are fp32, as in the kernel. The result is float64.
    """
    runs = x.float().unflatten(-1, (-1, _RUN))
    scales = (runs.abs().amax(-1, keepdim=True) * (1 / 127)).clamp(min=1e-30)
    codes = (runs.double() * scales.reciprocal().double()).round()
    return (codes * scales.double()).flatten(-2)


def round_to_fp8(x: Tensor, group: int) -> Tensor:
    """Each group becomes e4m3 values up to 448, times one fp32 scale. The result is float64."""
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / 448)
    codes = (groups * scales.reciprocal()).to(torch.float8_e4m3fn)
    return (codes.double() * scales.double()).flatten(-2)


def round_weights(matrix: Quantised, dtype: torch.dtype) -> Tensor:
    """The weights that multiply activations of `dtype`, in fp32.

    In 16 bits, a group's scale and the value of its middle code are rounded, and then each weight.
    FP8 weights stay exact, because their scales are applied to the sums.
    """
    scheme = matrix.scheme
    if dtype == torch.float32 or scheme.code == "e4m3":
        return dequantise(matrix)
    if scheme.code == "e2m1":
        return dequantise(matrix).to(dtype).float()

    def round_significand(x: Tensor) -> Tensor:
        significand, exponent = x.frexp()
        return significand.to(dtype).double().ldexp(exponent)

    zeros = replace(matrix, codes=torch.zeros_like(matrix.codes), order=None)
    scales = dequantise(replace(zeros, scheme=replace(scheme, offset=False), codes=zeros.codes + 1))
    middle = 2 ** (scheme.bits - 1) * scheme.offset
    codes = matrix.codes.view(torch.uint8) if scheme.offset else matrix.codes
    offsets = (scales.double() * middle + dequantise(zeros)).to(dtype)
    weights = ((codes.double() - middle) * round_significand(scales) + offsets).to(dtype).float()
    return weights if matrix.order is None else weights[:, matrix.order.argsort()]


def round_inputs(x: Tensor, stored: torch.dtype | Scheme) -> Tensor:
    """The rows as `fast` multiplies them by a matrix of this type or scheme, in float64."""
    if stored == torch.bfloat16:
        return round_to_bf16(x)
    if isinstance(stored, Scheme) and stored.code != "e4m3":
        return round_to_int8(x)
    return x.double()
