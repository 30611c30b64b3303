"""Continuous batching: computed tokens catch up with known tokens, under a budget for each step.

There is no prefill or decode phase. A prompt is a sequence that is far behind, and a preempted
sequence one that has fallen back to the start.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dovetail_engine.scheduling.capacity import Capacity
from dovetail_engine.scheduling.pages import PagePool
from dovetail_engine.scheduling.sequence import Sequence


class Slice(NamedTuple):
    """A sequence's share of a step: its tokens from `start` to `stop`."""

    sequence: Sequence
    start: int
    stop: int


class Scheduler:
    """First come, first served: `running` and then `waiting` are in order of arrival."""

    def __init__(self, capacity: Capacity, on_preempt: Callable[[], None]) -> None:
        self.pool = PagePool(capacity.pages)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._capacity = capacity
        self._on_preempt = on_preempt

    def schedule(self) -> list[Slice]:
        """Choose the next step. Its sequences are in flight until `complete`."""
        budget = self._capacity.max_batch_tokens
        slices: list[Slice] = []
        index = 0
        while budget and (index < len(self.running) or self._admit()):
            sequence = self.running[index]
            index += 1
            if sequence.in_flight:
                continue
            if not self._make_room(sequence):
                break
            stop = min(len(sequence.tokens), sequence.computed + budget)
            slices.append(Slice(sequence, sequence.computed, stop))
            sequence.in_flight = True
            budget -= stop - sequence.computed
        return slices

    def complete(self, slices: list[Slice]) -> None:
        for sequence, _, stop in slices:
            sequence.computed, sequence.in_flight = stop, False
        self._drop_finished()

    def abort(self, request_id: str) -> None:
        for sequence in self.running:
            sequence.finished |= sequence.request.id == request_id
        self.waiting = deque(s for s in self.waiting if s.request.id != request_id)
        self._drop_finished()

    def _missing_pages(self, sequence: Sequence) -> int:
        return self._capacity.pages_for(len(sequence.tokens)) - len(sequence.pages)

    def _admit(self) -> bool:
        """Start the next sequence if all its known tokens fit, so that none is begun in vain."""
        if not self.waiting or len(self.running) >= self._capacity.max_batch_size:
            return False
        if self._missing_pages(self.waiting[0]) > self.pool.free:
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Give a sequence pages for its known tokens, at the cost of the newest sequences."""
        missing = self._missing_pages(sequence)
        while missing > self.pool.free:
            if self.running[-1].in_flight:
                return False
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            self._on_preempt()
            if newest is sequence:
                return False
        sequence.pages.extend(self.pool.take(missing))
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.give_back(sequence.pages.tolist())
        del sequence.pages[:]
        sequence.computed = 0

    def _drop_finished(self) -> None:
        # A step in flight still writes to its pages, so they are freed only once it is complete.
        for sequence in [s for s in self.running if s.finished and not s.in_flight]:
            self._release(sequence)
            self.running.remove(sequence)
