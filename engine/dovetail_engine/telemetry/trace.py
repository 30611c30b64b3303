"""Writes `trace_file`, which has a JSON line for each token."""

import json
import logging
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SampledToken
from dovetail_engine.protocol.step import ModelOutput
from dovetail_engine.protocol.timings import SampleTiming

log = logging.getLogger(__name__)


class TraceEntry(NamedTuple):
    request: Request
    position: int
    sampled: SampledToken
    verification: str = "none"
    """What became of the draft token at this position."""


def _timings(result: ModelOutput | None, path: str) -> dict[str, Any]:
    if result is None:
        return {"forward_seconds": 0.0, **SampleTiming()._asdict()}
    timing = result.sample_timings.get(path, SampleTiming())
    by_stage = [stage._asdict() for stage in result.stage_timings]
    stages = {"stages": by_stage} if by_stage else {}
    return {"forward_seconds": result.forward_seconds, **timing._asdict(), **stages}


class Trace:
    """A step's lines are appended in one write, so threads and replicas can share a file."""

    def __init__(self, path: str) -> None:
        try:
            self._file = Path(path).expanduser().open("ab", buffering=0)
        except OSError as error:
            raise ModelError(f"Cannot open trace_file: {error}") from error
        self._stopped = False
        weakref.finalize(self, self._file.close)

    def write(self, tokens: list[TraceEntry], result: ModelOutput | None) -> None:
        """`result` is the step that made the tokens, unless they were replayed."""
        if self._stopped:
            return
        lines = [
            {
                "request": request.id,
                "index": request.index,
                "position": position,
                "token": sampled.event.token,
                "path": sampled.path,
                "origin": sampled.origin,
                "verification": verification,
                **_timings(result, sampled.path),
                **(sampled.dump or {}),
            }
            for request, position, sampled, verification in tokens
            if sampled.event
        ]
        try:
            self._file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        except OSError as error:
            log.error("The trace has stopped: %s", error)
            self._stopped = True
