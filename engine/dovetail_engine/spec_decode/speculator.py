"""Chooses which draft tokens are worth a row in the next step."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol, TypeVar

from dovetail_engine.protocol.step import MAX_DRAFT
from dovetail_engine.spec_decode.draft_cache import Running
from dovetail_engine.spec_decode.drafters import DraftToken, SuffixDrafter
from dovetail_engine.spec_decode.model_drafter import ModelDrafter
from dovetail_engine.spec_decode.step_cost import StepCost
from dovetail_kernels.interface.recurrent import MAX_UNSETTLED

_MARGIN = 0.05  # This covers what a row costs outside the layers.
_LEAST_GAIN_IN_ORDER = 0.25
"""Under `async_scheduling`, drafts that make steps run in order must gain this much.

Those are n-gram matches, which need the last token, and any draft under a stateful rule.
"""
_LONGEST_RECURRENT_AHEAD = MAX_UNSETTLED // 2 - 1
"""A recurrent state's log must hold two steps, each of a token and its draft."""
_POLLED = 8
_SEARCHED = 32
"""A step looks for new matches in about this many sequences, so the others cost no host time."""


class Draftable(Running, Protocol):
    """What the speculator needs of a sequence."""

    max_tokens: int
    stateful: bool


S = TypeVar("S", bound=Draftable)
_Offer = tuple[float, S, int]
"""A sequence's draft token, after the chance that it and all before it are accepted."""


class Speculator:
    def __init__(
        self,
        *,
        can_resample: bool,
        model: ModelDrafter | None = None,
        cost: StepCost | None = None,
        overlapped: bool = False,
        recurrent: bool = False,
    ) -> None:
        """A draft under a stateful rule can be verified only if the executor `can_resample`.

        `overlapped` is for `async_scheduling`, under which `model` must draft on the device.
        `recurrent` is for a model with recurrent states.
        """
        self.cost = cost or StepCost()
        self.model = model
        """It drafts for the sequences whose suffix matches are less sure than it is."""
        self._drafters: defaultdict[Draftable, SuffixDrafter] = defaultdict(SuffixDrafter)
        self._can_resample = can_resample
        self._offering: set[Draftable] = set()  # These are asked in every step, the others in turn.
        self._steps = 0
        recurrent = recurrent or bool(model and model.capacity.states)
        self._max_draft = MAX_UNSETTLED - 1 if recurrent else MAX_DRAFT
        self._max_model_draft = (
            _LONGEST_RECURRENT_AHEAD if recurrent and overlapped else self._max_draft
        )
        self._overlapped = overlapped

    def affords_drafts(self, rows: int) -> bool:
        """Whether even a sure draft token would raise the rate of a step of this many rows."""
        return self._break_even(rows, rows) < 1

    def expects_matches(self, drawing: list[S]) -> bool:
        """Whether n-gram drafts look worth waiting for, judged on a few sequences, a step early."""
        rows = len(drawing)
        if not (rows and self.affords_drafts(rows)):
            return False
        polled = drawing[:: -(-rows // _POLLED)]
        least = self._break_even(rows, rows)
        offers = [offer for s in polled for offer in self._offers(s, MAX_DRAFT, least)[1:]]
        return self._matches_pay(offers, polled, len(polled))

    def drafts(self, ready: list[S], rows: int, room: int) -> dict[S, list[int]]:
        """Add up to `room` draft tokens to a step of `rows` rows, while each raises its rate."""
        if room <= 0 or (least := self._break_even(rows, rows)) >= 1:
            return {}
        period = -(-len(ready) // _SEARCHED)
        offering = self._offering
        asked = [s for i, s in enumerate(ready) if s in offering or not (self._steps + i) % period]
        offers = [offer for sequence in asked for offer in self._offers(sequence, room, least)]
        self._offering = {sequence for _, sequence, _ in offers}
        self._steps = self._steps + 1
        if not (offers or self.model):
            return {}
        if self._overlapped and not self._matches_pay(self._best(offers, rows, room), ready, rows):
            offers = []
        if self.model:
            offers = self._with_model(self.model, offers, ready, rows, room)
        return _by_sequence(self._best(offers, rows, room))

    def drafts_ahead(self, ready: list[S], rows: int, room: int) -> dict[S, list[int]]:
        """`drafts` for a step that starts before the last one's tokens are read."""
        if room <= 0 or not self.model:
            return {}
        offers = self._with_model(self.model, [], ready, rows, room)
        return _by_sequence(self._best(offers, rows, room))

    def release(self, sequence: Draftable) -> None:
        """The sequence is about to lose its slot."""
        self._drafters.pop(sequence, None)
        if self.model:
            self.model.release(sequence)

    def _best(self, offers: list[_Offer[S]], rows: int, room: int) -> list[_Offer[S]]:
        """The surest offers, for as long as each raises the step's rate."""
        # Chances only fall along a draft, and the sort is stable, so each is taken in order.
        best = sorted(offers, key=lambda offer: -offer[0])[:room]
        gain = 0.0
        for drafted, (chance, _, _) in enumerate(best):
            if chance < self._break_even(rows + drafted, rows + gain):
                return best[:drafted]
            gain = gain + chance
        return best

    def _model_gain(self, sequence: S) -> float:
        """About how many tokens the model's draft adds to a sequence's step."""
        chance = self.model.chance(sequence) if self.model else 0.0
        return chance + chance**2 + chance**3

    def _pays_in_order(self, gain: float, ready: list[S], rows: int) -> bool:
        """Whether `gain` more tokens are worth more than running ahead with the model's drafts."""
        if gain < _LEAST_GAIN_IN_ORDER * rows:
            return False
        ahead = sum(self._model_gain(s) for s in ready if not s.stateful) if self.model else 0
        return gain >= _LEAST_GAIN_IN_ORDER * (rows + ahead)

    def _matches_pay(self, offers: list[_Offer[S]], ready: list[S], rows: int) -> bool:
        gains: defaultdict[S, float] = defaultdict(float)
        for chance, sequence, _ in offers:
            gains[sequence] += chance
        gain = sum(max(gain - self._model_gain(s), 0) for s, gain in gains.items())
        return self._pays_in_order(gain, ready, rows)

    def _with_model(
        self, model: ModelDrafter, offers: list[_Offer[S]], ready: list[S], rows: int, room: int
    ) -> list[_Offer[S]]:
        model.learn(ready)
        matched = {sequence for chance, sequence, _ in offers if chance >= model.chance(sequence)}
        if self._overlapped and not matched:
            stateful_gain = sum(self._model_gain(s) for s in ready if s.stateful)
            if not self._pays_in_order(stateful_gain, ready, rows):
                ready = [sequence for sequence in ready if not sequence.stateful]
        most = min(room, self._max_model_draft)
        limits = {s: limit for s in ready if s not in matched and (limit := self._limit(s, most))}
        drafts = model.draft(limits, functools.partial(self._worth_a_round, model, rows, room))
        offers = [offer for offer in offers if offer[1] not in drafts]
        return offers + [offer for s, draft in drafts.items() for offer in _chained(s, draft, 0.0)]

    def _worth_a_round(
        self,
        model: ModelDrafter,
        rows: int,
        room: int,
        hopes: dict[S, float],
        drafted: int,
        gain: float,
    ) -> list[S]:
        """The sequences whose next draft tokens pay for their rows and for a pass of `model`."""
        useful = rows + gain
        least = self._break_even(rows + drafted, rows + gain)
        chosen = [sequence for sequence, hope in hopes.items() if hope > least][: room - drafted]
        if not chosen:
            return []
        cost = model.round_cost(len(chosen), self.cost.seconds(rows + drafted))
        return chosen if sum(hopes[s] - least for s in chosen) > useful * cost else []

    def _break_even(self, rows: int, useful: float) -> float:
        """The chance at which one more row pays, in a step that is expected to give `useful`."""
        return useful * self.cost.of_next_row(rows) + _MARGIN

    def _limit(self, sequence: S, room: int) -> int:
        if sequence.stateful and not self._can_resample:
            return 0
        left = sequence.max_tokens - sequence.generated - sequence.awaited
        return max(min(self._max_draft, room, left - 1), 0)

    def _offers(self, sequence: S, room: int, least: float) -> list[_Offer[S]]:
        if not (limit := self._limit(sequence, room)):
            return []
        return _chained(sequence, self._drafters[sequence].propose(sequence.tokens, limit), least)


def _by_sequence(offers: list[_Offer[S]]) -> dict[S, list[int]]:
    drafts: dict[S, list[int]] = {}
    for _, sequence, token in offers:
        drafts.setdefault(sequence, []).append(token)
    return drafts


def _chained(sequence: S, draft: Iterable[DraftToken], least: float) -> list[_Offer[S]]:
    offers = []
    chance = 1.0
    for each in draft:
        if (chance := chance * each.chance) < least:
            break
        offers.append((chance, sequence, each.token))
    return offers
