"""Operations on each row by itself: norms, activations, copies and pooling."""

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

    def layer_norm(
        self,
        x: Tensor,
        norm: Norm,
        bias: Tensor,
        add: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        """`x += add`, then `out = norm(x - mean(x)) + bias`. `bias` is fp32.

        `out` may be `add`. Without `out`, the result replaces `x`.
        """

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

    def gelu(self, x: Tensor, tanh: bool = False) -> None:
        """`x = x · Φ(x)`, in place, where Φ is the normal distribution's.

        With `tanh`, Φ(x) is taken to be `(1 + tanh(√(2/π) · (x + 0.044715 · x³))) / 2`.
        """

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        """`out = min(max(x, low), high)`. A bound may be infinite, and a NaN stays one.

        `x` and `out` may each be some of the columns of a wider tensor, and may be the same.
        """

    def affine(self, x: Tensor, weight: Tensor, bias: Tensor) -> None:
        """`x = x * weight + bias`, in place and in fp32. Both are fp32 vectors as wide as a row."""

    def take_rows(
        self, table: Tensor, ids: Tensor, out: Tensor, axes: Tensor | None = None
    ) -> None:
        """`out[r] = table[ids[r]]`, or with `axes`, `out[r, c] = table[ids[axes[c], r], c]`.

        Where the id is negative, `out` is left as it is. `table` and `out` are contiguous, and of
        one type. `ids` and `axes` are int32. With `axes`, the rows of `ids` may be at any distance.
        """

    def pool(self, x: Tensor, spans: Tensor, out: Tensor) -> None:
        """Each row of `out` is the mean of some rows of `x`: an int32 first row and count."""
