"""Products in float64, and the rounding of their inputs under the precision `fast`."""

import torch
from torch import Tensor

from dovetail_kernels.quantised import Scheme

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


def round_inputs(x: Tensor, stored: torch.dtype | Scheme) -> Tensor:
    """The rows as `fast` multiplies them by a matrix of this type or scheme, in float64."""
    if stored == torch.bfloat16:
        return round_to_bf16(x)
    if isinstance(stored, Scheme) and stored.code != "e4m3":
        return round_to_int8(x)
    return x.double()
