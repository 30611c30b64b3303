"""Chooses which draft tokens are worth a row in the next step."""

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

from dovetail_engine.spec_decode.drafters import Drafter

MAX_DRAFT = 16

_MARGIN = 0.05  # This covers what a row costs outside the layers.
_LEAST_GAIN_IN_ORDER = 0.25
"""Under `async_scheduling` a step that drafts overlaps no other, so it must gain this much."""
_POLLED = 8
_SEARCHED = 32
"""A step looks for new matches in about this many sequences, so the others cost no host time."""


class StepCost:
    """A step takes about `sqrt((knee · read)² + rows²)`: reading weights, and arithmetic.

    `read` is the weights that the rows read, over those that one row reads. For a dense model it is
    1, so below the knee more rows are nearly free, and above it each has its full price. With
    experts, each of the first rows brings more weights. The knee is fitted to the fastest steps
    seen, since other work on the machine only ever adds time.
    """

    def __init__(self, weights_read: Callable[[int], float] = lambda _: 1.0) -> None:
        self.knee = 4.0
        self._read = functools.cache(lambda rows: weights_read(rows) / weights_read(1))
        self._fastest: dict[int, float] = {}

    def record(self, rows: int, seconds: float) -> None:
        fastest = self._fastest
        if seconds >= fastest.get(rows, float("inf")):
            return
        fastest[rows] = seconds
        few, many = min(fastest), min(fastest, key=lambda count: fastest[count] / count)
        if many >= 4 * few and fastest[many] > fastest[few]:
            slower = (fastest[many] / fastest[few]) ** 2
            if (by_arithmetic := slower * self._read(few) ** 2 - self._read(many) ** 2) > 0:
                self.knee = max((many**2 - slower * few**2) / by_arithmetic, 0) ** 0.5

    def of_next_row(self, rows: int) -> float:
        """The cost of one more row, as a share of the whole step."""
        reading, with_next = (self.knee * self._read(count) for count in (rows, rows + 1))
        return (reading * (with_next - reading) + rows) / (reading**2 + rows**2)


class Draftable(Protocol):
    """What the speculator needs of a sequence."""

    tokens: list[int]
    max_tokens: int
    stateful: bool
    drafter: Drafter | None

    @property
    def generated(self) -> int: ...


S = TypeVar("S", bound=Draftable)


class Speculator:
    def __init__(
        self,
        new_drafter: Callable[[], Drafter],
        can_resample: bool,
        overlapped: bool = False,
        cost: StepCost | None = None,
        max_draft: int = MAX_DRAFT,
    ) -> None:
        """A draft under a stateful rule can be verified only if the executor `can_resample`."""
        self.cost = cost or StepCost()
        self._new_drafter, self._can_resample = new_drafter, can_resample
        self._offering: set[Draftable] = set()  # These are asked in every step, the others in turn.
        self._steps, self._max_draft = 0, max_draft
        self._least_gain = _LEAST_GAIN_IN_ORDER if overlapped else 0.0

    def affords_drafts(self, rows: int) -> bool:
        """Whether even a sure draft token would raise the rate of a step of this many rows."""
        return self._break_even(rows, rows) < 1

    def expects_drafts(self, drawing: list[S]) -> bool:
        """Whether drafts look worth waiting for, judged on a few sequences, one token early."""
        rows = len(drawing)
        if not (rows and self.affords_drafts(rows)):
            return False
        polled, least = drawing[:: -(-rows // _POLLED)], self._break_even(rows, rows)
        chances = [offer[0] for s in polled for offer in self._offers(s, MAX_DRAFT, least)[1:]]
        return sum(chances) >= self._least_gain * len(polled)

    def drafts(self, ready: list[S], rows: int, room: int) -> dict[S, list[int]]:
        """Add up to `room` draft tokens to a step of `rows` rows, while each raises its rate."""
        if room <= 0 or (least := self._break_even(rows, rows)) >= 1:
            return {}
        period, offering = -(-len(ready) // _SEARCHED), self._offering
        asked = [s for i, s in enumerate(ready) if s in offering or not (self._steps + i) % period]
        offers = [offer for sequence in asked for offer in self._offers(sequence, room, least)]
        self._offering, self._steps = {sequence for _, sequence, _ in offers}, self._steps + 1
        drafts: dict[S, list[int]] = {}
        drafted, gain = 0, 0.0
        # Chances only fall along a draft, and the sort is stable, so each is taken in order.
        for chance, sequence, token in sorted(offers, key=lambda offer: -offer[0])[:room]:
            if chance < self._break_even(rows + drafted, rows + gain):
                break
            drafts.setdefault(sequence, []).append(token)
            drafted, gain = drafted + 1, gain + chance
        return drafts if gain >= self._least_gain * rows else {}

    def _break_even(self, rows: int, useful: float) -> float:
        """The chance at which one more row pays, in a step that is expected to give `useful`."""
        return useful * self.cost.of_next_row(rows) + _MARGIN

    def _offers(self, sequence: S, room: int, least: float) -> list[tuple[float, S, int]]:
        """Draft tokens, each with the chance that it and all before it are accepted."""
        limit = min(self._max_draft, room, sequence.max_tokens - sequence.generated - 1)
        if limit <= 0 or (sequence.stateful and not self._can_resample):
            return []
        sequence.drafter = sequence.drafter or self._new_drafter()
        offers, chance = [], 1.0
        for draft in sequence.drafter.propose(sequence.tokens, limit):
            if (chance := chance * draft.chance) < least:
                break
            offers.append((chance, sequence, draft.token))
        return offers
