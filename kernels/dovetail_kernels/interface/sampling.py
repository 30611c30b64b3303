"""The decode tail: from final states to logits, through the edits, to tokens."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from dovetail_kernels.interface.linear import Weight


@dataclass(frozen=True)
class Screen:
    """What bounds the logits of a float head. See `dovetail_kernels.screening`."""

    copy: Weight
    radii: Tensor  # fp32 [out_features]


class DrawSettings(NamedTuple):
    """How to draw from each row. Every field is a contiguous `[rows]` tensor."""

    temperature: Tensor  # float64
    top_p: Tensor  # float64; 0 or less is greedy, 1 or more is off
    min_p: Tensor  # float64; 0 is off
    top_k: Tensor  # int64; off unless between 1 and the vocabulary's size, exclusive
    seed: Tensor  # int64
    counter: Tensor  # int64


class Masks(NamedTuple):
    """Bitmasks of allowed tokens. Token `t` is allowed if bit `t % 32` of word `t // 32` is set."""

    bits: Tensor  # int32 [masks, words]
    of_row: Tensor  # int32 [rows]: which mask a row has, or -1 for none


class Changes(NamedTuple):
    """Sparse edits to logits: `x = (x / penalty if x > 0 else x * penalty) + shift`.

    Each pair of a row and a token id may appear only once.
    """

    rows: Tensor  # int32
    ids: Tensor  # int32
    penalties: Tensor  # fp32
    shifts: Tensor  # fp32


class PenaltyCounts(NamedTuple):
    """Penalties on the tokens that each row's request has seen.

    A token's count is how often it is in the output, plus a half if it is in the prompt. Where that
    is not 0, the logit gets the edit of `Changes` with the repetition penalty and, for `n` times in
    the output, the shift `-frequency * n - presence * (n > 0)`.
    """

    counts: Tensor  # fp32 [slots, size]
    slots: Tensor  # int64 [rows]: which row of `counts` a row has, or -1 for no penalties
    repetition: Tensor  # fp32 [rows]
    frequency: Tensor  # float64 [rows]
    presence: Tensor  # float64 [rows]


class Candidates(NamedTuple):
    """Each row's best tokens, best first. Unfilled places hold -inf and -1."""

    values: Tensor  # fp32 [rows, k]
    ids: Tensor  # int64 [rows, k]

    @classmethod
    def empty(cls, rows: int, k: int, device: torch.device) -> Self:
        kinds = torch.float32, torch.int64
        return cls(*(torch.empty(rows, k, dtype=kind, device=device) for kind in kinds))


class Summary(NamedTuple):
    """Statistics of each row of unedited logits, at temperature 1.

    `peak` is the largest logit, so the top-1 probability is `exp(peak - logsumexp)`.
    """

    peak: Tensor  # fp32 [rows]
    logsumexp: Tensor
    entropy: Tensor  # in nats

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> Self:
        return cls(*(torch.empty(rows, dtype=torch.float32, device=device) for _ in cls._fields))


class SamplingKernels(Protocol):
    """Logits are fp32 `[rows, size]`, with any distance between rows. NaN counts as -inf."""

    screen_pays: bool
    """Whether a screen is known to make a large head faster."""

    def pack_screen(self, matrix: Tensor, out: Screen | None = None) -> Screen:
        """For a float matrix whose rows divide into blocks of 32.

        `out` is the screen of a matrix of the same shape and type, which this overwrites.
        """

    def head_topk(
        self, hidden: Tensor, weight: Weight | Tensor, size: int, k: int, masks: Masks | None
    ) -> tuple[Candidates, Summary]:
        """`matmul` onto the first `size` ids, `summarise`, `mask` and `top_k`, in one pass."""

    def bound_logits(
        self, hidden: Tensor, head: Weight, screen: Screen, low: Tensor, high: Tensor
    ) -> None:
        """`low ≤ matmul(hidden, head) ≤ high`, without reading the head. They share a stride."""

    def contenders(self, low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
        """uint8 `[rows, groups]`: which groups of tokens could decide each draw."""

    def linear_marked(self, hidden: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
        """`matmul`, except that logits outside the marked groups may be -inf instead."""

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

    def truncate(self, logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
        """Turn each row into the log weights from which `sample` drew its token, in place.

        The best token gets 0, and one that could not be drawn gets -inf. A row whose token is -1
        is left as it is.
        """
