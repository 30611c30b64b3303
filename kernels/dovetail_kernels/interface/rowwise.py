"""Operations on each row by itself: norms, activations and pooling."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Norm:
    """An RMSNorm: `x / sqrt(mean(x²) + eps) * weight`."""

    weight: Tensor  # fp32
    eps: float


@dataclass(frozen=True)
class Gating:
    """`g · sigmoid(slope · (g + cubic · g³)) · (u + offset)`, where `g, |u| ≤ limit`."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Gating()
GELU_TANH = Gating(slope=math.sqrt(8 / math.pi), cubic=0.044715)


class RowwiseKernels(Protocol):
    def rms_norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, add_scale: float = 1.0
    ) -> None:
        """`x += add * add_scale`, then `out = norm(x)`.

        `out` may be `add`, or some of the columns of a wider tensor.
        """

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, add: Tensor) -> None:
        """`x = norm(x + add - mean(x + add)) + bias`, in place. `bias` is fp32."""

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> None:
        """`x = (x + add) * factor`, in place and in fp32."""

    def softcap(self, x: Tensor, cap: float) -> None:
        """`x = cap * tanh(x / cap)`, in place, for fp32 rows at any distance from each other."""

    def glu(
        self, gate_up: Tensor, out: Tensor, gating: Gating = SILU, up: Tensor | None = None
    ) -> None:
        """A gated activation. A row holds the gates and then `up`, unless that is given apart.

        If it is, it may be some of the columns of a wider tensor.
        """

    def sigmoid_gate(
        self, x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None = None
    ) -> None:
        """`out = x * sigmoid(gates) + add`, with a gate for each value or for each row.

        `out` may be `x` or `add`.
        """

    def gelu(self, x: Tensor) -> None:
        """`x = x · Φ(x)`, in place, where Φ is the normal distribution's."""

    def pool(self, x: Tensor, spans: Tensor, out: Tensor) -> None:
        """Each row of `out` is the mean of some rows of `x`: an int32 first row and count."""
