"""The Unix socket that carries a feed whose two ends share a node.

Its address is in Linux's abstract namespace, so a killed replica leaves no file. Any process on the
node can connect there, but only the ingress knows the secret, which reached it through Serve.
"""

import asyncio
import contextlib
import secrets
import socket
import struct
import time
from collections.abc import AsyncIterator, Callable

from dovetail_serve.cluster.messages import Invitation

_LENGTH = struct.Struct("Q")
_GREETING_S = 2


class Listener:
    """The replica's end. It takes one connection: the first that gives the secret."""

    def __init__(self, on_join: Callable[[], object]) -> None:
        self.invitation = Invitation(f"\0dovetail-{secrets.token_hex(16)}", secrets.token_bytes())
        self.connection: socket.socket | None = None
        self._on_join = on_join
        self._listener = socket.create_server(self.invitation.address, family=socket.AF_UNIX)
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())
        self._accepting.add_done_callback(lambda _: self._listener.close())

    def close(self) -> None:
        self._accepting.cancel()
        if self.connection:
            self.connection.close()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        secret = self.invitation.secret
        while not self.connection:
            connection, _ = await loop.sock_accept(self._listener)
            try:
                with contextlib.suppress(OSError):
                    async with asyncio.timeout(_GREETING_S):
                        greeting = await loop.sock_recv(connection, len(secret))
                    if secrets.compare_digest(greeting, secret):
                        self.connection = connection
            finally:
                if not self.connection:
                    connection.close()
        self._on_join()


def try_to_join(connection: socket.socket, invitation: Invitation) -> None:
    """From another node this fails, and the feed stays on its call."""
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        connection.connect(invitation.address)
        connection.send(invitation.secret)


def frame(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def send_what_fits(connection: socket.socket, data: bytes) -> bytes:
    """Return the rest. An error is left for whoever sends that."""
    try:
        return data[connection.send(data) :]
    except OSError:
        return data


class FrameReader(asyncio.Protocol):
    """Cuts what arrives into messages."""

    def __init__(self, take: Callable[[bytearray], None]) -> None:
        self._take = take
        self._buffer = bytearray()
        self._heard_at = time.monotonic()
        self._ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            self._take(buffer[_LENGTH.size : end])
            del buffer[:end]

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()

    async def wait_for_end(self, silence_s: float) -> None:
        """Too long a silence is a `TimeoutError`. A timeout on each read would cost every token."""
        while not self._ended.is_set():
            left = self._heard_at + silence_s - time.monotonic()
            if left <= 0:
                raise TimeoutError
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), left)


@contextlib.asynccontextmanager
async def reading(
    connection: socket.socket, reader: FrameReader
) -> AsyncIterator[asyncio.Transport]:
    """The transport has a copy of the socket, so the socket itself can still be written to."""
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_unix_connection(lambda: reader, sock=connection.dup())
    try:
        yield transport
    finally:
        transport.abort()
