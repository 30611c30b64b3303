"""The operations that every back end provides, and the values that they exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dovetail_kernels.draw import DrawSettings

MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class Weight:
    """A `[out_features, in_features]` matrix, in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int


@dataclass(frozen=True)
class Norm:
    """An RMSNorm: `x / sqrt(mean(x²) + eps) * weight`."""

    weight: Tensor  # fp32
    eps: float


@dataclass(frozen=True)
class Heads:
    """How a row of the fused projection divides: queries, then keys, then values."""

    query: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        return self.query // self.kv

    @property
    def fused_width(self) -> int:
        return (self.query + 2 * self.kv) * self.dim


@dataclass(frozen=True)
class KVCache:
    """One layer's pages, in the layout of the back end that made them."""

    keys: Tensor
    values: Tensor
    heads: Heads


@dataclass(frozen=True)
class Rotary:
    """What happens to queries and keys before attention: a norm per head, then the rotation."""

    table: Tensor | None  # fp32 [positions, dim]: dim/2 cosines, then dim/2 sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class PagedBatch:
    """Where each row of a step stands in its sequence, and where that sequence's pages are.

    Position `p` of row `r`'s sequence is in page `pages[first_page[r] + p // page_size]`.
    A sequence's rows are adjacent and ascending.
    """

    positions: Tensor  # int32 [rows]
    first_page: Tensor  # int32 [rows]
    pages: Tensor  # int32: the page lists of all the step's sequences, end to end


class Kernels(Protocol):
    """A back end. Operations write to `out`, so that a step can be captured and replayed.

    Activations are contiguous `[rows, width]` tensors of `activation_dtype`.
    """

    device: torch.device
    page_size: int

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of activations, for weights of `dtype`."""

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        """Copy a `[out_features, in_features]` matrix to the device, in this back end's layout."""

    def new_cache(self, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        """Reserve one layer's pages."""

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        """`out[r] = table[ids[r]]`, for int32 ids."""

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        """`out = x @ weight.T + bias`. `out` may be fp32 whatever `x` is."""

    def rms_norm(self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None) -> None:
        """`x += add`, then `out = norm(x)`. `out` may be `add`."""

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        """Apply `rotary` to the queries in place, and write keys (rotated) and values to pages."""

    def attention(
        self, qkv: Tensor, batch: PagedBatch, cache: KVCache, window: int | None, out: Tensor
    ) -> None:
        """`softmax(q Kᵀ / sqrt(dim)) V` over the last `window` positions up to each row's own."""

    def silu_gate(self, gate_up: Tensor, out: Tensor) -> None:
        """`out = silu(gate) * up`, where a row holds `gate` and then `up`."""

    def sample(self, logits: Tensor, settings: DrawSettings) -> Tensor:
        """One int64 token per row of fp32 logits, or -1 where there is nothing to draw."""

    def capture(self, operations: Callable[[], object]) -> Callable[[], None]:
        """Record the operations that a function calls, to replay them on the same tensors."""
