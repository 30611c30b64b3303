"""One step in flight: what is drawn from it, and how the results become outputs."""

import time

from dovetail_engine.core.metadata_builder import MetadataBuilder
from dovetail_engine.core.scheduler import ScheduledBatch
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.stats import StatsRecorder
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
        self, batch: ScheduledBatch, builder: MetadataBuilder, stats: StatsRecorder
    ) -> None:
        self.batch, self._builder, self._stats = batch, builder, stats
        self._drafts = dict(batch.drafts)  # What is left of each to verify.
        self._next_row: dict[Sequence, int] = {}  # Of each sequence that can still get a token.
        self._scoring: dict[Sequence, PromptLogprobsRequest] = {}
        self._only_scored: list[Sequence] = []
        self._mask_seconds = MASK_SECONDS
        row = 0
        for sequence, count in zip(batch.sequences, batch.output.counts, strict=True):
            start, known = sequence.computed, len(sequence.tokens)
            if (scores := sequence.prompt_scores) is not None:
                # Tokens that were scored before a preemption are not scored again.
                targets = sequence.request.prompt[len(scores) + 1 : start + count + 1]
                first, alternatives = row + len(scores) - start, sequence.params.prompt_logprobs
                self._scoring[sequence] = PromptLogprobsRequest(first, targets, alternatives or 0)
            if start + count >= known and sequence.max_tokens:
                self._next_row[sequence] = row + known - 1 - start
            elif start + count >= known:
                self._only_scored.append(sequence)
            row += count

    @property
    def open_rows(self) -> list[int]:
        """The rows that can still give a token."""
        return [
            row + ahead
            for sequence, row in self._next_row.items()
            for ahead in range(len(self._drafts.get(sequence, ())) + 1)
        ]

    def sampling_input(self) -> SamplingInput:
        inputs = SamplingInput(prompt_logprobs=list(self._scoring.values()))
        began = time.monotonic()
        for deferred in self._builder.fill_masks(self._next_row, began + self._mask_seconds):
            del self._next_row[deferred]
        self._mask_seconds -= time.monotonic() - began
        for sequence, row in self._next_row.items():
            generated = sequence.generated
            for ahead in range(self._draws(sequence)):
                if metadata := self._builder.build(sequence, generated + ahead):
                    inputs.metadata[len(inputs.rows)] = metadata
                inputs.rows.append(row + ahead)
                inputs.slots.append(sequence.table.slot)
                inputs.positions.append(generated + ahead)
        _update_counts([sequence for sequence in self._next_row if sequence.penalties], inputs)
        return inputs

    def commit(self, result: ModelOutput) -> list[EngineOutput]:
        """Give the sequences the answer to `sampling_input`."""
        open_before, self._next_row = self._next_row, {}
        if result.error:
            unfinished = (sequence for sequence in self.batch.sequences if not sequence.finished)
            return [sequence.end_without_token("error", result.error) for sequence in unfinished]
        outputs, first = self._commit_scores(result), 0
        for sequence, row in open_before.items():
            draws = self._draws(sequence)
            for draw in range(first, first + draws):
                if not self._commit_draw(sequence, result, draw, outputs):
                    break
            else:
                self._next_row[sequence] = row + draws
            first += draws
        return outputs

    def _draws(self, sequence: Sequence) -> int:
        return 1 if sequence.stateful else len(self._drafts.get(sequence, ())) + 1

    def _commit_scores(self, result: ModelOutput) -> list[EngineOutput]:
        for sequence, events in zip(self._scoring, result.prompt_logprobs, strict=True):
            assert sequence.prompt_scores is not None
            sequence.prompt_scores += events
        outputs = []
        for sequence in self._only_scored:
            outputs.append(sequence.end_without_token("length"))
            self._stats.ended(sequence, outputs[-1])
        self._scoring, self._only_scored = {}, []
        return outputs

    def _commit_draw(
        self, sequence: Sequence, result: ModelOutput, draw: int, outputs: list[EngineOutput]
    ) -> bool:
        """Whether the token confirmed a draft token, so that the sequence's next row is valid."""
        sampled, token = result.sampled.get(draw), result.tokens[draw]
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
        self._stats.sampled(sequence, event, sampled, verification)
        outputs.append(sequence.advance(event))
        if sequence.finished:
            self._stats.ended(sequence, outputs[-1])
        return verification == "accepted" and not sequence.finished


def _update_counts(penalised: list[Sequence], inputs: SamplingInput) -> None:
    """Send the tokens that the counts in these sequences' slots lack."""
    for sequence in penalised:
        slot, tokens, prompt = sequence.table.slot, sequence.tokens, sequence.request.prompt
        if sequence.counted:
            for token in tokens[sequence.counted :]:
                inputs.count_updates.extend((slot, token))
        else:
            seen = [] if sequence.params.repetition_penalty == 1 else list(prompt)
            inputs.new_counts[slot] = TokenHistory(seen, tokens[len(prompt) :])
        sequence.counted = len(tokens)
