"""Comparing rows of logits with a bound, for ranks and sampling masks."""

from typing import Protocol

from torch import Tensor


class Comparisons(Protocol):
    """Logits are fp32 `[rows, size]`, and NaN exceeds nothing. These cannot be captured."""

    def count_above(self, logits: Tensor, bounds: Tensor) -> Tensor:
        """int32 `[rows]`: how many of each row's logits exceed that row's bound."""

    def flag_above(self, logits: Tensor, bound: float) -> Tensor:
        """uint8 `[rows, size]`: 1 where a logit exceeds the bound, and else 0."""
