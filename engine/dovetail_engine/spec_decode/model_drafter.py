"""Drafts with a model, a token at a time for all sequences, for as long as that pays.

A draft token is drawn with the settings and the noise of the position that it guesses. Where the
two models' logits are close, the same noise picks the same token, at any temperature.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from dovetail_engine.cache.manager import KVCacheManager
from dovetail_engine.control import DraftModelInfo
from dovetail_engine.protocol.cells import TokenCells
from dovetail_engine.protocol.step import MAX_DRAFTING, DraftInput, ModelOutput, SchedulerOutput
from dovetail_engine.spec_decode.draft_cache import DraftCache, OwnCache, Running, SharedCache
from dovetail_engine.spec_decode.drafters import DraftToken
from dovetail_engine.spec_decode.step_cost import StepCost

_FIRST_CHANCE = 0.7
_PRIOR_WEIGHT = 4
_MEMORY = 0.98
_ROUND_SECONDS = 0.1
_FEWEST_ROWS = 48
_LEVELS = 8  # A chance is learnt for each of this many levels of the draft model's confidence.


@dataclass(slots=True)
class _Rate:
    """A share of hits that forgets, so that it returns to its prior when it is not tested."""

    prior: float = _FIRST_CHANCE
    hits: float = 0.0
    tries: float = 0.0

    @property
    def value(self) -> float:
        return (self.hits + _PRIOR_WEIGHT * self.prior) / (self.tries + _PRIOR_WEIGHT)

    def fade(self, memory: float) -> None:
        self.hits = self.hits * memory
        self.tries = self.tries * memory

    def record(self, hit: bool) -> None:
        self.hits = self.hits + hit
        self.tries = self.tries + 1


@dataclass(slots=True)
class _Record:
    """How a sequence's drafts have fared, and its last one, which began at position `start`."""

    rate: _Rate = field(default_factory=_Rate)
    start: int = 0
    draft: list[tuple[int, _Rate]] = field(default_factory=list)
    settings: tuple[float, ...] = ()
    """Those of its draws on the device, which are the same at every position."""


S = TypeVar("S", bound=Running)


class ModelDrafter:
    def __init__(
        self,
        model: DraftModelInfo,
        run: Callable[[DraftInput], ModelOutput],
        pages: KVCacheManager,
        cells: TokenCells,
        prefix_cache: bool,
    ) -> None:
        """`run` is the executor's `draft`. `pages` are those of the model that it drafts for."""
        self.capacity = capacity = model.capacity
        self._relative_size = model.relative_size
        self._run = run
        self._cells = cells
        self._cost = StepCost()
        self.cache: DraftCache = (
            SharedCache(pages) if model.shares_cache else OwnCache(capacity, cells, prefix_cache)
        )
        self._records: dict[Running, _Record] = {}
        self._levels = [_Rate(0.4 + 0.6 * (level + 0.5) / _LEVELS) for level in range(_LEVELS)]

    def chance(self, sequence: Running) -> float:
        """The chance that its next draft token is accepted."""
        record = self._records.get(sequence)
        return record.rate.value if record else _FIRST_CHANCE

    def round_cost(self, sequences: int, step_seconds: float | None) -> float:
        """What a token for each of this many sequences takes, as a share of the model's step."""
        seconds = self._cost.seconds(sequences)
        return seconds / step_seconds if seconds and step_seconds else self._relative_size

    def learn(self, sequences: Sequence[Running]) -> None:
        """Compare their last drafts with what came, once in each step that could draft."""
        for sequence in sequences:
            if record := self._records.get(sequence):
                record.rate.fade(_MEMORY)  # So one whose drafts failed is tried again in time.
                came = sequence.tokens[record.start :]
                for (token, level), true in zip(record.draft, came, strict=False):
                    level.fade(_MEMORY**0.25)
                    level.record(token == true)
                    record.rate.record(token == true)
                    if token != true:
                        break
                record.draft = []

    def draft(
        self,
        limits: Mapping[S, int],
        worth_a_round: Callable[[dict[S, float], int, float], list[S]],
    ) -> dict[S, list[DraftToken]]:
        """`worth_a_round` chooses who gets another token.

        It is given the chance of each such token, and the count and the total chance so far.
        """
        drafts: dict[S, list[DraftToken]] = {}
        reach = dict.fromkeys(limits, 1.0)
        drafted = 0
        gain = 0.0
        while chosen := worth_a_round(
            {s: r * self.chance(s) for s, r in reach.items()}, drafted, gain
        ):
            before = reach
            reach = {}
            for sequence, token in self._round(chosen, drafts).items():
                drafts.setdefault(sequence, []).append(token)
                drafted = drafted + 1
                gain = gain + before[sequence] * token.chance
                if len(drafts[sequence]) < limits[sequence]:
                    reach[sequence] = before[sequence] * token.chance
        return drafts

    def release(self, sequence: Running) -> None:
        self._records.pop(sequence, None)
        self.cache.release(sequence)

    def _record(self, sequence: Running) -> _Record:
        if (record := self._records.get(sequence)) is None:
            self._records[sequence] = record = _Record()
        return record

    def _affordable_rows(self) -> int:
        """A draft model reads a long prompt in chunks that do not pause the streams for long."""
        rows = self.capacity.max_batch_tokens
        while rows > _FEWEST_ROWS and (self._cost.seconds(rows) or 1) > _ROUND_SECONDS:
            rows //= 2
        return rows

    def _next_pass(
        self, chosen: list[S], drafts: Mapping[S, list[DraftToken]]
    ) -> tuple[SchedulerOutput, dict[S, int]]:
        """A pass for these sequences, and the row of each that it can draw a token for."""
        step = SchedulerOutput()
        drawing = {}
        rows = self._affordable_rows()
        chosen = chosen[: min(rows, MAX_DRAFTING)]
        for index, sequence in enumerate(chosen):
            so_far = [each.token for each in drafts.get(sequence, ())]
            room = rows - len(step.tokens) - (len(chosen) - 1 - index)  # The rest need a row each.
            if self.cache.schedule(sequence, so_far, step, room):
                drawing[sequence] = len(step.tokens) - 1
        return step, drawing

    def _round(self, chosen: list[S], drafts: Mapping[S, list[DraftToken]]) -> dict[S, DraftToken]:
        started = time.perf_counter()
        step, drawing = self._next_pass(chosen, drafts)
        if not step.tokens:
            return {}
        settings = [s.metadata(s.generated + len(drafts.get(s, ()))) for s in drawing]
        output = self._run(DraftInput(step, [*drawing.values()], settings))
        if output.error:
            return {}
        tokens = {}
        if drawing:  # Only then has the device been waited for.
            self._cost.record(len(step.tokens), time.perf_counter() - started)
        for sequence, (token, confidence) in zip(drawing, output.drafts, strict=True):
            if token >= 0:
                record = self._record(sequence)
                level = self._levels[min(int(confidence * _LEVELS), _LEVELS - 1)]
                record.start = len(sequence.tokens)
                record.draft.append((token, level))
                tokens[sequence] = DraftToken(token, level.value)
        return tokens
