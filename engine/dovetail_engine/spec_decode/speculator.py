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
"""Under `async_scheduling` a step that drafts overlaps no other, so it must gain this much."""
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

        `overlapped` is for `async_scheduling`, and `recurrent` for a model with recurrent states.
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
        self._least_gain = _LEAST_GAIN_IN_ORDER if overlapped else 0.0

    def affords_drafts(self, rows: int) -> bool:
        """Whether even a sure draft token would raise the rate of a step of this many rows."""
        return self._break_even(rows, rows) < 1

    def expects_drafts(self, drawing: list[S]) -> bool:
        """Whether drafts look worth waiting for, judged on a few sequences, one token early."""
        rows = len(drawing)
        if not (rows and self.affords_drafts(rows)):
            return False
        polled = drawing[:: -(-rows // _POLLED)]
        least = self._break_even(rows, rows)
        chances = [offer[0] for s in polled for offer in self._offers(s, MAX_DRAFT, least)[1:]]
        if sum(chances) >= self._least_gain * len(polled):
            return True
        if not (model := self.model):
            return False
        model.fade(drawing)
        hopes = {s: model.chance(s) for s in drawing if self._limit(s, MAX_DRAFT) > 1}
        chosen = self._worth_a_round(model, rows, rows, hopes, 0, 0.0)
        return bool(chosen) and sum(hopes[s] for s in chosen) >= self._least_gain * rows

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
        if self.model:
            offers = self._with_model(self.model, offers, ready, rows, room)
        drafts: dict[S, list[int]] = {}
        drafted = 0
        gain = 0.0
        # Chances only fall along a draft, and the sort is stable, so each is taken in order.
        for chance, sequence, token in sorted(offers, key=lambda offer: -offer[0])[:room]:
            if chance < self._break_even(rows + drafted, rows + gain):
                break
            drafts.setdefault(sequence, []).append(token)
            drafted = drafted + 1
            gain = gain + chance
        return drafts if gain >= self._least_gain * rows else {}

    def release(self, sequence: Draftable) -> None:
        """The sequence is about to lose its slot."""
        self._drafters.pop(sequence, None)
        if self.model:
            self.model.release(sequence)

    def _with_model(
        self, model: ModelDrafter, offers: list[_Offer[S]], ready: list[S], rows: int, room: int
    ) -> list[_Offer[S]]:
        model.learn(ready)
        matched = {sequence for chance, sequence, _ in offers if chance >= model.chance(sequence)}
        limits = {s: limit for s in ready if s not in matched and (limit := self._limit(s, room))}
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
        return max(min(self._max_draft, room, sequence.max_tokens - sequence.generated - 1), 0)

    def _offers(self, sequence: S, room: int, least: float) -> list[_Offer[S]]:
        if not (limit := self._limit(sequence, room)):
            return []
        return _chained(sequence, self._drafters[sequence].propose(sequence.tokens, limit), least)


def _chained(sequence: S, draft: Iterable[DraftToken], least: float) -> list[_Offer[S]]:
    offers = []
    chance = 1.0
    for each in draft:
        if (chance := chance * each.chance) < least:
            break
        offers.append((chance, sequence, each.token))
    return offers
