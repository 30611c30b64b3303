"""Continuous batching: computed tokens catch up with known tokens, under a budget for each step.

There is no prefill or decode phase. A prompt is a sequence that is far behind, and a preempted
sequence one that has fallen back to the start.
"""

from collections import abc, deque
from typing import NamedTuple

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.page_pool import PagePool, extend_hashes
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.spec_decode.drafters import DRAFTERS
from dovetail_engine.spec_decode.speculator import Speculator


class Slice(NamedTuple):
    """A sequence's share of a step: its tokens from `start` to `stop`, then guesses at more."""

    sequence: Sequence
    start: int
    stop: int
    draft: abc.Sequence[int] = ()


class Scheduler:
    """First come, first served: `running` and then `waiting` are in order of arrival."""

    def __init__(
        self,
        capacity: Capacity,
        options: EngineOptions,
        on_preempt: abc.Callable[[], None],
        on_leave: abc.Callable[[Sequence], None],
    ) -> None:
        self._prefix_cache, self._stages = options.prefix_cache, options.stages
        self.pool = PagePool(capacity.pages)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._capacity = capacity
        self._on_preempt, self._on_leave = on_preempt, on_leave
        drafter = DRAFTERS.get(options.speculation)
        self.speculation = drafter and Speculator(drafter, capacity.draws, options.stages == 1)

    def schedule(self) -> list[Slice]:
        """Choose the next step. Its sequences are in flight until `complete`."""
        budget = self._capacity.max_batch_tokens
        # A step leaves sequences enough for one in each of the other stages.
        batch = min(len(self.running) + len(self.waiting), self._capacity.max_batch_size)
        seats = -(-batch // self._stages)
        slices: list[Slice] = []
        index = 0
        while budget and len(slices) < seats and (index < len(self.running) or self._admit()):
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
        return self._with_drafts(slices, budget)

    def complete(self, slices: list[Slice], succeeded: bool) -> None:
        size = self._capacity.page_size
        for sequence, start, stop, draft in slices:
            # Guesses that came true are computed. The others' places are written again.
            reached = min(stop + len(draft), max(stop, len(sequence.tokens) - 1))
            sequence.computed, sequence.in_flight = reached if succeeded else start, False
            if self._prefix_cache:
                for index in range(start // size, sequence.computed // size):
                    self.pool.publish(sequence.pages[index], self._hashes(sequence)[index])
        self._drop_finished()

    def record_cost(self, rows: int, seconds: float) -> None:
        if self.speculation:
            self.speculation.cost.record(rows, seconds)

    def abort(self, request_id: str) -> None:
        for sequence in self.running:
            sequence.finished |= sequence.request.id == request_id
        self.waiting = deque(s for s in self.waiting if s.request.id != request_id)
        self._drop_finished()

    def _with_drafts(self, slices: list[Slice], budget: int) -> list[Slice]:
        """Drafts get what is left of the step and of the pages. They never push anything out."""
        if not (self.speculation and slices):
            return slices
        ready = [s for s, _, stop, _ in slices if stop == len(s.tokens) and s.prompt_scores is None]
        drafts = self.speculation.drafts(ready, self._capacity.max_batch_tokens - budget, budget)
        for sequence, draft in drafts.items():
            places = (len(sequence.pages) + self.pool.free) * self._capacity.page_size
            del draft[places - len(sequence.tokens) :]
            needed = self._capacity.pages_for(len(sequence.tokens) + len(draft))
            sequence.pages.extend(self.pool.take(needed - len(sequence.pages)))
        return [s._replace(draft=drafts[s.sequence]) if s.sequence in drafts else s for s in slices]

    def _missing_pages(self, sequence: Sequence) -> int:
        return self._capacity.pages_for(len(sequence.tokens)) - len(sequence.pages)

    def _admit(self) -> bool:
        """Start the next sequence if all its known tokens fit, so that none is begun in vain."""
        if not self.waiting or len(self.running) >= self._capacity.max_batch_size:
            return False
        sequence, size = self.waiting[0], self._capacity.page_size
        # The last token is always computed, for its logits, and scoring needs every row.
        reads_cache = self._prefix_cache and sequence.prompt_scores is None
        hashes = self._hashes(sequence)[: (len(sequence.tokens) - 1) // size] if reads_cache else []
        found = self.pool.find(hashes)
        if len(found) < len(hashes) and self._is_coming(len(found), hashes[len(found)]):
            return False
        if self._missing_pages(sequence) - len(found) > self.pool.free_beside(found):
            return False
        self.pool.hold(found)
        sequence.pages.extend(found)
        sequence.computed = len(found) * size
        if not sequence.started:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
        self.running.append(self.waiting.popleft())
        return True

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        salt = sequence.params.cache_salt or ""
        extend_hashes(sequence.page_hashes, sequence.tokens, self._capacity.page_size, salt)
        return sequence.page_hashes

    def _is_coming(self, index: int, digest: bytes) -> bool:
        """Whether a running sequence is about to fill this page. So `n` choices share a prompt."""
        end = (index + 1) * self._capacity.page_size
        return any(
            other.computed < end and other.page_hashes[index : index + 1] == [digest]
            for other in self.running
        )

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
            self._on_leave(sequence)
