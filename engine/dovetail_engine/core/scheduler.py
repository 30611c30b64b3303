"""Continuous batching: computed tokens catch up with known tokens, under a budget for each step.

There is no prefill or decode phase. A prompt is a sequence that is far behind, and a preempted
sequence is one that has fallen back to the start.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.manager import KVCacheManager
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.step import SchedulerOutput
from dovetail_engine.spec_decode.speculator import Speculator


class ScheduledBatch(NamedTuple):
    """What is sent to the executor, and the sequences that it stands for, in the same order."""

    output: SchedulerOutput
    sequences: list[Sequence]
    drafts: dict[Sequence, list[int]]
    """The draft tokens that follow some sequences' known tokens in `output`."""


class Scheduler:
    """First come, first served: `running` and then `waiting` are in order of arrival."""

    def __init__(
        self,
        capacity: Capacity,
        options: EngineOptions,
        speculator: Speculator | None,
        on_preempt: Callable[[], None],
        on_leave: Callable[[Sequence], None],
    ) -> None:
        self.cache, self.speculator = KVCacheManager(capacity), speculator
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.free_slots = list(reversed(range(capacity.max_batch_size)))
        self._capacity, self._prefix_cache = capacity, options.prefix_cache
        self._on_preempt, self._on_leave = on_preempt, on_leave

    def schedule(self, max_in_flight: int) -> ScheduledBatch | None:
        """Choose the next step. Its sequences are in flight until `complete`."""
        budget = self._capacity.max_batch_tokens
        # A step leaves enough sequences for each of the other steps that can be in flight.
        batch = min(len(self.running) + len(self.waiting), self._capacity.max_batch_size)
        most = -(-batch // max_in_flight)
        chosen: dict[Sequence, int] = {}  # For each, the position that it computes up to.
        admitted: list[Sequence] = []
        index = 0
        while budget and len(chosen) < most:
            if index == len(self.running):
                if not self._admit():
                    break
                admitted.append(self.running[index])
            sequence = self.running[index]
            index += 1
            if sequence.in_flight:
                continue
            if len(sequence.tokens) > sequence.table.covered and not self._make_room(sequence):
                break
            chosen[sequence] = stop = min(len(sequence.tokens), sequence.computed + budget)
            sequence.in_flight = True
            budget -= stop - sequence.computed
        return self._batch(chosen, admitted, self._drafts(chosen, budget)) if chosen else None

    def complete(self, batch: ScheduledBatch, succeeded: bool) -> None:
        """Take a step's sequences out of flight. A step that failed ends them all."""
        size = self._capacity.page_size
        for sequence, count in zip(batch.sequences, batch.output.counts, strict=True):
            sequence.in_flight = False
            if not succeeded:
                sequence.finished = True
                continue
            # The last known token is still to be run. Rejected drafts' places are written again.
            start = sequence.computed
            sequence.computed = min(start + count, len(sequence.tokens) - 1)
            if self._prefix_cache and sequence.computed // size > start // size:
                filled = range(start // size, sequence.computed // size)
                self.cache.publish(sequence.table, self._hashes(sequence), filled)
            self.cache.free_unneeded(sequence.table, sequence.computed)
        self._drop_finished()

    def abort(self, request_id: str) -> None:
        for sequence in self.running:
            sequence.finished |= sequence.request.id == request_id
        self.waiting = deque(s for s in self.waiting if s.request.id != request_id)
        self._drop_finished()

    def _batch(
        self,
        chosen: dict[Sequence, int],
        admitted: list[Sequence],
        drafts: dict[Sequence, list[int]],
    ) -> ScheduledBatch:
        new_requests = {sequence.table.slot: sequence.metadata(0) for sequence in admitted}
        output = SchedulerOutput(new_requests=new_requests, page_updates=self.cache.take_updates())
        for sequence, stop in chosen.items():
            before = len(output.tokens)
            output.tokens.extend(sequence.tokens[sequence.computed : stop])
            output.tokens.extend(drafts.get(sequence, ()))
            output.slots.append(sequence.table.slot)
            output.starts.append(sequence.computed)
            output.counts.append(len(output.tokens) - before)
        return ScheduledBatch(output, list(chosen), drafts)

    def _drafts(self, chosen: dict[Sequence, int], budget: int) -> dict[Sequence, list[int]]:
        """Drafts get what is left of the step, its logits and the pages. They preempt no one."""
        if not (self.speculator and chosen):
            return {}
        sampling = [s for s, stop in chosen.items() if stop == len(s.tokens)]
        room = min(budget, self._capacity.max_sampled_rows - len(sampling))
        ready = [sequence for sequence in sampling if sequence.prompt_scores is None]
        drafts = self.speculator.drafts(ready, self._capacity.max_batch_tokens - budget, room)
        for sequence, draft in drafts.items():
            table, known = sequence.table, len(sequence.tokens)
            while draft and self.cache.missing(table, known + len(draft)) > self.cache.pool.free:
                draft.pop()
            self.cache.extend(table, known + len(draft))
        return drafts

    def _admit(self) -> bool:
        """Start the next sequence if its known tokens fit, so that none is begun in vain."""
        if not (self.waiting and self.free_slots):
            return False
        sequence, size = self.waiting[0], self._capacity.page_size
        # The last token is always computed, for its logits, and scoring needs every row.
        reads_cache = self._prefix_cache and sequence.prompt_scores is None
        hashes = self._hashes(sequence)[: (len(sequence.tokens) - 1) // size] if reads_cache else []
        hits = self.cache.cached_prefix(hashes)
        if hits < len(hashes) and self._is_coming(hits, hashes[hits]):
            return False
        table = self.cache.admit(self.free_slots[-1], hashes[:hits], len(sequence.tokens))
        if table is None:
            return False
        self.free_slots.pop()
        sequence.table, sequence.computed = table, hits * size
        if not sequence.started:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
        self.running.append(self.waiting.popleft())
        return True

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        sequence.page_hashes.catch_up(sequence.tokens, self._capacity.page_size)
        return sequence.page_hashes

    def _is_coming(self, index: int, digest: bytes) -> bool:
        """Whether a running sequence is about to fill this page. So `n` choices share a prompt."""
        end = (index + 1) * self._capacity.page_size
        return any(
            other.computed < end and other.page_hashes[index : index + 1] == [digest]
            for other in self.running
        )

    def _make_room(self, sequence: Sequence) -> bool:
        """Give a sequence pages for its known tokens, preempting the newest if need be."""
        missing = self.cache.missing(sequence.table, len(sequence.tokens))
        while missing > self.cache.pool.free:
            if self.running[-1].in_flight:
                return False
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            self._on_preempt()
            if newest is sequence:
                return False
        self.cache.extend(sequence.table, len(sequence.tokens))
        return True

    def _release(self, sequence: Sequence) -> None:
        self.cache.free(sequence.table)
        self.free_slots.append(sequence.table.slot)
        del sequence.table
        sequence.computed = 0

    def _drop_finished(self) -> None:
        # A step in flight still writes to its pages, so they are freed only once it is complete.
        for sequence in [s for s in self.running if s.finished and not s.in_flight]:
            self._release(sequence)
            self.running.remove(sequence)
            self._on_leave(sequence)
