"""Server-sent events."""

import json
from collections.abc import AsyncIterator, Mapping

from starlette.responses import StreamingResponse

_MAX_LINE = 65_000

# ASCII only: some clients split lines at U+2028 and U+0085 too.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_encode_in_lines = json.JSONEncoder(separators=(",\n", ":")).encode


def event(data: object, name: str | None = None) -> str:
    text = _encode(data)
    if len(text) > _MAX_LINE:  # A client joins an event's lines again.
        text = _encode_in_lines(data).replace("\n", "\ndata: ")
    return f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n"


def stream(events: AsyncIterator[str], headers: Mapping[str, str]) -> StreamingResponse:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, 200, {**headers, **unbuffered}, "text/event-stream")
