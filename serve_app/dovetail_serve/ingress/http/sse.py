"""Server-sent events."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from starlette.responses import StreamingResponse
from starlette.types import Send

_MAX_LINE = 65_000

KEEP_ALIVE_CHECK_S = 4.0
"""A stream that sent nothing between two checks gets a keep-alive, so no gap passes twice this."""

# The output is ASCII, because some clients also split lines at U+2028 and U+0085.
_encode_in_lines = json.JSONEncoder(separators=(",\n", ":"), allow_nan=False).encode


@dataclass(frozen=True)
class Framing:
    """How a protocol writes its events into a stream."""

    named: bool = False
    """Whether an event's `type` is also sent as its SSE name."""
    last_data: str | None = None
    """The data of one more event that ends every stream, if the protocol has one."""
    keep_alive: str = ": keep-alive\n\n"

    def encode(self, event: Mapping[str, object]) -> str:
        data = _encode_in_lines(event)
        # Only a long event keeps its lines, which a client joins again.
        data = data.replace("\n", "\ndata: " if len(data) > _MAX_LINE else "")
        return f"event: {event['type']}\ndata: {data}\n\n" if self.named else f"data: {data}\n\n"


class EventStream(StreamingResponse):
    """A stream that is never silent for long, since proxies and clients would time it out."""

    def __init__(
        self, events: AsyncIterator[str], framing: Framing, headers: Mapping[str, str]
    ) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, 200, {**headers, **unbuffered}, "text/event-stream")
        self._events = events
        self._keep_alive = framing.keep_alive.encode()
        self._silent = True

    async def stream_response(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # A timer of its own, because a timeout on each read would cost every token.
        watcher = asyncio.create_task(self._break_silences(send))
        try:
            async for text in self._events:
                self._silent = False
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        finally:
            watcher.cancel()
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    async def _break_silences(self, send: Send) -> None:
        message = {"type": "http.response.body", "body": self._keep_alive, "more_body": True}
        with contextlib.suppress(OSError):  # The client has left, and the stream is about to end.
            while True:
                await asyncio.sleep(KEEP_ALIVE_CHECK_S)
                if self._silent:
                    await send(message)
                self._silent = True
