"""The form of a feed's messages."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent, plain_event
from dovetail_serve.cluster.messages import Refusal, WeightsNote

MAX_PIECE_BYTES = 1 << 20
"""Serve's gRPC refuses a message over 4 MiB by default, which would end every answer of a feed."""

_COLUMNS_FROM = 8
"""Fewer outputs are written as rows, since columns take longer to set up."""

Piece = tuple[bytes, bool]
"""Part of an encoded message, and whether it is the last part."""


class FeedMessage(NamedTuple):
    """All that a replica has for one ingress: one step's outputs, unless the feed is behind."""

    received: list[str]
    """The tickets of the calls that have joined this feed."""
    admitted: list[str]
    tickets: list[str]
    """The ticket of each output."""
    outputs: list[EngineOutput]
    """Once decoded, each has its ticket as its `request_id`."""
    refused: list[tuple[str, Refusal | Exception | None]]
    """What calls would have yielded, had they not come down the socket. None is for a failure."""
    weights: list[tuple[str, WeightsNote]]

    @classmethod
    def empty(cls) -> "FeedMessage":
        return cls(received=[], admitted=[], tickets=[], outputs=[], refused=[], weights=[])

    def encode(self) -> bytes:
        """The outputs are taken apart, since pickle is several times slower on named tuples."""
        pack = _pack_rows if len(self.outputs) < _COLUMNS_FROM else _pack_columns
        outputs = pack(self.outputs)
        message = self.received, self.admitted, self.tickets, outputs, self.refused, self.weights
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)

    def pieces(self) -> Iterator[Piece]:
        data = self.encode()
        for start in range(0, len(data), MAX_PIECE_BYTES):
            end = start + MAX_PIECE_BYTES
            yield data[start:end], end >= len(data)

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "FeedMessage":
        received, admitted, tickets, packed, refused, weights = pickle.loads(data)
        unpack = _unpack_rows if len(tickets) < _COLUMNS_FROM else _unpack_columns
        return cls(received, admitted, tickets, unpack(tickets, packed), refused, weights)


def _pack_rows(outputs: Sequence[EngineOutput]) -> list[tuple[Any, ...]]:
    return [(sequence, event and tuple(event), *rest) for _, sequence, event, *rest in outputs]


def _unpack_rows(tickets: Sequence[str], rows: Any) -> list[EngineOutput]:
    return [
        EngineOutput(ticket, sequence, event and TokenEvent(*event), *rest)
        for ticket, (sequence, event, *rest) in zip(tickets, rows, strict=True)
    ]


def _pack_columns(outputs: Sequence[EngineOutput]) -> tuple[Any, ...]:
    columns = _columns(outputs, EngineOutput)
    del columns["request_id"]
    events = columns.pop("event")
    missing = [row for row, event in enumerate(events) if event is None]
    if missing:
        events = [event or TokenEvent(0) for event in events]
    return columns, _columns(events, TokenEvent), missing


def _unpack_columns(tickets: Sequence[str], packed: Any) -> list[EngineOutput]:
    columns, event_columns, missing = packed
    events: list[Any]
    if len(event_columns) == 1:
        events = [*map(plain_event, event_columns["token"])]
    else:
        events = _rows(event_columns, TokenEvent)
    for row in missing:
        events[row] = None
    return _rows(columns | {"request_id": tickets, "event": events}, EngineOutput)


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
