"""A mixture of experts, from the router's logits to the combined rows."""

from typing import NamedTuple, Protocol

from torch import Tensor

from dovetail_kernels.interface.blocks import GatedWeights
from dovetail_kernels.interface.runtime import ForwardBatch


class Gate(NamedTuple):
    """How a row's experts and their weights follow from its logits.

    The lower id wins a tie, and NaN counts as -inf.
    """

    top_k: int
    renormalise: bool = True
    """Whether the weights are a softmax over the chosen experts, and not over all of them."""
    scales: Tensor | None = None
    """fp32 `[experts]`. Each expert's weight is multiplied by its own."""


class ExpertKernels(Protocol):
    def mix(
        self,
        x: Tensor,
        logits: Tensor,
        gate: Gate,
        experts: GatedWeights,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        """Each row becomes the weighted sum of its experts' results, in ascending order of expert.

        `logits` is fp32 `[rows, experts]`. The weights are stacks, and a LoRA stack has the entry
        `slot * experts + expert`. Unused experts are not read, a row of padding gets zeros, and
        `out` may be `x`. It has a column for each row of `down`, which may be one rank's.
        """
