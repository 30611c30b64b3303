"""The replica's end of a feed."""

import asyncio
import contextlib
import pickle
import socket
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_serve.cluster import feed_socket
from dovetail_serve.cluster.feed_message import FeedMessage, Piece
from dovetail_serve.cluster.messages import (
    HEARTBEAT_S,
    Abort,
    FeedMoved,
    GenerateCall,
    Refusal,
    WeightsNote,
)

_UNHURRIED_S = 0.5
"""How long a feed may hold what no client is waiting for."""


class Feed:
    """Gathers what a replica has for one ingress, and sends all of it at each wake-up.

    Any thread may call `add`, `note_weights` and `hurry`.
    """

    def __init__(
        self,
        ingress_is_dead: Callable[[], bool],
        answer: Callable[[GenerateCall, "Feed"], Coroutine[Any, Any, None]],
    ) -> None:
        """`answer` runs each call that comes down the socket. Cancelling it aborts that answer."""
        self.answers = 0
        """How many calls have joined and not yet ended."""
        self._ingress_is_dead = ingress_is_dead
        self._answer = answer
        self._socket_calls: dict[str, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()
        self._urgent = asyncio.Event()
        self._listener = feed_socket.Listener(on_join=self._urgent.set)
        self.invitation = self._listener.invitation

        self._lock = threading.Lock()  # It guards all that follows.
        self._next_message = FeedMessage.empty()
        self._sent_at = time.monotonic()
        self._free_socket: socket.socket | None = None
        """The feed's socket, while any thread may write the next message to it."""
        self._unsent = b""
        """The end of a message for which that socket had no room."""

    def note_received(self, ticket: str) -> None:
        with self._lock:
            self._next_message.received.append(ticket)

    def note_admitted(self, ticket: str) -> None:
        with self._lock:
            self._next_message.admitted.append(ticket)

    def note_weights(self, ticket: str, note: WeightsNote) -> None:
        with self._lock:
            self._next_message.weights.append((ticket, note))

    def refuse(self, ticket: str, refusal: Refusal | Exception | None) -> None:
        with self._lock:
            self._next_message.refused.append((ticket, refusal))
        self.hurry()

    def add(self, tickets: list[str], outputs: list[EngineOutput]) -> None:
        with self._lock:
            self._next_message.tickets.extend(tickets)
            self._next_message.outputs.extend(outputs)

    def hurry(self) -> None:
        """Send now, because a client is waiting for something that has been added."""
        with self._lock:
            if self._free_socket:
                data = feed_socket.frame(self._take().encode())
                self._unsent = feed_socket.send_what_fits(self._free_socket, data)
                if not self._unsent:
                    return
                self._free_socket = None
        self._loop.call_soon_threadsafe(self._urgent.set)

    async def run(self) -> AsyncGenerator[Piece | FeedMoved, None]:
        """Send until the feed has had no answers for a heartbeat. Yield what its call carries."""
        while not (connection := self._listener.connection):
            if not await self._wait_until_due():
                return
            with self._lock:
                message = self._take()
            for piece in message.pieces():
                yield piece
        yield FeedMoved()
        async with feed_socket.reading(connection, feed_socket.FrameReader(self._take_call)):
            with contextlib.suppress(ConnectionError):
                await self._write_to(connection)

    def close(self) -> None:
        for call in self._socket_calls.values():
            call.cancel()
        with self._lock:
            self._free_socket = None
        self._listener.close()

    def _take_call(self, data: bytearray) -> None:
        message: GenerateCall | Abort = pickle.loads(data)
        calls = self._socket_calls
        if isinstance(message, Abort):
            if call := calls.get(message.ticket):
                call.cancel()
        else:
            call = calls[message.ticket] = asyncio.create_task(self._answer(message, self))
            call.add_done_callback(lambda _: calls.pop(message.ticket))

    async def _write_to(self, connection: socket.socket) -> None:
        """Write what `hurry` does not: heartbeats, what can wait, and what a full socket delays."""
        while True:
            with self._lock:
                self._free_socket = connection
            if not await self._wait_until_due():
                return
            with self._lock:
                self._free_socket = None
                data = self._unsent + feed_socket.frame(self._take().encode())
                self._unsent = b""
            await self._loop.sock_sendall(connection, data)

    async def _wait_until_due(self) -> bool:
        """Wait until a message should go, or tell that the feed should end."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_UNHURRIED_S):
                    await self._urgent.wait()
            urgent = self._urgent.is_set()
            self._urgent.clear()
            if self._ingress_is_dead():
                return False
            if urgent or any(self._next_message) or self._unsent:
                return True
            if time.monotonic() - self._sent_at >= HEARTBEAT_S:
                return bool(self.answers or self._socket_calls)

    def _take(self) -> FeedMessage:
        message = self._next_message
        self._next_message = FeedMessage.empty()
        self._sent_at = time.monotonic()
        return message
