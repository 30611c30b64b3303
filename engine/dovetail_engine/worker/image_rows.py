"""What images change in a step's rows: their inputs, their horizons and their rope positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dovetail_engine.protocol.images import ImageSpec, KeyedRun
from dovetail_engine.protocol.step import SchedulerOutput


class FeatureSpan(NamedTuple):
    """Some rows of a run's features."""

    key: bytes
    first: int
    length: int


class RowChanges(NamedTuple):
    """Views of a step's columns, which hold what they would for text until they are changed."""

    tokens: np.ndarray
    features: np.ndarray
    """Each row's place among the step's `FeatureSpan`s, end to end, or -1."""
    horizons: np.ndarray | None
    rope_positions: np.ndarray | None
    """`[3, rows]`: the time, the row and the column."""


class _PromptRuns:
    """A prompt's runs as arrays, with one more that lies past every position."""

    def __init__(self, runs: Sequence[KeyedRun]) -> None:
        never = np.iinfo(np.int32).max
        grids = [each.run.grid for each in runs]
        self.keys = [each.key for each in runs]
        self.starts = np.array([*(each.run.start for each in runs), never])
        self.ends = np.array([*(each.run.end for each in runs), never])
        self.columns = np.array([grid.columns for grid in grids])
        self.shifts = np.cumsum([0, *(grid.tokens - max(grid) for grid in grids)])
        """Under M-RoPE, a run takes only as many positions as its longer side has tokens."""


class ImageRows:
    def __init__(self, spec: ImageSpec, slots: int) -> None:
        self._pad_token = spec.pad_token
        self._runs: dict[int, _PromptRuns] = {}
        self._ends = np.zeros(slots, np.int32)  # Of each slot's last run.
        self._shifts = np.zeros(slots, np.int32)  # Of the positions after that.

    def admit(self, step: SchedulerOutput) -> None:
        for slot in step.new_requests:
            self._runs.pop(slot, None)
            self._ends[slot] = self._shifts[slot] = 0
            if runs := step.image_runs.get(slot):
                self._runs[slot] = prompt = _PromptRuns(runs)
                self._ends[slot] = prompt.ends[-2]
                self._shifts[slot] = prompt.shifts[-1]

    def change(
        self, step: SchedulerOutput, positions: np.ndarray, rows: RowChanges
    ) -> list[FeatureSpan]:
        """Fill in the columns, and return the features that the step reads."""
        if not self._runs:
            return []
        slots, counts = np.asarray(step.slots), np.asarray(step.counts)
        if rows.rope_positions is not None:
            rows.rope_positions[:, : len(positions)] -= self._shifts[slots].repeat(counts)
        spans: list[FeatureSpan] = []
        first_rows = counts.cumsum() - counts
        for index in (np.asarray(step.starts) < self._ends[slots]).nonzero()[0]:
            own = first_rows[index] + np.arange(counts[index])
            taken = sum(span.length for span in spans)
            spans += self._change_chunk(self._runs[slots[index]], own, positions[own], rows, taken)
        return spans

    def _change_chunk(
        self,
        prompt: _PromptRuns,
        own: np.ndarray,
        positions: np.ndarray,
        rows: RowChanges,
        taken: int,
    ) -> list[FeatureSpan]:
        upcoming = prompt.ends.searchsorted(positions, side="right")
        inside = positions >= prompt.starts[upcoming]
        image_rows = own[inside]
        runs = upcoming[inside]
        offsets = positions[inside] - prompt.starts[runs]
        rows.features[image_rows] = taken + np.arange(len(image_rows))
        if self._pad_token is not None:
            rows.tokens[image_rows] = self._pad_token
        if rows.horizons is not None:
            rows.horizons[image_rows] = prompt.ends[runs] - 1
        if rows.rope_positions is not None:
            rows.rope_positions[:, own] = positions - prompt.shifts[upcoming]
            corner = prompt.starts[runs] - prompt.shifts[runs]
            down, across = np.divmod(offsets, prompt.columns[runs])
            rows.rope_positions[:, image_rows] = corner, corner + down, corner + across
        found = zip(*np.unique(runs, return_index=True, return_counts=True), strict=True)
        return [FeatureSpan(prompt.keys[run], int(offsets[at]), int(n)) for run, at, n in found]
