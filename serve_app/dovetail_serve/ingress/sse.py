"""Server-sent events."""

import json
from collections.abc import AsyncIterator, Mapping

from starlette.responses import StreamingResponse

# ASCII only: some clients split lines at U+2028 and U+0085 too.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(data: object) -> str:
    return f"data: {_encode(data)}\n\n"


def stream(events: AsyncIterator[str], headers: Mapping[str, str]) -> StreamingResponse:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, 200, {**headers, **unbuffered}, "text/event-stream")
