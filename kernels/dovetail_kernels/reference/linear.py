"""Products in float64, and the rounding of their inputs."""

from torch import Tensor


def matmul(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    out = x.double() @ matrix.double().T
    return out if bias is None else out + bias.double()


def round_to_int8(x: Tensor) -> Tensor:
    """Each run of 32 values becomes integers up to 127 times one scale, as under `fast`."""
    runs = x.unflatten(1, (-1, 32))
    scales = (runs.abs().amax(2, keepdim=True) / 127).clamp(min=1e-30)
    return ((runs / scales).round() * scales).flatten(1)
