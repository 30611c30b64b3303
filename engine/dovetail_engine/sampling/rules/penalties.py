"""Repetition, presence and frequency penalties."""

import numpy as np

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import LogitChange, SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule

_FP32 = np.finfo(np.float32)


class Penalties(Rule):
    """Keeps a list of the distinct tokens seen, so the cost of a step grows with their number.

    The repetition penalty counts the prompt and the output. The other two count only the output.
    """

    def __init__(self, request: Request) -> None:
        params = request.params
        self._presence, self._frequency = params.presence_penalty, params.frequency_penalty
        repetition = params.repetition_penalty or 1.0
        self._repetition = min(max(repetition, float(_FP32.tiny)), float(_FP32.max))
        seen = dict.fromkeys(request.prompt if repetition != 1 else ())
        self._slots = {token: slot for slot, token in enumerate(seen)}
        self._ids = np.array([*seen, 0], np.int32)
        self._counts = np.zeros_like(self._ids)

    def edit(self, metadata: SamplingMetadata) -> None:
        if used := len(self._slots):
            counts = self._counts[:used]
            shifts = -self._frequency * counts - self._presence * (counts > 0)
            metadata.changes["penalties"] = LogitChange(self._ids[:used], self._repetition, shifts)

    def observe(self, event: TokenEvent) -> None:
        slot = self._slots.setdefault(event.token, len(self._slots))
        if slot == len(self._ids):
            self._ids, self._counts = (np.pad(a, (0, slot)) for a in (self._ids, self._counts))
        self._ids[slot] = event.token
        self._counts[slot] += 1
