"""Paged attention: the KV cache's pages, and the planning of a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.interface.rowwise import Norm

MAX_HEAD_DIM = 512
UNPADDED_DIM = 32
"""No back end pads the pages of heads whose size is a multiple of this."""


@dataclass(frozen=True)
class Heads:
    """Head counts and head size. A row of the fused projection holds queries, keys, values."""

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
    """One layer's pages. Each back end has a subclass that holds them, in its layout and type."""

    heads: Heads


@dataclass(frozen=True)
class Rotary:
    """The optional per-head norms and rotary embedding, applied in that order to q and k."""

    table: Tensor | None  # fp32 [positions, dim]: dim/2 cosines, then dim/2 sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    queries_only: bool = field(default=False, kw_only=True)
    """For a layer that reads another's pages: its keys and values are not read or written."""
    key_scales: Tensor | None = field(default=None, kw_only=True)
    """A checkpoint's FP8 scale for each KV head, in fp32. Only an FP8 cache reads it."""
    value_scales: Tensor | None = field(default=None, kw_only=True)

    @property
    def dim(self) -> int:
        """How many of a head's first values rotate."""
        return 0 if self.table is None else self.table.shape[1]


@dataclass(frozen=True)
class StepShape:
    """Sequence `i` has `counts[i]` rows from position `starts[i]`. Padding fills up to `rows`.

    `starts` only balance the load. If the batch has other positions, as after drafts that the host
    has not seen rejected, its results are those of its own positions, bit for bit. The same holds
    for `causal` and `horizon`, which are a guess at the batch's horizons.
    """

    starts: np.ndarray
    counts: np.ndarray  # None of them is zero.
    rows: int
    max_sequences: int
    causal: bool = True
    """If not, each row sees up to its sequence's last row."""
    horizon: int | None = None
    """If given, every row sees up to this position, whatever `causal` is."""


@dataclass(frozen=True)
class PagedBatch:
    """Attention metadata: each row's position in its sequence, and that sequence's pages.

    Position `p` of row `r`'s sequence is in page `pages[first_page[r] + p // page_size]`.
    A sequence's rows are adjacent, and so are their positions. Each sequence has a `first_page` of
    its own, but these need not ascend with the rows: `pages` may be a fixed table with a row for
    each request slot. Entries past a sequence's last page are never read.

    `work_list` is what the back end's `plan` gave. Where steps are padded, the padding is at
    position -1.
    """

    positions: Tensor  # int32 [rows]
    first_page: Tensor  # int32 [rows]
    pages: Tensor  # int32, one-dimensional: the page table
    work_list: Tensor | None = None
    max_positions: int = 0
    """No sequence is longer. Without it, scratch memory is sized as if one had all of `pages`."""
    last_positions: Tensor | None = None  # int32 [rows]
    """Each row's horizon: the last position that it sees. Without these, that is its own.

    A horizon is at least the row's position, and never falls within a sequence. It may lie past
    the sequence's last row in this batch, but all keys up to it must have been written.
    """
    rope_positions: Tensor | None = field(default=None, kw_only=True)  # int32 [rows]
    """Each row's entry in `Rotary.table`, if that is not its position. Padding's is not used."""

    @property
    def horizons(self) -> Tensor:
        """The last position that each row sees."""
        return self.positions if self.last_positions is None else self.last_positions


class AttentionKernels(Protocol):
    """`dtype` is the type of the model's weights. A back end may keep its pages in another."""

    page_size: int

    def token_bytes(self, heads: Heads, dtype: torch.dtype) -> int:
        """What one position's keys and values take in such a cache."""

    def new_cache(
        self, pages: int, heads: Heads, dtype: torch.dtype, *, quantised: bool = True
    ) -> KVCache:
        """Allocate one layer's KV cache pages. Only if `quantised` does `kv_cache_dtype` apply."""

    def view_cache(self, cache: KVCache, heads: Heads, first_page: int) -> KVCache:
        """The same memory as pages of other, unpadded heads, from `first_page` of those on.

        Their size is a multiple of that of the cache's heads.
        """

    def plan(self, step: StepShape, cache: KVCache, window: int | None) -> np.ndarray:
        """The int32 work list of a step, for all layers with this window and shape of cache.

        Its length is a multiple of four, and may be zero. It grows with `step.rows` and
        `step.max_sequences`, and depends on nothing else in the step, so a captured step can be
        replayed on another list.
        """

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        """Apply `rotary` to the queries in place, and write keys (rotated) and values to pages."""

    def attend(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        cache: KVCache,
        window: int | None,
        out: Tensor,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """`softmax(scale · q Kᵀ) V` over the keys from `position + 1 - window` to a row's horizon.

        A row's bits follow from its own position and horizon, and from no other row's.

        If a sequence's first row is at position `p`, its pages that lie wholly before position
        `p + 1 - window` are never read, and neither are their entries in the page table. The
        caller may give those pages to other sequences.

        `scale` is positive, and `1 / sqrt(dim)` unless given.

        `sinks` has one more score for each query head, in fp32. It is unscaled, and has no value.
        """


def plan_batch(
    attention: AttentionKernels,
    cache: KVCache,
    pages: Tensor,
    chunks: Sequence[tuple[int, range]],
    window: int | None = None,
    causal: bool = True,
    *,
    horizon: int | None = None,
) -> PagedBatch:
    """A batch with no padding, from each sequence's `first_page` and its rows' positions.

    `causal` and `horizon` say how far its rows see, as in `StepShape`.
    """
    first_pages = np.array([first_page for first_page, _ in chunks])
    starts = np.array([run.start for _, run in chunks])
    counts = np.array([len(run) for _, run in chunks])
    positions = np.concatenate([np.array(run) for _, run in chunks])
    step = StepShape(starts, counts, len(positions), len(chunks), causal, horizon)
    horizons = None if causal else (starts + counts - 1).repeat(counts)
    if horizon is not None:
        if horizon < positions.max():
            raise ValueError(f"A row at {positions.max()} cannot have its horizon at {horizon}.")
        horizons = np.full_like(positions, horizon)

    def on_device(column: np.ndarray) -> Tensor:
        return torch.from_numpy(column.astype(np.int32)).to(pages.device)

    return PagedBatch(
        positions=on_device(positions),
        first_page=on_device(first_pages.repeat(counts)),
        pages=pages,
        work_list=on_device(attention.plan(step, cache, window)),
        last_positions=None if horizons is None else on_device(horizons),
    )
