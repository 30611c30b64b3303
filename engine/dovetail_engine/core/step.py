"""One step in flight: what is drawn from it, and how the results become outputs."""

import time

from dovetail_engine.core.metadata_builder import MetadataBuilder
from dovetail_engine.core.scheduler import ScheduledBatch
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.stats import StatsRecorder
from dovetail_engine.core.stop_checks import StopChecks
from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.sampling import TokenHistory
from dovetail_engine.protocol.step import (
    NO_TOKEN,
    ModelOutput,
    PromptLogprobsRequest,
    SamplingInput,
)

MASK_SECONDS = 0.05
"""A step starts no more of its grammars' masks once they have taken this long."""


class Step:
    """Each position is drawn as it would be with no draft, and a draft is only compared with it.

    So no rule ever rolls back, and speculation cannot change an answer at any temperature. A
    stateful rule must see each token before the next is drawn, so its sequence verifies a draft
    over several rounds of `sampling_input` and `commit`.

    A sequence that gets no token here runs its last token again in the next step, with the same
    result. So putting a draw off changes no answer either.
    """

    def __init__(
        self,
        batch: ScheduledBatch,
        builder: MetadataBuilder,
        checks: StopChecks,
        stats: StatsRecorder,
    ) -> None:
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

    def find_rows(self) -> None:
        """Find the rows to draw from and to score, once its sequences' earlier steps are done."""
        step = self.batch.output
        row = 0
        for sequence, start, count in zip(
            self.batch.sequences, step.starts, step.counts, strict=True
        ):
            first = row
            row = row + count
            known = len(sequence.tokens)
            if sequence.finished or start != sequence.computed:
                continue  # It ran ahead of its end, or on a token that never came.
            if (scores := sequence.prompt_scores) is not None:
                # Tokens that were scored before a preemption are not scored again.
                targets = sequence.request.prompt[len(scores) + 1 : start + count + 1]
                at = first + len(scores) - start
                alternatives = sequence.params.prompt_logprobs
                self._scoring[sequence] = PromptLogprobsRequest(at, targets, alternatives or 0)
            if start + count >= known and sequence.max_tokens:
                self._next_row[sequence] = first + known - 1 - start
            elif start + count >= known and sequence.request.pooled:
                self._pooled[sequence] = range(first + sequence.request.unpooled, row)
            elif start + count >= known:
                self._only_scored.append(sequence)

    @property
    def open_rows(self) -> list[int]:
        """The rows that can still give a token."""
        return [
            row + ahead
            for sequence, row in self._next_row.items()
            for ahead in range(len(self._drafts.get(sequence, ())) + 1)
        ]

    def sampling_input(self, keep_tokens: bool = False) -> SamplingInput:
        scoring = list(self._scoring.values())
        keep_tokens = keep_tokens and not self.batch.drafts
        inputs = self._inputs = SamplingInput(prompt_logprobs=scoring, keep_tokens=keep_tokens)
        inputs.pooled.extend(self._pooled.values())
        began = time.monotonic()
        for deferred in self._builder.fill_masks(self._next_row, began + self._mask_seconds):
            del self._next_row[deferred]
        self._mask_seconds -= time.monotonic() - began
        sequences = list(self._next_row)
        rows = list(self._next_row.values())
        positions = [len(sequence.tokens) - sequence.prompt_length for sequence in sequences]
        _update_counts([sequence for sequence in sequences if sequence.penalties], inputs)
        self._draft_draws = {}
        for sequence, draft in self._drafts.items():
            if sequence in self._next_row and not sequence.stateful:
                self._draft_draws[sequence] = range(len(rows), len(rows) + len(draft))
                sequences += [sequence] * len(draft)
                rows += [self._next_row[sequence] + 1 + i for i in range(len(draft))]
                positions += [sequence.generated + 1 + i for i in range(len(draft))]
        inputs.rows.fromlist(rows)
        inputs.slots.fromlist([sequence.table.slot for sequence in sequences])
        inputs.positions.fromlist(positions)
        inputs.metadata.update(self._builder.build(sequences, positions))
        return inputs

    def drawing_on_device(self) -> list[Sequence] | None:
        """The sequences whose slots get their tokens, or None if no step should run ahead.

        Rows for the host sit the next step out. If they are the most, that step is not worth it.
        """
        if not self._inputs.keep_tokens:
            return None
        absent = {
            draw
            for draw, row in self._inputs.metadata.items()
            if row.error or row.needs_host or self._builder.all_on_host
        }
        if 2 * len(absent) > len(self._next_row):
            return None
        return [sequence for draw, sequence in enumerate(self._next_row) if draw not in absent]

    def commit(self, result: ModelOutput) -> list[EngineOutput]:
        """Give the sequences the answer to `sampling_input`."""
        open_before = self._next_row
        self._next_row = {}
        if result.error:
            unfinished = (sequence for sequence in self.batch.sequences if not sequence.finished)
            return [sequence.end_without_token("error", result.error) for sequence in unfinished]
        outputs = self._commit_scores(result)
        tracing = self._stats.traces
        passing = self._checks.passing(self._inputs, result).tolist()
        passed = []
        tokens = result.tokens.tolist()
        drafts = self._drafts
        for draw, sequence in enumerate(open_before):
            if passing[draw] and not (sequence.finished or tracing or sequence in drafts):
                outputs.append(sequence.pass_through(tokens[draw]))
                passed.append(sequence)
                continue
            draws = [draw, *self._draft_draws.get(sequence, ())]
            if all(self._commit_draw(sequence, result, each, outputs) for each in draws):
                self._next_row[sequence] = open_before[sequence] + len(draws)
        self._stats.passed(passed)
        return outputs

    def _commit_scores(self, result: ModelOutput) -> list[EngineOutput]:
        for sequence, events in zip(self._scoring, result.prompt_logprobs, strict=True):
            assert sequence.prompt_scores is not None
            sequence.prompt_scores += events
        outputs = []
        for sequence in self._only_scored:
            outputs.append(sequence.end_without_token("length"))
            self._stats.ended(sequence, outputs[-1])
        for sequence, pooled in zip(self._pooled, result.pooled, strict=True):
            outputs.append(sequence.end_pooled(pooled))
            self._stats.ended(sequence, outputs[-1])
        self._scoring = {}
        self._only_scored = []
        self._pooled = {}
        return outputs

    def _commit_draw(
        self, sequence: Sequence, result: ModelOutput, draw: int, outputs: list[EngineOutput]
    ) -> bool:
        """Whether the token confirmed a draft token, so that the sequence's next row is valid."""
        sampled = result.sampled.get(draw)
        token = result.tokens[draw]
        if sequence.finished or (sampled is None and token == NO_TOKEN):
            return False
        event = sampled.event if sampled else TokenEvent(token)
        if event is None:
            outputs.append(sequence.end_without_token("error", sampled and sampled.error))
            return False
        if sequence.tool_names and sequence.tool_names.rejects(sequence.tokens, event.token):
            return False
        verification = "none"
        if draft := self._drafts.get(sequence):
            verification = "accepted" if event.token == draft[0] else "rejected"
            self._drafts[sequence] = draft[1:]
            if verification == "accepted" and sequence.expected is None:
                self._stats.accepted(len(self.batch.drafts[sequence]) - len(draft))
        self._stats.sampled(sequence, event, sampled, verification)
        outputs.append(sequence.advance(event))
        if sequence.finished:
            self._stats.ended(sequence, outputs[-1])
        return verification == "accepted" and not sequence.finished


def _update_counts(penalised: list[Sequence], inputs: SamplingInput) -> None:
    """Send the tokens that the counts in these sequences' slots lack."""
    updates: list[int] = []
    for sequence in penalised:
        slot = sequence.table.slot
        tokens = sequence.tokens
        counted = sequence.counted
        sequence.counted = len(tokens)
        if counted:
            for token in tokens[counted:]:
                updates += slot, token
        else:
            prompt = sequence.request.prompt
            seen = [] if sequence.params.repetition_penalty == 1 else list(prompt)
            inputs.new_counts[slot] = TokenHistory(seen, tokens[len(prompt) :])
    inputs.count_updates.fromlist(updates)
