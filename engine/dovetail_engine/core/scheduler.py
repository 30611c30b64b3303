"""Continuous batching: computed tokens catch up with known tokens, under a budget for each step.

There is no prefill or decode phase. A prompt is a sequence that is far behind, and a preempted
sequence is one that has fallen back to the start.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.manager import KVCacheManager
from dovetail_engine.cache.states import StateManager, StateStep
from dovetail_engine.core.admission import Admission
from dovetail_engine.core.draft_budget import DraftBudget
from dovetail_engine.core.pacing import PrefillPacer
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.token_budget import EncoderBudget, Limits, TokenBudget
from dovetail_engine.core.tower_scheduler import TowerScheduler
from dovetail_engine.protocol.step import (
    FirstDraw,
    ModelOutput,
    SchedulerOutput,
    VerifiedDraft,
    last_token_of,
)
from dovetail_engine.spec_decode.speculator import Speculator
from dovetail_engine.telemetry.metrics import EngineMetrics


class ScheduledBatch(NamedTuple):
    """What is sent to the executor, and the sequences that it stands for, in the same order."""

    output: SchedulerOutput
    sequences: list[Sequence]
    admitted: list[Sequence]
    """Those of them that have just taken their slots."""
    drafts: dict[Sequence, list[int]]
    """The draft tokens that follow some sequences' known tokens in `output`. None is empty."""
    prefill_work: int
    """The whole step's work, as the pacer counts it, if the step has enough prefill to tell."""
    snapshots: dict[Sequence, StateStep]


class Scheduler:
    """`Admission` says who runs. A step's tokens go to decode rows, then prompts, then drafts."""

    def __init__(
        self,
        capacity: Capacity,
        cache: KVCacheManager,
        *,
        prefix_cache: bool,
        can_resample: bool,
        speculator: Speculator | None,
        pacer: PrefillPacer | None,
        metrics: EngineMetrics,
        on_leave: Callable[[Sequence], None],
        tower: TowerScheduler | None = None,
    ) -> None:
        self.tower = tower
        self._capacity = capacity
        self._prefix_cache = prefix_cache
        self.admission = admission = Admission(
            capacity,
            cache,
            prefix_cache=prefix_cache,
            metrics=metrics,
            on_admit=self._start,
            on_release=self._forget,
        )
        self.cache = cache
        self.states = admission.states
        self._prefixes = admission.prefixes
        self.running = admission.running
        self.waiting = admission.waiting
        self._long_rope = admission.long_rope
        self.speculator = speculator
        self._draft_budget = DraftBudget(capacity, admission, can_resample)
        self._on_leave = on_leave
        two_way = capacity.images is not None and capacity.images.two_way != "none"
        self.budget = (
            EncoderBudget(capacity.encoder_tokens, None)
            if capacity.encoder_tokens
            else TokenBudget(capacity.max_batch_tokens, pacer, two_way)
        )

    def schedule(self, max_in_flight: int) -> ScheduledBatch | None:
        """Choose the next step. Its sequences are in flight until `complete`."""
        if self._long_rope:
            for sequence in reversed(self._long_rope.outgrowing(self.running)):
                if not sequence.progress.in_flight:
                    self.admission.requeue(sequence)
        short = [s for s in self.running if len(s.tokens) > s.allocation.table.covered]
        stalled = self.admission.find_pages([s for s in short if not s.progress.in_flight])
        ready = [s for s in self.running if not s.progress.in_flight]
        if stalled:
            ready = [s for s in ready if s not in stalled]
        # A step leaves enough sequences for each of the other steps that can be in flight.
        most = -(-len(self.running) // max_in_flight)
        chosen = self.budget.share(ready, self.running, most, self._image_limits())
        if not chosen:
            return None
        return self._batch(chosen, self._draft_budget.share(chosen, self.speculator))

    def schedule_ahead(
        self, drawing: list[Sequence], drafts: Mapping[Sequence, list[int]]
    ) -> ScheduledBatch | None:
        """Choose the step after the one in flight, as if all of that one's `drafts` were accepted.

        The last tokens of `drawing` will be in their slots. None means that it is better to wait
        for those tokens, to preempt or to look for n-gram matches.
        """
        speculator = self.speculator
        if self.admission.verifying or (speculator and speculator.expects_matches(drawing)):
            return None
        for s in drawing:
            awaited = 1 + len(drafts.get(s, ())) if drafts else 1
            if len(s.tokens) + awaited < s.prompt_length + s.max_tokens:
                s.progress.awaited = awaited
        if self._long_rope and self._long_rope.outgrowing(self.running):
            return None
        short = [
            s
            for s in self.running
            if len(s.tokens) + s.progress.awaited > s.allocation.table.covered
        ]
        self.admission.victim_in_flight = False
        if self.admission.find_pages(short) or self.admission.victim_in_flight:
            return None
        # A sliding window has pages for one step at a time, so a long prompt can't run ahead in it.
        unpaged = {s for s in short if s.progress.in_flight and _lacks_pages(s)}
        # This spells out `s.behind`, to save a call for each sequence.
        ready = [
            s
            for s in self.running
            if len(s.tokens) + s.progress.awaited > s.progress.scheduled and not s.answer.finished
        ]
        if unpaged:
            ready = [s for s in ready if s not in unpaged]
        chosen = self.budget.share(ready, self.running, len(ready), self._image_limits())
        if not chosen:
            return None
        batch = self._batch(chosen, self._draft_budget.share_ahead(chosen, speculator))
        if drafts:
            batch.output.inexact.extend(i for i, s in enumerate(chosen) if s.progress.awaited > 1)
        return batch

    def correct(self, batch: ScheduledBatch, verified: Mapping[Sequence, VerifiedDraft]) -> None:
        """Move a step's inexact sequences back as the device did. The step before is complete."""
        step = batch.output
        for index in step.inexact:
            sequence = batch.sequences[index]
            step.starts[index] -= verified[sequence].rejected
            if step.starts[index] == sequence.progress.computed:
                sequence.progress.scheduled = step.starts[index] + step.counts[index]

    def record_cost(self, batch: ScheduledBatch, result: ModelOutput) -> None:
        """Learn from a step's timings how many draft and prefill rows the next ones can afford."""
        step = batch.output
        if self.speculator:
            self.speculator.cost.record(len(step.tokens), result.forward_seconds)
        if self.budget.pacer and batch.prefill_work:
            sampling = sum(timing.sample_seconds for timing in result.sample_timings.values())
            self.budget.pacer.record(batch.prefill_work, result.forward_seconds + sampling)

    def complete(self, batch: ScheduledBatch, succeeded: bool) -> None:
        """Take a step's sequences out of flight. A step that failed ends them all."""
        size = self._capacity.page_size
        step = batch.output
        slides = self.cache.frees_pages
        if self.states and batch.snapshots:
            self._complete_snapshots(self.states, batch, succeeded)
        for sequence, start, count in zip(batch.sequences, step.starts, step.counts, strict=True):
            progress = sequence.progress
            progress.in_flight -= 1
            progress.awaited = 0
            if not succeeded:
                sequence.answer.abandon()
            elif start == progress.computed:  # If not, it ran ahead on a token that never came.
                # The last known token is still to be run. Rejected drafts' places are reused.
                if (end := start + count) > (last := len(sequence.tokens) - 1):
                    end = progress.scheduled = last
                progress.computed = end
                if end // size > start // size and self._shares_pages(sequence):
                    filled = range(start // size, end // size)
                    hashes = self._prefixes.hashes(sequence)
                    self.cache.publish(sequence.allocation.table, hashes, filled)
                if slides:
                    self.cache.free_unneeded(sequence.allocation.table, end)
        self.drop_finished()

    def abort(self, request_id: str) -> None:
        for sequence in self.running:
            if sequence.request.id == request_id:
                sequence.answer.abandon()
        self.waiting.discard(request_id)
        self.drop_finished()

    def requeue(self, sequences: list[Sequence]) -> None:
        """These running sequences are computed again from the start. None may be in flight."""
        for sequence in reversed(sequences):
            self.admission.requeue(sequence)

    def reset_prefix_cache(self) -> None:
        """Running sequences keep their pages, which no other can find any more."""
        self.cache.pool.forget_all()
        if self.states:
            self.states.pool.forget_all()
        if self.tower:
            self.tower.forget_features()

    def _image_limits(self) -> Limits:
        tower = self.tower
        return {sequence: tower.limit(sequence) for sequence in tower.readers} if tower else {}

    def _shares_pages(self, sequence: Sequence) -> bool:
        return self._prefix_cache and not sequence.page_hashes.private

    def _batch(
        self, chosen: dict[Sequence, int], drafts: dict[Sequence, list[int]]
    ) -> ScheduledBatch:
        output = SchedulerOutput()
        admitted = []
        work = self.budget.work(chosen)
        slots = []
        starts = []
        counts = []
        tokens = []
        snapshots = (
            self._schedule_states(self.states, chosen, drafts, output) if self.states else {}
        )
        if self.tower:
            self.tower.note_use(chosen)
        for sequence, count in chosen.items():
            table = sequence.allocation.table
            progress = sequence.progress
            start = progress.scheduled
            known = sequence.tokens
            if count == 1:
                tokens.append(known[start] if start < len(known) else last_token_of(table.slot))
            else:
                tokens += known[start : start + count]
            if drafts and sequence in drafts:
                tokens += drafts[sequence]
                count += len(drafts[sequence])
            slots.append(table.slot)
            starts.append(start)
            counts.append(count)
            progress.scheduled = end = start + count
            progress.in_flight += 1
            if end > table.allocated:  # This always holds for a table that is new.
                self.cache.allocate(table, end)
                output.page_updates.fromlist(table.updates)
                table.updates.clear()
                if table.is_new:
                    table.is_new = False
                    admitted.append(sequence)
                    self._announce(sequence, output)
        if self._long_rope:
            self._long_rope.announce(chosen, output)
        output.slots.fromlist(slots)
        output.starts.fromlist(starts)
        output.counts.fromlist(counts)
        output.tokens.fromlist(tokens)
        return ScheduledBatch(output, list(chosen), admitted, drafts, work, snapshots)

    def _announce(self, sequence: Sequence, output: SchedulerOutput) -> None:
        """Tell the workers what they keep in the slot of a sequence that has just taken it."""
        slot = sequence.allocation.table.slot
        output.new_requests[slot] = sequence.metadata(0)
        if sequence.max_tokens:
            output.first_draws[slot] = FirstDraw(
                position=len(sequence.tokens) - 1,
                prompt_length=sequence.prompt_length,
                plain=sequence.plain and not sequence.penalties,
            )
        if sequence.adapter:
            output.adapters[slot] = self.admission.adapters.slot_of(sequence.adapter)
        if boundary := sequence.request.second_segment:
            output.second_segments[slot] = boundary
        if sequence.images:
            output.image_runs[slot] = sequence.images.runs

    def _schedule_states(
        self,
        states: StateManager,
        chosen: dict[Sequence, int],
        drafts: dict[Sequence, list[int]],
        output: SchedulerOutput,
    ) -> dict[Sequence, StateStep]:
        snapshots = {}
        row = 0
        for sequence, count in chosen.items():
            start = sequence.progress.scheduled
            span = range(start, start + count + len(drafts.get(sequence, ())))
            hashes = self._prefixes.hashes(sequence)
            known = len(sequence.tokens)
            assert sequence.allocation.states is not None
            if step := states.schedule(
                sequence.allocation.states, span, known, hashes, row, output
            ):
                snapshots[sequence] = step
            row += len(span)
        return snapshots

    def _complete_snapshots(
        self, states: StateManager, batch: ScheduledBatch, succeeded: bool
    ) -> None:
        for sequence, start in zip(batch.sequences, batch.output.starts, strict=True):
            if step := batch.snapshots.get(sequence):
                # A step that ran ahead of one that failed has started from a broken state.
                sound = succeeded and start == sequence.progress.computed
                assert sequence.allocation.states is not None
                states.complete(sequence.allocation.states, step, sequence.page_hashes, sound)

    def _start(self, sequence: Sequence, cached_tokens: int) -> None:
        """A sequence has been admitted, and goes on from what the prefix cache had of it."""
        sequence.progress.computed = cached_tokens
        sequence.progress.scheduled = cached_tokens
        if sequence.timestamps.started_at is None:
            sequence.answer.set_cached_tokens(cached_tokens)
        if self.tower:
            self.tower.add(sequence)

    def _forget(self, sequence: Sequence) -> None:
        """A sequence is about to lose its slot and its pages."""
        sequence.progress.computed = 0
        sequence.progress.scheduled = 0
        if self.speculator:
            self.speculator.release(sequence)
        if self.tower:
            self.tower.release(sequence)

    def drop_finished(self) -> None:
        # A step in flight still writes to its pages, so they are freed only once it is complete.
        for sequence in [s for s in self.running if s.answer.finished and not s.progress.in_flight]:
            self.admission.release(sequence)
            self._on_leave(sequence)


def _lacks_pages(sequence: Sequence) -> bool:
    return len(sequence.tokens) + sequence.progress.awaited > sequence.allocation.table.covered
