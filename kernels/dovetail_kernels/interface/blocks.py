"""Runs of operations that a back end may fuse. `composed/blocks.py` has the default of each."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.lora import LoraStack
from dovetail_kernels.interface.rowwise import Gating, Norm
from dovetail_kernels.interface.runtime import ForwardBatch


class PackedLinear(NamedTuple):
    """Projections that share an input, and whose outputs lie side by side."""

    weights: tuple[Weight, ...]
    """There are several only if the checkpoint stores the projections in different formats."""
    lora: LoraStack | None = None

    @property
    def widths(self) -> list[int]:
        return [weight.out_features for weight in self.weights]


class PendingNorm(NamedTuple):
    """An `rms_norm` that has not run yet: `x += add * add_scale`, then `out = norm(x)`.

    The block that is given it runs it, and both results can be read after that call.
    """

    x: Tensor
    norm: Norm
    out: Tensor
    add: Tensor | None = None
    add_scale: float = 1.0


class GatedWeights(NamedTuple):
    """`down(gating(gate(x), up(x)))`."""

    gate_up: PackedLinear
    down: PackedLinear
    gating: Gating
    gather: Callable[[Tensor], Tensor] | None = None
    """If the weights are one rank's rows: it turns their activations into those of all ranks."""

    def down_input(self, gated: Tensor) -> Tensor:
        return self.gather(gated) if self.gather else gated


class BlockKernels(Protocol):
    def project(self, x: Tensor, linear: PackedLinear, batch: ForwardBatch, out: Tensor) -> None:
        """`matmul` by each weight, plus what each row's adapter adds."""

    def norm_project(
        self, x: PendingNorm, linear: PackedLinear, batch: ForwardBatch, out: Tensor
    ) -> None:
        """A norm, and `project` on its result."""

    def gated_mlp(
        self, x: PendingNorm, mlp: GatedWeights, batch: ForwardBatch, out: Tensor
    ) -> None:
        """A norm, and a gated MLP on its result. `out` may be `x.out`, which is then replaced."""
