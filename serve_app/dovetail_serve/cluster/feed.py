"""The replica's end of a feed, and the form of a feed's messages."""

import asyncio
import contextlib
import pickle
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_serve.cluster.messages import HEARTBEAT_S

MAX_PIECE_BYTES = 1 << 20
"""Serve's gRPC refuses a message over 4 MiB by default, which would end every answer of a feed."""

_UNHURRIED_S = 0.5
"""How long a feed may hold what no client is waiting for."""

Piece = tuple[bytes, bool]
"""Part of an encoded message, and whether it is the last part."""


class FeedMessage(NamedTuple):
    """All that a replica has for one ingress: one step's outputs, unless the feed is behind."""

    received: Sequence[str] = ()
    """The tickets of the calls that have joined this feed."""
    admitted: Sequence[str] = ()
    tickets: Sequence[str] = ()
    """The ticket of each output."""
    outputs: Sequence[EngineOutput] = ()
    """Once decoded, each has its ticket as its `request_id`."""

    def encode(self) -> Iterator[Piece]:
        """Write the outputs as columns, since pickle is several times slower on named tuples."""
        outputs = _columns(self.outputs, EngineOutput) | {"request_id": self.tickets}
        events = outputs.pop("event", ())
        missing = [row for row, event in enumerate(events) if event is None]
        if missing:
            events = [event or TokenEvent(0) for event in events]
        event_columns = _columns(events, TokenEvent)
        message = self.received, self.admitted, outputs, event_columns, missing
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for start in range(0, len(data), MAX_PIECE_BYTES):
            end = start + MAX_PIECE_BYTES
            yield data[start:end], end >= len(data)

    @classmethod
    def decode(cls, data: bytes) -> "FeedMessage":
        received, admitted, outputs, event_columns, missing = pickle.loads(data)
        if not (tickets := outputs["request_id"]):
            return cls(received, admitted)
        events = outputs["event"] = _rows(event_columns, TokenEvent)
        for row in missing:
            events[row] = None
        return cls(received, admitted, tickets, _rows(outputs, EngineOutput))


def _columns(rows: Iterable[Sequence[Any]], kind: Any) -> dict[str, Sequence[Any]]:
    """Give each field's values, leaving out the fields that have their default in every row."""
    defaults = kind._field_defaults
    return {
        name: column
        for name, column in zip(kind._fields, zip(*rows, strict=True), strict=False)
        if name not in defaults or column.count(defaults[name]) < len(column)
    }


def _rows(columns: dict[str, Sequence[Any]], kind: Any) -> list[Any]:
    fields = (columns.get(name) or repeat(kind._field_defaults[name]) for name in kind._fields)
    return list(map(tuple.__new__, repeat(kind), zip(*fields, strict=False)))


class Feed:
    """Gathers what a replica has for one ingress, and sends all of it at each wake-up."""

    def __init__(self) -> None:
        self.answers = 0
        """How many calls have joined and not yet ended."""
        self.received: list[str] = []
        self.admitted: list[str] = []
        self.tickets: list[str] = []
        self.outputs: list[EngineOutput] = []
        self._urgent = asyncio.Event()

    def hurry(self) -> None:
        """Send now, because a client is waiting for something that has been added."""
        self._urgent.set()

    async def messages(self) -> AsyncIterator[FeedMessage]:
        """Yield messages until the feed has been without answers for a heartbeat."""
        sent_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_UNHURRIED_S):
                    await self._urgent.wait()
            self._urgent.clear()
            if not (self.outputs or self.admitted or self.received):
                if time.monotonic() - sent_at < HEARTBEAT_S:
                    continue
                if not self.answers:
                    return
            message = FeedMessage(self.received, self.admitted, self.tickets, self.outputs)
            self.received = []
            self.admitted = []
            self.tickets = []
            self.outputs = []
            yield message
            sent_at = time.monotonic()
