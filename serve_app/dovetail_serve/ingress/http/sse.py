"""Server-sent events."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass

from starlette.responses import StreamingResponse

_MAX_LINE = 65_000

# The output is ASCII, because some clients also split lines at U+2028 and U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_encode_in_lines = json.JSONEncoder(separators=(",\n", ":")).encode


@dataclass(frozen=True)
class Framing:
    """How a protocol writes its events into a stream."""

    named: bool = False
    """Whether an event's `type` is also sent as its SSE name."""
    last_data: str | None = None
    """The data of one more event that ends every stream, if the protocol has one."""

    def encode(self, events: Iterable[Mapping[str, object]]) -> str:
        text = ""
        for event in events:
            data = _encode(event)
            if len(data) > _MAX_LINE:  # A client joins an event's lines again.
                data = _encode_in_lines(event).replace("\n", "\ndata: ")
            if self.named:
                text += f"event: {event['type']}\n"
            text += f"data: {data}\n\n"
        return text


def stream(events: AsyncIterator[str], headers: Mapping[str, str]) -> StreamingResponse:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, 200, {**headers, **unbuffered}, "text/event-stream")
