"""The draws that a step makes in its own capture, before the step loop has asked for them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.protocol.cells import DRAWN
from dovetail_engine.protocol.sampling import SETTINGS
from dovetail_engine.protocol.step import MAX_DRAFT, DraftDraw, SamplingInput, SchedulerOutput
from dovetail_engine.worker.slots import RequestSlots, aligned
from dovetail_kernels.interface.sampling import DrawSettings
from dovetail_kernels.interface.step import Draws, OutputHead, StepKernels

_WORDS = 2 + 2 * len(DrawSettings._fields)  # A draw has a row, a cell and its 64-bit settings.


class StepDraws(NamedTuple):
    """The tokens that a step has drawn. They are valid until the next step starts."""

    rows: np.ndarray
    """In ascending order."""
    tokens: Tensor

    def places_of(self, inputs: SamplingInput) -> np.ndarray | None:
        """Where each draw of `inputs` is in `tokens`, or None unless all of them are there."""
        if inputs.metadata or not inputs.rows:
            return None
        places = self.rows.searchsorted(inputs.rows)
        found = self.rows.take(places, mode="clip") == inputs.rows
        return places if found.all() else None


class ChosenDraws(NamedTuple):
    """The host's side of `Draws`, with no padding."""

    rows: np.ndarray
    cells: np.ndarray
    settings: np.ndarray

    @classmethod
    def of_drafts(cls, draws: Sequence[DraftDraw]) -> Self:
        return cls(
            rows=np.array([draw.row for draw in draws], np.int64),
            cells=np.array([draw.cell for draw in draws], np.int64),
            settings=np.array([draw.settings for draw in draws], SETTINGS),
        )


class StepTail:
    """A step draws if all of its rows that can give a token are plain and have no penalties.

    Any other row must wait for its rules, which have yet to see the token of the step before. Then
    the capture's tail has no draws and skips the head, and the sampler reads it once for all rows.
    """

    def __init__(self, kernels: StepKernels, head: OutputHead, slots: RequestSlots) -> None:
        self._kernels = kernels
        self._head = head
        self._slots = slots
        self._tokens = head.logits.new_zeros(len(head.logits), dtype=torch.int64)
        self.draws: StepDraws | None = None
        """Those of the step that was laid out last, if it has any."""

    def size(self, rows: int) -> int:
        return _WORDS * aligned(self._most_draws(rows))

    def lay_out(self, step: SchedulerOutput, rows: int) -> np.ndarray:
        section = np.zeros(self.size(rows), np.int32)
        words = section.reshape(_WORDS, -1)
        words[:2] = -1
        self.draws = None
        if chosen := self._choose(step, self._most_draws(rows)):
            total = len(chosen.rows)
            words[0, :total] = chosen.rows
            words[1, :total] = chosen.cells
            columns = words[2:].reshape(len(DrawSettings._fields), -1)
            for name, column in zip(DrawSettings._fields, columns, strict=True):
                column.view(chosen.settings.dtype[name])[:total] = chosen.settings[name]
            self.draws = StepDraws(chosen.rows, self._tokens[:total])
        return section

    def run(self, hidden: Tensor, positions: Tensor, section: Tensor) -> None:
        """`section` is the device's copy of what `lay_out` gives."""
        count = self._most_draws(len(hidden))
        words = section.view(_WORDS, -1)
        floats = words[2:8].view(3, -1).view(torch.float64)
        integers = words[8:].view(3, -1).view(torch.int64)
        settings = DrawSettings(*floats[:, :count], *integers[:, :count])
        draws = Draws(words[0, :count], words[1, :count], settings)
        out = self._tokens[:count]
        self._kernels.draw(hidden, positions, self._head, draws, self._slots.last_tokens, out)

    def _most_draws(self, rows: int) -> int:
        return min(rows, len(self._tokens))

    def _choose(self, step: SchedulerOutput, most: int) -> ChosenDraws | None:
        slots = np.asarray(step.slots)
        counts = np.asarray(step.counts)
        first_draws = self._slots.first_draws[slots]
        draw_counts = np.clip(step.starts + counts - first_draws["position"], 0, counts)
        total = int(draw_counts.sum())
        if not (0 < total <= most and first_draws["plain"][draw_counts > 0].all()):
            return None

        # A sequence draws from its last rows. It has several if it has draft tokens.
        draws = np.arange(total)
        rows = draws + (counts - draw_counts).cumsum().repeat(draw_counts)
        slots = slots.repeat(draw_counts)
        cells = slots
        if draw_counts.max() > 1:
            depths = draws - (draw_counts.cumsum() - draw_counts).repeat(draw_counts)
            # An answer that is being checked is a longer draft, which the device does not count.
            cells = np.where(depths <= MAX_DRAFT, self._slots.cells.at(DRAWN + depths, slots), -1)
        return ChosenDraws(rows, cells, self._slots.settings_at_position_zero(slots))


class DraftTail(StepTail):
    """A pass of the model that drafts names its draws, since no rule applies to them."""

    def _choose(self, step: SchedulerOutput, most: int) -> ChosenDraws | None:
        return ChosenDraws.of_drafts(step.draft_draws) if step.draft_draws else None
