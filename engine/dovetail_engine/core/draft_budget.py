"""Drafts get what is left of a step, of its logits and of the pages. They preempt no one."""

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.core.admission import Admission
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.spec_decode.speculator import Speculator
from dovetail_kernels.interface.recurrent import MAX_UNSETTLED

Drafts = dict[Sequence, list[int]]


class DraftBudget:
    """`chosen` is how many tokens each sequence computes in the step, before any draft."""

    def __init__(self, capacity: Capacity, admission: Admission, can_resample: bool) -> None:
        self._capacity = capacity
        self._admission = admission
        self._can_resample = can_resample

    def share(self, chosen: dict[Sequence, int], speculator: Speculator | None) -> Drafts:
        """The drafts of a step whose tokens are all known."""
        rows = sum(chosen.values())
        verifying = self._admission.verifying
        if speculator and not speculator.affords_drafts(rows):
            speculator = None
        if not (speculator or verifying):
            return {}
        ready, room = self._candidates(chosen, rows)
        drafts = self._expected_tokens(ready, room) if verifying else {}
        if speculator and not drafts and (ready := [s for s in ready if s.answer.expected is None]):
            drafts = speculator.drafts(ready, rows, room)
        return self._with_pages(drafts) if drafts else drafts

    def share_ahead(self, chosen: dict[Sequence, int], speculator: Speculator | None) -> Drafts:
        """The drafts of a step that runs ahead. Only a model on the device can make those."""
        if not (speculator and speculator.model) or self._admission.verifying:
            return {}
        if not speculator.affords_drafts(rows := sum(chosen.values())):
            return {}
        ready, room = self._candidates(chosen, rows)
        drafts = speculator.drafts_ahead(ready, rows, room)
        if states := self._admission.states:
            for sequence, draft in drafts.items():
                drafts[sequence] = draft[: states.longest_draft_ahead(sequence.progress.scheduled)]
        return self._with_pages(drafts)

    def _candidates(self, chosen: dict[Sequence, int], rows: int) -> tuple[list[Sequence], int]:
        """The sequences that can have a draft, and the rows that there are for all drafts."""
        # This spells out `s.behind`, to save a call for each sequence.
        sampling = [
            s
            for s, count in chosen.items()
            if (progress := s.progress).scheduled + count == len(s.tokens) + progress.awaited
        ]
        capacity = self._capacity
        room = min(capacity.max_batch_tokens - rows, capacity.max_sampled_rows - len(sampling))
        return [sequence for sequence in sampling if sequence.answer.prompt_scores is None], room

    def _expected_tokens(self, ready: list[Sequence], room: int) -> Drafts:
        """An answer that is being checked is a sure draft, so it takes all the room there is."""
        drafts = {}
        for s in ready:
            if (expected := s.answer.expected) and (self._can_resample or not s.stateful):
                most = min(room, MAX_UNSETTLED - 1) if self._admission.states else room
                end = min(s.generated + most, len(expected) - 1, s.max_tokens - 1)
                drafts[s] = expected[s.generated : end]
                room -= len(drafts[s])
        return drafts

    def _with_pages(self, drafts: Drafts) -> Drafts:
        """Reserve pages for the drafts, and cut off the tokens that can have none."""
        cache = self._admission.cache
        if long_rope := self._admission.long_rope:
            long_rope.cut_drafts(drafts)
        for sequence, draft in drafts.items():
            table = sequence.allocation.table
            length = sequence.planned_length
            if length + len(draft) <= table.covered:
                continue
            while draft and cache.missing(table, length + len(draft)) > cache.pool.free:
                draft.pop()
            cache.reserve(table, length + len(draft))
            del draft[table.covered - length :]  # A sliding window has pages for one step only.
        return {sequence: draft for sequence, draft in drafts.items() if draft}
