"""The two ends of a step that is captured whole: before its first layer, and after its last."""

from typing import NamedTuple, Protocol

from torch import Tensor

from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.sampling import DrawSettings


class OutputHead(NamedTuple):
    """All that turns a final state into the logits that a plain row is drawn from."""

    weight: Weight
    size: int
    """Only so many ids are drawn, since a head may have rows of padding."""
    cap: float | None
    """That of `softcap`, if the logits have one."""
    allowed: Tensor | None
    """int32 `[words]`: a bitmask as in `Masks`, if some tokens are never drawn."""
    logits: Tensor
    """Scratch memory, fp32 `[most draws, out_features]`."""


class Draws(NamedTuple):
    """Which rows of a step to draw from. Every tensor has an entry for each draw."""

    rows: Tensor
    """int32. A draw that is only padding has -1."""
    cells: Tensor
    """int32: the entry of `last_tokens` that is to keep the token, or -1."""
    settings: DrawSettings
    """A row's position is added to its `counter`."""


class StepKernels(Protocol):
    """With these, a step of plain rows needs no launch outside its capture.

    `last_tokens` is an int32 table that carries tokens from one step to the next.
    """

    def begin(
        self, tokens: Tensor, last_tokens: Tensor, page_tables: Tensor, page_updates: Tensor
    ) -> None:
        """Replace each negative token `t` by `last_tokens[~t]`, and write new page entries.

        `page_updates` is int32 `[2, entries]`: places in the flat tables, or -1, and their pages.
        """

    def draw(
        self,
        hidden: Tensor,
        positions: Tensor,
        head: OutputHead,
        draws: Draws,
        last_tokens: Tensor,
        out: Tensor,
    ) -> None:
        """The int64 tokens of `matmul`, `softcap`, `mask` and `sample`, in one pass over the head.

        Logits are written only for rows with a top-k, a min-p or a top-p. If nothing can be drawn,
        `out` gets -1 and `last_tokens` gets 0, so that the row after it can still be run.
        """
