"""`trace_file`: a JSON line for each token."""

import json
import logging
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from dovetail_engine.executor.pipeline import Result
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SampledToken, SampleTiming

log = logging.getLogger(__name__)


class TraceEntry(NamedTuple):
    request: Request
    position: int
    pick: SampledToken


def _timings(result: Result | None, path: str) -> dict[str, Any]:
    if result is None:
        return {"forward_seconds": 0.0, **SampleTiming()._asdict()}
    timing = result.drawn.timings.get(path, SampleTiming())
    stages = {"stages": [stage._asdict() for stage in result.stages]} if result.stages else {}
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

    def write(self, tokens: list[TraceEntry], result: Result | None) -> None:
        """`result` is the step that made the tokens, unless they were replayed."""
        if self._stopped:
            return
        lines = [
            {
                "request": request.id,
                "index": request.index,
                "position": position,
                "token": pick.event.token,
                "path": pick.path,
                "origin": pick.origin,
                "verification": pick.verification,
                **_timings(result, pick.path),
                **(pick.dump or {}),
            }
            for request, position, pick in tokens
            if pick.event
        ]
        try:
            self._file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        except OSError as error:
            log.error("The trace has stopped: %s", error)
            self._stopped = True
