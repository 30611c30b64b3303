"""A weight as the GPU kernels keep it."""

from dataclasses import dataclass

from torch import Tensor

from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.quantised import Scheme


@dataclass(frozen=True, kw_only=True)
class TritonWeight(Weight):
    data: Tensor
    """A row of floats or of packed bytes for each output. A stack has the experts first."""
    bias: Tensor | None
    scheme: Scheme | None
    order: Tensor | None
    """As in `Quantised`."""
    whole_rows: int
    """The row count of the whole matrix, which fixes the order of each sum."""
    rows: range | None = None
    """Which of those rows it has, unless it has them all."""
