"""One step in flight: what it asks of the model, and how its picks become tokens."""

import itertools
from collections import abc
from dataclasses import dataclass

from dovetail_engine.core.planner import Planner
from dovetail_engine.core.scheduler import Slice
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import Draw, SampledToken
from dovetail_engine.worker.model_runner import Chunk
from dovetail_engine.worker.worker import Order, Scoring


@dataclass
class _Cursor:
    """A sequence's next position in this step, and the guesses from there on."""

    sequence: Sequence
    row: int
    draft: abc.Sequence[int]

    @property
    def offsets(self) -> range:
        return range(len(self.draft) + 1)

    @property
    def positions(self) -> int:
        """How many can be drawn at once. A stateful rule must see each token before the next."""
        return 1 if self.sequence.stateful else len(self.draft) + 1


class Step:
    """Each position is drawn as it would be with no draft, and a guess is only compared with it.

    So no rule ever rolls back, and speculation cannot change an answer at any temperature.
    """

    def __init__(self, slices: list[Slice], planner: Planner) -> None:
        self.slices, self._planner = slices, planner
        self.chunks = [Chunk([*s.tokens[a:b], *draft], a, s.pages) for s, a, b, draft in slices]
        self.rows = 0
        self._cursors: list[_Cursor] = []
        self._scorings: dict[Sequence, Scoring] = {}
        for sequence, start, stop, draft in slices:
            if (scores := sequence.prompt_scores) is not None:
                # Tokens that were scored before a preemption are not scored again.
                targets = sequence.request.prompt[len(scores) + 1 : stop + 1]
                top = sequence.params.prompt_logprobs or 0
                self._scorings[sequence] = Scoring(self.rows + len(scores) - start, targets, top)
            self.rows += stop - start
            if stop == len(sequence.tokens) and sequence.max_tokens:
                self._cursors.append(_Cursor(sequence, self.rows - 1, draft))
            self.rows += len(draft)
        self._owners = {c.row + i: c.sequence for c in self._cursors for i in c.offsets}

    @property
    def open_rows(self) -> list[int]:
        """The rows that may still give a token."""
        return [c.row + ahead for c in self._cursors for ahead in c.offsets]

    def order(self) -> Order:
        return Order(self.draws(), list(self._scorings.values()))

    def draws(self) -> list[Draw]:
        self._planner.fill_masks(cursor.sequence for cursor in self._cursors)
        return [
            Draw(self._planner.plan(c.sequence, ahead), c.row + ahead, c.sequence.request.id)
            for c in self._cursors
            for ahead in range(c.positions)
        ]

    def wanted(self, draw: Draw) -> bool:
        return not self._owners[draw.state].aborted

    def keep_scores(self, scores: list[list[TokenEvent]]) -> None:
        for sequence, events in zip(self._scorings, scores, strict=True):
            assert sequence.prompt_scores is not None
            sequence.prompt_scores += events

    def verify(
        self, picks: abc.Iterable[SampledToken | None]
    ) -> abc.Iterator[tuple[Sequence, SampledToken]]:
        """The picks that stand, from the answer to `draws`. Commit each before taking the next."""
        cursors, self._cursors, picks = self._cursors, [], iter(picks)
        for cursor in cursors:
            sequence = cursor.sequence
            for pick in list(itertools.islice(picks, cursor.positions)):
                if pick is None or sequence.finished:
                    break
                if not (cursor.draft and pick.event):
                    yield sequence, pick
                    break
                if pick.event.token != cursor.draft[0]:
                    yield sequence, pick._replace(verification="rejected")
                    break
                origin = "draft" if pick.origin == "decoded" else pick.origin
                yield sequence, pick._replace(origin=origin, verification="accepted")
                cursor.row, cursor.draft = cursor.row + 1, cursor.draft[1:]
            else:
                if not sequence.finished:
                    self._cursors.append(cursor)
