"""The operations that every back end provides, and the values that they exchange."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.draw import Candidates, Changes, DrawSettings, Masks, PenaltyCounts, Summary
from dovetail_kernels.lora import LoraPair, LoraShape, LoraStack
from dovetail_kernels.quantised import Quantised, Scheme
from dovetail_kernels.recurrent import DeltaShape, DeltaStates, DeltaWeights, StateBatch

Precision = Literal["fast", "precise"]
"""On a CPU, `fast` rounds activations to bf16, or to int8 in blocks, before it multiplies them."""

MAX_HEAD_DIM = 512
UNPADDED_DIM = 32
"""No back end pads the pages of heads whose size is a multiple of this."""


@dataclass(frozen=True)
class Weight:
    """A `[out_features, in_features]` matrix, in the layout of the back end that packed it.

    A stack holds one such matrix for each expert, along the first dimension of `data`.
    """

    data: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    scheme: Scheme | None = None
    order: Tensor | None = None
    """As in `Quantised`. Only `linear` takes a weight that has one."""
    tile: str = ""
    """The back end's name for how it multiplies by this weight, if it has several ways."""


@dataclass(frozen=True)
class Screen:
    """What bounds the logits of a float head. See `dovetail_kernels.screening`."""

    copy: Weight
    radii: Tensor  # fp32 [out_features]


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
    """One layer's pages, in the layout of the back end that made them."""

    keys: Tensor
    values: Tensor
    heads: Heads
    tile: str = ""
    """As in `Weight`."""

    def part(self, heads: Heads, first: int, page_size: int) -> "KVCache":
        """The same memory as pages of other, unpadded heads, from the page `first` of those on."""
        if heads == self.heads:
            return self
        start = first * page_size * heads.kv * heads.dim
        keys = self.keys.flatten()[start:]
        values = self.values.flatten()[start:]
        return replace(self, keys=keys, values=values, heads=heads)


@dataclass(frozen=True)
class Rotary:
    """The optional per-head norms and rotary embedding, applied in that order to q and k."""

    table: Tensor | None  # fp32 [positions, dim]: dim/2 cosines, then dim/2 sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    queries_only: bool = field(default=False, kw_only=True)
    """For a layer that reads another's pages: its keys and values are not read or written."""

    @property
    def dim(self) -> int:
        """How many of a head's first values rotate."""
        return 0 if self.table is None else self.table.shape[1]


@dataclass(frozen=True)
class Routing:
    """Each row's experts. A row has a copy for each of them, and the copies are sorted by expert.

    A row of padding has no copies: its experts and places are -1, and its weights are 0.
    """

    experts: Tensor  # int32 [rows, top_k], ascending along each row
    weights: Tensor  # fp32 [rows, top_k]
    places: Tensor  # int32 [rows, top_k]: where each copy stands in the sorted order
    starts: Tensor  # int32 [experts + 1]: each expert's first place, and then the number of copies
    lora_entries: Tensor | None = None  # int32 [rows * top_k], by place: see `Kernels.route`

    @classmethod
    def empty(cls, rows: int, top_k: int, experts: int, device: torch.device) -> Self:
        kinds = torch.int32, torch.float32, torch.int32
        columns = [torch.empty(rows, top_k, dtype=kind, device=device) for kind in kinds]
        return cls(columns[0], columns[1], columns[2], columns[0].new_empty(experts + 1))


@dataclass(frozen=True)
class StepShape:
    """Sequence `i` has `counts[i]` rows from position `starts[i]`. Padding fills up to `rows`."""

    starts: np.ndarray
    counts: np.ndarray  # None of them is zero.
    rows: int
    max_sequences: int
    causal: bool = True


@runtime_checkable
class AttentionPlanner(Protocol):
    """A back end whose attention reads its work from the device, and takes rows of padding."""

    def plan_attention(self, step: StepShape, cache: KVCache, window: int | None) -> np.ndarray:
        """The int32 work list of a step, for all layers with this window and shape of cache.

        Its length is a multiple of four. It grows with `step.rows` and `step.max_sequences`, and
        depends on nothing else in the step, so a captured step can be replayed on another list.
        """


@dataclass(frozen=True)
class PagedBatch:
    """Attention metadata: each row's position in its sequence, and that sequence's pages.

    Position `p` of row `r`'s sequence is in page `pages[first_page[r] + p // page_size]`.
    A sequence's rows are adjacent, and so are their positions. Each sequence has a `first_page` of
    its own, but these need not ascend with the rows: `pages` may be a fixed table with a row for
    each request slot. Entries past a sequence's last page are never read.

    An `AttentionPlanner` needs the `work_list` that it made. Its padding is at position -1.
    """

    positions: Tensor  # int32 [rows]
    first_page: Tensor  # int32 [rows]
    pages: Tensor  # int32, one-dimensional: the page table
    work_list: Tensor | None = None
    max_positions: int = 0
    """No sequence is longer. Without it, scratch memory is sized as if one had all of `pages`."""
    last_positions: Tensor | None = None
    """With these, attention is bidirectional: each row sees all up to its sequence's last row."""

    @property
    def horizons(self) -> Tensor:
        """The last position that each row sees."""
        return self.positions if self.last_positions is None else self.last_positions

    @classmethod
    def of(
        cls,
        kernels: "Kernels",
        cache: KVCache,
        pages: Tensor,
        chunks: Sequence[tuple[int, range]],
        window: int | None = None,
        causal: bool = True,
    ) -> Self:
        """A batch with no padding, from each sequence's `first_page` and its rows' positions."""
        columns = [[p for _, run in chunks for p in run], [f for f, run in chunks for _ in run]]
        columns.append([run[-1] for _, run in chunks for _ in run])
        arrays = [np.array(column, np.int32) for column in columns]
        if isinstance(kernels, AttentionPlanner):
            starts, counts = np.array([(run.start, len(run)) for _, run in chunks]).T
            step = StepShape(starts, counts, len(arrays[0]), len(chunks), causal)
            arrays.append(kernels.plan_attention(step, cache, window))
        positions, first, last, *work = (torch.from_numpy(a).to(kernels.device) for a in arrays)
        return cls(positions, first, pages, work[0] if work else None, 0, None if causal else last)


class Kernels(Protocol):
    """A back end. Operations write to `out`, so that a step can be captured and replayed.

    Activations are contiguous `[rows, width]` tensors of `activation_dtype`.
    """

    device: torch.device
    page_size: int
    pads_decode_steps: bool
    """Whether steps are padded to a few row counts, because each capture is costly."""

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of activations, for weights of `dtype`."""

    def pack(self, matrix: Tensor | Quantised, bias: Tensor | None = None) -> Weight:
        """Copy a `[out_features, in_features]` matrix to the device, in this back end's layout."""

    def pack_stack(
        self, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> Weight:
        """`pack` a matrix for each expert, of one shape and format. `biases` has a row for each."""

    def pack_screen(self, matrix: Tensor) -> Screen:
        """For a float matrix whose rows divide into blocks of 32."""

    def new_cache(self, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        """Allocate one layer's KV cache pages."""

    def new_states(self, count: int, shape: DeltaShape) -> DeltaStates:
        """Allocate one delta-net layer's states."""

    def new_lora(self, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
        """Allocate empty slots for adapters."""

    def fill_lora(self, stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
        """Replace a slot's adapter. `pairs` has an entry for each projection."""

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        """`out[r] = table[ids[r]]`, for int32 ids."""

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        """`out = x @ weight.T + bias`.

        `out` may be fp32 whatever `x` is, and may be some of the columns of a wider tensor.
        """

    def lora(self, x: Tensor, stack: LoraStack, slots: Tensor, totals: Tensor) -> None:
        """Add to each row of `totals` what the adapter in its int32 slot gives. -1 is no adapter.

        `totals` may be some of the columns of a wider tensor.
        """

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, add: Tensor) -> None:
        """`x = norm(x + add - mean(x + add)) + bias`, in place. `bias` is fp32."""

    def gelu(self, x: Tensor) -> None:
        """`x = x · Φ(x)`, in place, where Φ is the normal distribution's."""

    def pool(self, x: Tensor, spans: Tensor, out: Tensor) -> None:
        """Each row of `out` is the mean of some rows of `x`: an int32 first row and count."""

    def rms_norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, add_scale: float = 1.0
    ) -> None:
        """`x += add * add_scale`, then `out = norm(x)`.

        `out` may be `add`, or some of the columns of a wider tensor.
        """

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> None:
        """`x = (x + add) * factor`, in place and in fp32."""

    def softcap(self, x: Tensor, cap: float) -> None:
        """`x = cap * tanh(x / cap)`, in place, for fp32 rows at any distance from each other."""

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        """Apply `rotary` to the queries in place, and write keys (rotated) and values to pages."""

    def attention(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        cache: KVCache,
        window: int | None,
        out: Tensor,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """`softmax(scale · q Kᵀ) V` over the last `window` positions up to each row's own.

        `scale` is `1 / sqrt(dim)` unless given. If a sequence's first row is at position `p`, its
        pages that lie wholly before position `p + 1 - window` are never read, and neither are
        their entries in the page table. The caller may give those pages to other sequences.

        `sinks` has one more score for each query head, in fp32. It is unscaled, and has no value.
        """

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

    def delta_net(
        self,
        projected: Tensor,
        weights: DeltaWeights,
        batch: StateBatch,
        states: DeltaStates,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        """All of a gated delta net between its projections. `scratch` is fp32."""

    def shift(self, x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
        """Give each row the one before it in its sequence, or zeros at position 0.

        `history` is fp32 `[states, INPUTS_KEPT, width]`, and keeps each sequence's last rows.
        """

    def route(
        self,
        logits: Tensor,
        positions: Tensor,
        renormalise: bool,
        out: Routing,
        scales: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> None:
        """Choose each row's experts from its fp32 logits, unless its position is -1.

        The lower id wins a tie, and NaN counts as -inf. The weights are a softmax over the chosen
        experts if `renormalise` is set, and otherwise over all of them. Then each is multiplied
        by its expert's entry in `scales`, which is fp32.

        With each row's int32 slot in `adapters`, the place of each copy in `out.lora_entries` gets
        `slot * experts + expert`, or -1 if the slot is -1.
        """

    def permute(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        """Copy each row to its places. `out` has `rows * top_k` rows."""

    def grouped_linear(self, x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
        """`linear` on permuted rows, each by its expert's matrix. Unused experts are not read."""

    def combine(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        """Undo `permute`: a row is the weighted sum of its copies, in ascending order of expert."""

    def head_topk(
        self, hidden: Tensor, weight: Weight | Tensor, size: int, k: int, masks: Masks | None
    ) -> tuple[Candidates, Summary]:
        """`linear` onto the first `size` ids, `summarise`, `mask` and `top_k`, in one pass."""

    # Logits are fp32 `[rows, size]`, with any distance between rows. NaN counts as -inf.

    def bound_logits(
        self, hidden: Tensor, head: Weight, screen: Screen, low: Tensor, high: Tensor
    ) -> None:
        """`low ≤ linear(hidden, head) ≤ high`, without reading the head. They share a stride."""

    def contenders(self, low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
        """uint8 `[rows, groups]`: which groups of tokens could decide each draw."""

    def linear_marked(self, hidden: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
        """`linear`, except that logits outside the marked groups may be -inf instead."""

    def summarise(self, logits: Tensor) -> Summary:
        """Each row's largest logit, logsumexp and entropy."""

    def top_k(self, logits: Tensor, k: int) -> Candidates:
        """Each row's `k` largest logits, for k up to `MAX_CANDIDATES`. The lower id wins a tie."""

    def mask(self, logits: Tensor, masks: Masks) -> None:
        """Set the logits of tokens that are not allowed to -inf."""

    def change(self, logits: Tensor, changes: Changes) -> None:
        """Apply penalties and biases to single logits, in place."""

    def penalise(self, logits: Tensor, penalties: PenaltyCounts) -> None:
        """Apply repetition, frequency and presence penalties from a table of counts, in place."""

    def sample(self, logits: Tensor, settings: DrawSettings, probs: bool = False) -> Tensor:
        """One int64 token for each row, or -1 where there is nothing to draw.

        With `probs` the rows are weights, not logits, and only top-p and the noise apply.
        """

    def sample_candidates(self, candidates: Candidates, settings: DrawSettings) -> Tensor:
        """Sample from each row's top-k candidates.

        The token is the one that `sample` gives for the whole row, provided that the row is greedy
        or that its top-k is no larger than the number of candidates.
        """

    def truncate(self, logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
        """Turn each row into the log weights from which `sample` drew its token, in place.

        The best token gets 0, and one that could not be drawn gets -inf. A row whose token is -1
        is left as it is.
        """

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Copy contiguous arrays to the device in one transfer, without waiting for the device."""

    def download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """Copy small tensors to the host in one transfer."""

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Queue a `download`. The function returned waits for it, and for no later work."""

    def pin(self, host: Tensor) -> None:
        """Pin a host tensor's memory for as long as it lives, which speeds up copies to it."""

    def copy_to_host(self, rows: Tensor, host: Tensor) -> None:
        """Queue a copy of rows into a host tensor. Wait for a later `mark` before reading it."""

    def mark(self) -> Any:
        """Record the moment at which the device finishes the work queued so far."""

    def seconds(self, start: Any, end: Any) -> float:
        """Wait for the `end` mark, and return the seconds between the two marks."""

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        """Record the decoder's operations that a function calls, to replay on the same tensors.

        Capturing may also run the function. A back end that cannot record returns the function.
        """
