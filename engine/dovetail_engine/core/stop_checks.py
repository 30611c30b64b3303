"""The stop and length checks of plain rows, done for a whole step at once."""

import numpy as np

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.step import NO_TOKEN, ModelOutput, SamplingInput
from dovetail_engine.text.vocabulary import Vocabulary


class StopChecks:
    def __init__(self, vocabulary: Vocabulary, slots: int) -> None:
        # The extra place at the end is the one that `NO_TOKEN` indexes.
        self._ordinary = np.ones(vocabulary.size + 1, bool)
        self._ordinary[[NO_TOKEN, *(t for t in vocabulary.end_tokens if t < vocabulary.size)]] = (
            False
        )
        self._last_positions = np.zeros(slots, np.int64)

    def admit(self, sequence: Sequence) -> None:
        last = sequence.max_tokens - 1 if sequence.passes_text_through else 0
        self._last_positions[sequence.table.slot] = last

    def passing(self, inputs: SamplingInput, result: ModelOutput) -> np.ndarray:
        """For each draw, whether `Sequence.pass_through` can take its token."""
        within_limit = np.less(inputs.positions, self._last_positions.take(inputs.slots))
        return self._ordinary.take(result.tokens) & within_limit
