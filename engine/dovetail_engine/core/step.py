"""One step in flight: what is drawn from it, and how the results become outputs."""

import time
from dataclasses import replace

from dovetail_engine.core.metadata_builder import MetadataBuilder
from dovetail_engine.core.scheduler import ScheduledBatch
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.stats import StatsRecorder
from dovetail_engine.core.stop_checks import StopChecks
from dovetail_engine.protocol.cells import DRAWN, TokenCells
from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.step import (
    NO_TOKEN,
    DeviceDraft,
    ModelOutput,
    PromptLogprobsRequest,
    SamplingInput,
    VerifiedDraft,
)

MASK_SECONDS = 0.05
"""A step starts no more of its grammars' masks once they have taken this long."""


class Step:
    """Each position is drawn as it would be with no draft, and a draft is only compared with it.

    So no rule ever rolls back, and speculation cannot change an answer at any temperature. A
    stateful rule must see each token before the next is drawn, so its sequence verifies a draft
    over several rounds of `next_round` and `commit`.

    A sequence that gets no token here runs its last token again in the next step, with the same
    result. So putting a draw off changes no answer either.
    """

    def __init__(
        self,
        batch: ScheduledBatch,
        builder: MetadataBuilder,
        checks: StopChecks,
        stats: StatsRecorder,
        cells: TokenCells | None,
    ) -> None:
        """The batch's sequences must have taken the tokens of their earlier steps.

        With `cells`, the device keeps what it draws, if a step could run ahead on that.
        """
        self.batch = batch
        self._builder = builder
        self._checks = checks
        self._stats = stats
        self._drafts = dict(batch.drafts)  # What is left of each to verify.
        self._next_row: dict[Sequence, int] = {}  # Of each sequence that can still get a token.
        self._draft_draws: dict[Sequence, range] = {}  # These follow all sequences' first draws.
        self._scoring: dict[Sequence, PromptLogprobsRequest] = {}
        self._only_scored: list[Sequence] = []
        self._pooled: dict[Sequence, range] = {}
        self._mask_seconds = MASK_SECONDS
        for sequence in batch.admitted:
            checks.admit(sequence)
            builder.admit(sequence)
        self._find_rows()
        self.draft_starts: dict[Sequence, int] = {}
        """The position of each draft that was made on the device."""
        self.verified: dict[Sequence, VerifiedDraft] = {}
        """What those drafts held, from the first `commit` on."""
        self.inputs = (
            self._with_device_drafts(cells)
            if cells and batch.drafts
            else self._sampling_input(keep_tokens=cells is not None)
        )
        """What is drawn in the current round."""

    def _find_rows(self) -> None:
        """Find the rows to draw from, to score and to pool."""
        step = self.batch.output
        row = 0
        for sequence, start, count in zip(
            self.batch.sequences, step.starts, step.counts, strict=True
        ):
            first = row
            row = row + count
            answer = sequence.answer
            if answer.finished or start != sequence.progress.computed:
                continue  # It ran ahead of its end, or on a token that never came.
            if (scores := answer.prompt_scores) is not None:
                # Tokens that were scored before a preemption are not scored again.
                targets = sequence.request.prompt[len(scores) + 1 : start + count + 1]
                at = first + len(scores) - start
                alternatives = sequence.request.params.prompt_logprobs
                self._scoring[sequence] = PromptLogprobsRequest(at, targets, alternatives or 0)
            last_row = first + len(sequence.tokens) - 1 - start  # That of its last known token.
            if last_row >= row:
                continue
            if sequence.max_tokens:
                self._next_row[sequence] = last_row
            elif sequence.request.pooled:
                self._pooled[sequence] = range(first + sequence.request.unpooled, row)
            else:
                self._only_scored.append(sequence)

    @property
    def open_rows(self) -> list[int]:
        """The rows that can still give a token."""
        return [
            row + ahead
            for sequence, row in self._next_row.items()
            for ahead in range(len(self._drafts.get(sequence, ())) + 1)
        ]

    def next_round(self) -> SamplingInput:
        """What to draw next, while there are `open_rows`."""
        self.inputs = self._sampling_input(keep_tokens=False)
        return self.inputs

    def _with_device_drafts(self, cells: TokenCells) -> SamplingInput:
        """The first round's draws. No step can run ahead of a draft that the host must verify."""
        on_device = [s for s, draft in self._drafts.items() if draft[0] < 0]
        in_order = len(on_device) < len(self._drafts) or any(s.stateful for s in on_device)
        inputs = self._sampling_input(keep_tokens=not in_order)
        kept_in = list(inputs.slots)
        for draws in self._draft_draws.values():
            for row, draw in enumerate(draws, DRAWN + 1):
                kept_in[draw] = cells.at(row, inputs.slots[draw])
        self.draft_starts = {s: len(s.tokens) for s in on_device if s in self._next_row}
        drafted = [
            DeviceDraft(s.allocation.table.slot, len(self._drafts[s]), after=s.tokens[-1])
            for s in self.draft_starts
        ]
        return replace(inputs, cells=kept_in, drafted=drafted)

    def _sampling_input(self, keep_tokens: bool) -> SamplingInput:
        scoring = list(self._scoring.values())
        inputs = SamplingInput(prompt_logprobs=scoring, keep_tokens=keep_tokens)
        inputs.pooled.extend(self._pooled.values())
        ruled = [sequence for sequence in self._next_row if sequence.needs_metadata]
        if ruled:
            began = time.monotonic()
            for deferred in self._builder.fill_masks(ruled, began + self._mask_seconds):
                del self._next_row[deferred]
            self._mask_seconds -= time.monotonic() - began
        sequences = list(self._next_row)
        rows = list(self._next_row.values())
        positions = [len(sequence.tokens) - sequence.prompt_length for sequence in sequences]
        if penalised := [sequence for sequence in sequences if sequence.penalties]:
            self._builder.update_counts(penalised, inputs)
        if len(sequences) == len(self.batch.sequences):  # Then they are in the batch's order.
            inputs.slots.extend(self.batch.output.slots)
        else:
            inputs.slots.fromlist([sequence.allocation.table.slot for sequence in sequences])
        self._draft_draws = {}
        for sequence, draft in self._drafts.items():
            if sequence in self._next_row and not sequence.stateful:
                self._draft_draws[sequence] = range(len(rows), len(rows) + len(draft))
                sequences += [sequence] * len(draft)
                inputs.slots.fromlist([sequence.allocation.table.slot] * len(draft))
                rows += [self._next_row[sequence] + 1 + i for i in range(len(draft))]
                positions += [sequence.generated + 1 + i for i in range(len(draft))]
        inputs.rows.fromlist(rows)
        inputs.positions.fromlist(positions)
        if ruled or self._builder.all_on_host:
            inputs.metadata.update(self._builder.build(sequences, positions))
        return inputs

    def drawing_on_device(self) -> list[Sequence] | None:
        """The sequences whose tokens are kept in their slots, or None if no step should run ahead.

        A row that the host samples misses the next step, which is not worth running if most do.
        """
        if not self.inputs.keep_tokens:
            return None
        absent = {
            self.inputs.slots[draw]
            for draw, row in self.inputs.metadata.items()
            if row.error or row.needs_host or self._builder.all_on_host
        }
        if 2 * len(absent) > len(self._next_row):
            return None
        if not absent:
            return list(self._next_row)
        return [s for s in self._next_row if s.allocation.table.slot not in absent]

    def commit(self, result: ModelOutput) -> list[EngineOutput]:
        """Give the sequences the answer to `inputs`."""
        open_before = self._next_row
        self._next_row = {}
        if result.error:
            unfinished = [s.answer for s in self.batch.sequences if not s.finished]
            return [answer.end_without_token("error", result.error) for answer in unfinished]
        if self.inputs.drafted:
            self.verified = dict(zip(self.draft_starts, result.verified, strict=True))
            self._drafts |= {sequence: draft.tokens for sequence, draft in self.verified.items()}
        outputs = self._commit_scores(result)
        passing = self._checks.passing(self.inputs, result).tolist()
        if self._stats.traces:
            passing = [False] * len(passing)
        passed = []
        accepted = []
        tokens = result.tokens.tolist()
        drafts = self._drafts
        for draw, sequence in enumerate(open_before):
            answer = sequence.answer
            if passing[draw] and not (answer.finished or sequence in drafts):
                outputs.append(answer.pass_through(tokens[draw]))
                passed.append(sequence.timestamps)
                continue
            draws = [draw, *self._draft_draws.get(sequence, ())]
            if len(draws) > 1 and not answer.finished and all(map(passing.__getitem__, draws)):
                taken = _up_to_a_mismatch([tokens[each] for each in draws], drafts[sequence])
                outputs += map(answer.pass_through, taken)
                passed.append(sequence.timestamps)
                accepted.append(len(taken) - 1)
                continue
            for each in draws:
                if not self._commit_draw(sequence, result, each, outputs):
                    break
            else:
                self._next_row[sequence] = open_before[sequence] + len(draws)
        self._stats.passed(passed)
        if accepted:
            self._stats.passed_drafts(accepted)
        return outputs

    def _commit_scores(self, result: ModelOutput) -> list[EngineOutput]:
        for sequence, events in zip(self._scoring, result.prompt_logprobs, strict=True):
            sequence.answer.add_prompt_scores(events)
        outputs = []
        for sequence in self._only_scored:
            outputs.append(sequence.answer.end_without_token("length"))
            self._stats.ended(sequence, outputs[-1])
        for sequence, pooled in zip(self._pooled, result.pooled, strict=True):
            outputs.append(sequence.answer.end_pooled(pooled))
            self._stats.ended(sequence, outputs[-1])
        self._scoring = {}
        self._only_scored = []
        self._pooled = {}
        return outputs

    def _commit_draw(
        self, sequence: Sequence, result: ModelOutput, draw: int, outputs: list[EngineOutput]
    ) -> bool:
        """Whether the token confirmed a draft token, so that the sequence's next row is valid."""
        answer = sequence.answer
        sampled = result.sampled.get(draw)
        token = result.tokens[draw]
        if answer.finished or (sampled is None and token == NO_TOKEN):
            return False
        event = sampled.event if sampled else TokenEvent(token)
        if event is None:
            outputs.append(answer.end_without_token("error", sampled and sampled.error))
            return False
        if answer.tool_names and answer.tool_names.rejects(sequence.tokens, event.token):
            return False
        verification = "none"
        if draft := self._drafts.get(sequence):
            verification = "accepted" if event.token == draft[0] else "rejected"
            self._drafts[sequence] = draft[1:]
            if verification == "accepted" and answer.expected is None:
                self._stats.accepted(len(self.batch.drafts[sequence]) - len(draft))
        self._stats.sampled(sequence, event, sampled, verification)
        outputs.append(answer.advance(event))
        if answer.finished:
            self._stats.ended(sequence, outputs[-1])
        return verification == "accepted" and not answer.finished


def _up_to_a_mismatch(drawn: list[int], draft: list[int]) -> list[int]:
    """The draws that count: those that confirm the draft, and one more."""
    for index, token in enumerate(draft):
        if drawn[index] != token:
            return drawn[: index + 1]
    return drawn
