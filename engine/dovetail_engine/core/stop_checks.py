"""The stop and length checks of plain rows, done for a whole step at once."""

import numpy as np

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.step import NO_TOKEN, ModelOutput, SamplingInput
from dovetail_engine.text.vocabulary import Vocabulary


class StopChecks:
    def __init__(self, vocabulary: Vocabulary, slots: int) -> None:
        # The extra place at the end is the one that `NO_TOKEN` indexes.
        self._ordinary = np.ones(vocabulary.size + 1, bool)
        end_tokens = [token for token in vocabulary.end_tokens if token < vocabulary.size]
        self._ordinary[[NO_TOKEN, *end_tokens]] = False
        self._last_positions = np.zeros(slots, np.int64)

    def admit(self, sequence: Sequence) -> None:
        passes = sequence.plain and sequence.answer.passes_text_through
        self._last_positions[sequence.allocation.table.slot] = (
            sequence.max_tokens - 1 if passes else 0
        )

    def passing(self, inputs: SamplingInput, result: ModelOutput) -> np.ndarray:
        """For each draw, whether `AnswerState.pass_through` can take its token."""
        within_limit = np.less(inputs.positions, self._last_positions.take(inputs.slots))
        return self._ordinary.take(result.tokens) & within_limit
