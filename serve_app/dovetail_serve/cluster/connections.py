"""What only the HTTP server can do for a connection, before a request reaches the application."""

import asyncio

from uvicorn import config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10


class GuardedConnection(HttpToolsProtocol):
    """Bounds a request's head in size and time, and ignores an offer to upgrade the protocol.

    uvicorn's parser takes any such offer as accepted, and drops the request's body. Its idle
    timeout starts only after a response, and any byte cancels it.
    """

    _in_body = False
    _head_bytes = 0
    _open_line = b""
    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Pass a head on line by line, without its Upgrade header, and a body as it comes."""
        self._unset_keepalive_if_required()
        data = self._open_line + data
        start = 0
        self._open_line = b""
        while not self._in_body and not self.transport.is_closing():
            end = data.find(b"\n", start) + 1
            if self._head_bytes + (end or len(data)) - start > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are over {MAX_HEAD_BYTES >> 10} KiB.")
            elif not end:
                self._open_line = data[start:]
                return
            else:
                line = data[start:end]
                start = end
                self._head_bytes += len(line)
                if line[:8].lower() != b"upgrade:":
                    super().data_received(line)
        if start < len(data) and not self.transport.is_closing():
            super().data_received(data[start:])

    def on_headers_complete(self) -> None:
        self._in_body = True
        self._head_bytes = 0
        self._cancel_deadline()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._expect_head()
        super().on_response_complete()

    def _expect_head(self) -> None:
        self._head_deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _cancel_deadline(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()


def install() -> None:
    """Have uvicorn use that class. Serve calls this in each process that is about to listen."""
    config.HTTP_PROTOCOLS["auto"] = f"{__name__}:{GuardedConnection.__name__}"
