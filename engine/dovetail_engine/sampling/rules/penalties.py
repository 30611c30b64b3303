"""Repetition, presence and frequency penalties."""

import numpy as np

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import LogitChange, PenaltySettings, SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule

_FP32 = np.finfo(np.float32)


def penalty_settings(params: SamplingParams) -> PenaltySettings | None:
    """The repetition penalty counts the prompt and the output. The other two count the output."""
    repetition = min(max(params.repetition_penalty or 1.0, float(_FP32.tiny)), float(_FP32.max))
    settings = PenaltySettings(repetition, params.frequency_penalty, params.presence_penalty)
    return None if settings == PenaltySettings() else settings


class HostPenalties(Rule):
    """For rows that may be sampled on the host, far from the counts in the request slots.

    It keeps a list of the distinct tokens seen, so the cost of a step grows with their number.
    """

    def __init__(self, request: Request, settings: PenaltySettings) -> None:
        self._settings = settings
        seen = dict.fromkeys(request.prompt if settings.repetition != 1 else ())
        self._slots = {token: slot for slot, token in enumerate(seen)}
        self._ids = np.array([*seen, 0], np.int32)
        self._counts = np.zeros_like(self._ids)

    def edit(self, metadata: SamplingMetadata) -> None:
        if used := len(self._slots):
            counts = self._counts[:used]
            repetition, frequency, presence = self._settings
            shifts = -frequency * counts - presence * (counts > 0)
            metadata.changes["penalties"] = LogitChange(self._ids[:used], repetition, shifts)

    def observe(self, event: TokenEvent) -> None:
        slot = self._slots.setdefault(event.token, len(self._slots))
        if slot == len(self._ids):
            self._ids = np.pad(self._ids, (0, slot))
            self._counts = np.pad(self._counts, (0, slot))
        self._ids[slot] = event.token
        self._counts[slot] += 1
