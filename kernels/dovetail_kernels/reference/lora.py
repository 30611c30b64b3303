"""What an adapter adds, in float64."""

from torch import Tensor

from dovetail_kernels.interface.lora import LoraPair
from dovetail_kernels.reference.linear import matmul


def lora(x: Tensor, pair: LoraPair) -> Tensor:
    return matmul(matmul(x, pair.down), pair.up) * pair.scale
