"""Drafts with a model under async scheduling, where the host waits for none of its passes.

Each pass leaves its tokens on the device, for the next pass and for the step that verifies them.
So a draft's length is chosen beforehand, from how the sequence's earlier drafts have fared.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from dovetail_engine.protocol.cells import DRAFT
from dovetail_engine.protocol.step import DraftDraw, DraftInput, DraftTiming
from dovetail_engine.spec_decode.draft_cache import Running
from dovetail_engine.spec_decode.drafters import DraftToken
from dovetail_engine.spec_decode.model_drafter import ModelDrafter, S


class DeviceDrafter(ModelDrafter):
    """Its draft tokens are placeholders. Their values come back with the step's tokens."""

    def observe(self, sequence: Running, start: int, draft: list[int]) -> None:
        """A step has verified this draft, whose first token was for position `start`."""
        rate = self._record(sequence).rate
        for token, true in zip(draft, sequence.tokens[start:], strict=False):
            rate.record(token == true)
            if token != true:
                break
        self.cache.confirm(sequence, start + len(draft) - 1)  # No pass has read its last token.

    def record_costs(self, timings: Iterable[DraftTiming]) -> None:
        for timing in timings:
            self._cost.record(timing.rows, timing.seconds)

    def _round(self, chosen: list[S], drafts: Mapping[S, list[DraftToken]]) -> dict[S, DraftToken]:
        step, drawing = self._next_pass(chosen, drafts)
        draws = []
        tokens = {}
        for sequence, row in drawing.items():
            record = self._record(sequence)
            record.settings = record.settings or _settings_at_position_zero(sequence)
            so_far = len(drafts.get(sequence, ()))
            cell = self._cells.at(DRAFT + so_far, sequence.allocation.table.slot)
            draws.append(DraftDraw(row, cell, record.settings))
            tokens[sequence] = DraftToken(~cell, self.chance(sequence))
        if not step.tokens or self._run(DraftInput(replace(step, draft_draws=draws))).error:
            return {}
        return tokens


def _settings_at_position_zero(sequence: Running) -> tuple[float, ...]:
    """A row's position, added to this counter, gives the counter of the token that it draws."""
    metadata = sequence.metadata(sequence.generated)
    metadata.counter -= len(sequence.tokens) - 1
    return metadata.settings
