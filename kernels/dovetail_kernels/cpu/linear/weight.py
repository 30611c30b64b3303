"""A weight as the CPU kernels keep it."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.quantised import Scheme


@dataclass(frozen=True, kw_only=True)
class PanelWeight(Weight):
    data: Tensor
    """Its panels. A stack has those of each expert along the first dimension."""
    bias: Tensor | None = None  # fp32, padded to whole panels
    scheme: Scheme | None = None
    order: Tensor | None = None
    """As in `Quantised`."""
    tile: str = ""
    """The form of the `fast` tile that multiplies by it, if one does."""
    spill: Tensor | None = None
    """If its panels are compact: room for what their chunks cannot hold, which they point into."""

    @property
    def panel_size(self) -> int:
        """The stride between its panels."""
        return self.data.stride(-3)

    @property
    def is_compact(self) -> bool:
        return self.spill is not None

    def member(self, index: int) -> Self:
        """The panels of one of a stack's matrices."""
        spill = None if self.spill is None else self.spill[index]
        return replace(self, data=self.data[index], spill=spill)
