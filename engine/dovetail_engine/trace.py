"""`trace_file`: a JSON line for each token."""

import json
import logging
import weakref
from collections.abc import Mapping
from pathlib import Path

from dovetail_engine.decoding.plan import Pick, Timing
from dovetail_engine.errors import ModelError
from dovetail_engine.scheduling.sequence import Sequence

log = logging.getLogger(__name__)


class Trace:
    """A step's lines are appended in one write, so replicas on a node can share a file."""

    def __init__(self, path: str) -> None:
        try:
            self._file = Path(path).expanduser().open("ab", buffering=0)
        except OSError as error:
            raise ModelError(f"Cannot open trace_file: {error}") from error
        weakref.finalize(self, self._file.close)

    def write(
        self,
        sequences: list[Sequence],
        picks: list[Pick | None],
        forward_seconds: float,
        timings: Mapping[str, Timing],
    ) -> None:
        if self._file.closed:
            return
        lines = [
            {
                "request": sequence.request.id,
                "index": sequence.request.index,
                "position": sequence.generated,
                "token": pick.event.token,
                "path": pick.path,
                "origin": pick.origin,
                "verification": "none",
                "forward_seconds": forward_seconds,
                **timings.get(pick.path, Timing())._asdict(),
                **(pick.dump or {}),
            }
            for sequence, pick in zip(sequences, picks, strict=True)
            if pick and pick.event
        ]
        try:
            self._file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        except OSError as error:
            log.error("The trace has stopped: %s", error)
            self._file.close()
