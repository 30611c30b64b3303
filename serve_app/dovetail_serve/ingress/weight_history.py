"""Which weights gave an answer's tokens. Only a `keep` pause can make that more than one set."""

from collections.abc import Callable, Collection
from typing import Annotated

from pydantic import Field

from dovetail_engine.protocol.fingerprint import Parts
from dovetail_serve.cluster.messages import WeightsNote
from dovetail_serve.cluster.training.state import FIRST_VERSION
from dovetail_serve.ingress.schema import ReplyObject


class VersionSpan(ReplyObject):
    version: str
    start: int
    end: Annotated[int, Field(description="The first output token that is not in the span.")]


class WeightHistory:
    def __init__(self, sequences: Collection[int]) -> None:
        self.parts: Parts = {}
        """Those of the fingerprint of the engine that has the answer."""
        self._sequences = sequences
        self._notes: list[WeightsNote] = []
        self._watchers: list[Callable[[], None]] = []

    @property
    def mixed(self) -> bool:
        return len(self._notes) > 1

    @property
    def reported_parts(self) -> Parts:
        """A mixed answer has a fingerprint that no server has, and that says so."""
        if not self.mixed:
            return self.parts
        weights = " then ".join(note.parts["weights"] for note in self._notes)
        return {**self.parts, "weights": weights, "reproducible": "no: it spans an update"}

    def watch(self, on_change: Callable[[], None]) -> None:
        self._watchers.append(on_change)

    def admitted(self, parts: Parts) -> None:
        """`parts` are those with which the replica opened its feed. A note is more recent."""
        if not self._notes:
            self.parts = parts

    def record(self, note: WeightsNote) -> None:
        if note.starts is None and self._notes:  # It has moved to a replica with the same weights.
            return
        if note.starts == dict.fromkeys(self._sequences, 0):  # The old weights gave it nothing.
            self._notes.clear()
        self._notes.append(note)
        self.parts = note.parts
        for on_change in self._watchers:
            on_change()

    def spans(self, sequence: int, tokens: int) -> list[VersionSpan]:
        """For a sequence that has ended with this many tokens."""
        versions = [note.version for note in self._notes] or [FIRST_VERSION]
        changes = [(note.starts or {}).get(sequence, tokens) for note in self._notes[1:]]
        bounds = zip(versions, [0, *changes], [*changes, tokens], strict=True)
        return [
            {"version": version, "start": start, "end": end}
            for version, start, end in bounds
            if start < end
        ]
