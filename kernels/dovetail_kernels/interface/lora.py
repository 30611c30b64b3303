"""LoRA adapters, in slots from which each row takes its own.

An adapter adds `scale · x @ down.T @ up.T` to a projection's output. A row's addition depends only
on that row and its own adapter.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class LoraPair(NamedTuple):
    """One adapter's matrices for one projection."""

    down: Tensor  # [rank, in_features], which PEFT calls A
    up: Tensor  # [out_features, rank], which PEFT calls B
    scale: float

    @property
    def rank(self) -> int:
        return len(self.down)


class LoraShape(NamedTuple):
    slots: int
    max_rank: int
    in_features: int
    widths: tuple[int, ...]
    """Those of the projections that share the input. Their outputs lie side by side."""


@dataclass(frozen=True)
class LoraStack:
    """A slot for each adapter of some fused projections, in the layout of its back end."""

    shape: LoraShape
    down: Tensor
    up: Tensor
    ranks: Tensor  # int32 [slots, projections]: 0 where an adapter leaves a projection alone
    scales: Tensor  # fp32 [slots, projections]
    bounds: Tensor  # int32 [projections + 1]: each projection's first column, and then the end

    @classmethod
    def of(cls, shape: LoraShape, down: Tensor, up: Tensor) -> "LoraStack":
        """A stack of empty slots, in a back end's memory."""
        sizes = (shape.slots, len(shape.widths))
        device = down.device
        ranks = torch.zeros(sizes, dtype=torch.int32, device=device)
        bounds = torch.tensor([0, *shape.widths]).cumsum(0).to(device, torch.int32)
        return cls(shape, down, up, ranks, torch.zeros(sizes, device=device), bounds)

    def describe(self, slot: int, pairs: list[LoraPair | None]) -> None:
        """Record a slot's ranks and scales."""
        self.ranks[slot].copy_(torch.tensor([pair.rank if pair else 0 for pair in pairs]))
        self.scales[slot].copy_(
            torch.tensor([float(pair.scale) if pair else 0.0 for pair in pairs])
        )


class LoraKernels(Protocol):
    def new_stack(self, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
        """Allocate empty slots for adapters."""

    def fill(self, stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
        """Replace a slot's adapter. `pairs` has an entry for each projection."""

    def add(self, x: Tensor, stack: LoraStack, slots: Tensor, totals: Tensor) -> None:
        """Add to each row of `totals` what the adapter in its int32 slot gives. -1 is no adapter.

        `totals` may be some of the columns of a wider tensor.
        """
