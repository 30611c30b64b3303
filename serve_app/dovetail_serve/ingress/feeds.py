"""The ingress's calls to the engines, and the sorting of what their feeds carry.

`cluster/messages.py` describes the protocol.
"""

import asyncio
import contextvars
import functools
import itertools
import logging
import pickle
import socket
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_serve.cluster import feed_socket, ray_compat, uploads
from dovetail_serve.cluster.broadcast import ask_all, tell_all
from dovetail_serve.cluster.feed_message import FeedMessage
from dovetail_serve.cluster.messages import (
    SILENCE_S,
    Abort,
    Admitted,
    Caller,
    FeedMoved,
    FeedOpened,
    GenerateCall,
    ImagePiece,
    QueueFull,
    Refusal,
    Unhealthy,
    WeightsNote,
)
from dovetail_serve.cluster.training.orders import Order, OrderResult

log = logging.getLogger(__name__)

_WAKES_PER_TURN = 8
"""How many answers write in one turn of the event loop.

Feeds are read between the turns. So if writing is slower than the engines, the outputs of several
steps gather and share a write, and no queue of messages builds up.
"""

Verdict = Admitted | FeedOpened | Refusal | Exception


class Attempt:
    """One call for one answer."""

    def __init__(
        self,
        ticket: str,
        accept: Callable[[EngineOutput], None],
        wake: Callable[[], None],
        note_weights: Callable[[WeightsNote], None],
    ) -> None:
        self.ticket = ticket
        self.note_weights = note_weights
        self.accept = accept
        self.wake = wake
        """`accept` is given each output, and `wake` is called soon after one or more of them."""
        self.feed: object = None
        """The feed that it has joined, once the replica has said so."""
        self.verdict: Verdict | None = None
        self.decided = asyncio.Event()
        """This is set with the verdict, or with no verdict if the replica is lost before one."""
        self.lost = asyncio.Event()
        self.abort: Callable[[], object] | None = None
        """What cancels its call, unless that call has become a feed."""
        self.sent_on: object = None
        """The feed whose socket it went down, if it has no call."""
        self.upload: Callable[[str], Coroutine[Any, Any, None]] | None = None
        """If its images are not in its call, this sends them to the replica that it is given."""

    def decide(self, verdict: Verdict | None) -> None:
        if not self.decided.is_set():
            self.verdict = verdict
            self.decided.set()


class _Shortcut(NamedTuple):
    """The socket of a replica that has no peers."""

    feed: object
    replica: str
    transport: asyncio.Transport

    def send(self, message: GenerateCall | Abort) -> None:
        if not self.transport.is_closing():
            self.transport.write(feed_socket.frame(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)))


class Feeds:
    """All the calls of one ingress to one model's engines."""

    def __init__(self, engines: DeploymentHandle, caller: Caller) -> None:
        self._engines = engines
        self._caller = caller
        self._generate = engines.options(stream=True, method_name="generate")
        self._send_piece = engines.options(method_name="upload")
        self._tickets = map(str, itertools.count())
        self._attempts: dict[str, Attempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._shortcut: _Shortcut | None = None
        self._due: dict[Attempt, None] = {}
        """The attempts that have outputs and are still to be woken, the longest waiting first."""

    @property
    def unavailable(self) -> bool:
        """Whether no replica will come, as when the server is stopping."""
        return ray_compat.is_unavailable(self._generate)

    async def ask_all(self, method: str) -> list[Any]:
        return await ask_all(self._engines, method)

    async def order_all(self, order: Order) -> list[OrderResult | BaseException | None]:
        """Give each replica's result, the error of its death, or None if it has no model."""
        return await tell_all(self._engines, "obey", order)

    async def order_one(self, order: Order) -> OrderResult | None:
        """This starts a replica, if the model has scaled to none."""
        result: OrderResult | None = await self._engines.options(method_name="obey").remote(order)
        return result

    def call(
        self,
        job: GenerateCall,
        accept: Callable[[EngineOutput], None],
        wake: Callable[[], None],
        note_weights: Callable[[WeightsNote], None],
    ) -> Attempt:
        ticket = next(self._tickets)
        attempt = self._attempts[ticket] = Attempt(ticket, accept, wake, note_weights)
        job, files = uploads.split_off_files(job._replace(caller=self._caller, ticket=ticket))
        if files:
            attempt.upload = functools.partial(self._upload, job.caller, ticket, files)
        shortcut = self._shortcut
        if shortcut and ray_compat.routes_only_to(self._generate, shortcut.replica):
            attempt.sent_on = shortcut.feed
            attempt.abort = functools.partial(shortcut.send, Abort(ticket))
            shortcut.send(job)
            return attempt
        attempt.abort = self._start_task(self._follow(attempt, job)).cancel
        return attempt

    def close(self, attempt: Attempt, finished: bool = False) -> None:
        """Take no more of an attempt's outputs, and abort it unless it has finished."""
        attempt.upload = None  # An attempt that has become a feed would keep the files.
        if self._attempts.pop(attempt.ticket, None) and attempt.abort and not finished:
            attempt.abort()

    def start_new_feeds(self) -> None:
        """Keep later calls off today's feeds, one of which may be open at only its far end."""
        self._caller = self._caller._replace(epoch=self._caller.epoch + 1)
        self._shortcut = None

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Serve cancels the calls made in a request's context with it, and one may become a feed.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _upload(
        self, caller: Caller, ticket: str, files: uploads.Files, replica: str
    ) -> None:
        """If Serve no longer routes to that replica, the answer tries another."""
        for slices in uploads.in_pieces(files):
            if not (attempt := self._attempts.get(ticket)):
                return
            try:
                async with asyncio.timeout(SILENCE_S):
                    piece = ImagePiece(replica, caller, ticket, slices)
                    taken = await self._send_piece.remote(piece)
            except Exception as error:
                log.warning("Replica %s did not get an image: %s", replica, type(error).__name__)
                taken = False
            if not taken:
                attempt.decide(Unhealthy(replica))
                return

    async def _follow(self, attempt: Attempt, job: GenerateCall) -> None:
        call: Any = None
        ended = False
        try:
            call = self._generate.remote(job)
            verdict = await anext(call, None)
            if verdict is None:
                ended = True  # The last outputs may still be on their way.
            elif attempt.decided.is_set():
                self._lose(attempt, "its feed was closed")
            else:
                attempt.decide(verdict)
                if isinstance(verdict, FeedOpened):
                    attempt.abort = None
                    await self._read_feed(call, verdict)
        except BackPressureError:
            attempt.decide(QueueFull("", has_peers=False))
        except DeploymentUnavailableError as error:
            attempt.decide(error)
        except (Exception, asyncio.CancelledError) as error:
            # The replica's end may have been cancelled. If `close` did that, this does nothing.
            # Serve itself retries a replica that was dead already, so this one had the call.
            self._lose(attempt, type(error).__name__)
        finally:
            if call is not None and not ended:
                ray_compat.cancel_call(call)

    async def _read_feed(self, call: Any, opened: FeedOpened) -> None:
        """Take outputs as fast as they come, so that a slow client never holds up a replica."""
        admitted = Admitted(opened.replica, opened.parts)
        cause = "its feed ended"
        died = False

        def sort(data: bytes | bytearray) -> None:
            self._sort(FeedMessage.decode(data), call, admitted)

        try:
            with socket.socket(socket.AF_UNIX) as connection:
                if opened.invitation:
                    feed_socket.try_to_join(connection, opened.invitation)
                await _read_until_moved(call, sort)
                await self._read_socket(connection, feed_socket.FrameReader(sort), call, opened)
            async with asyncio.timeout(SILENCE_S):
                await anext(call)  # Only the call tells a replica's death from a feed's own end.
        except StopAsyncIteration:
            pass
        except Exception as error:
            cause = type(error).__name__
            died = not isinstance(error, TimeoutError)
            self.start_new_feeds()
        finally:
            for attempt in [*self._attempts.values()]:
                if attempt.feed is call or (attempt.sent_on is call and died):
                    self._lose(attempt, cause)
                elif attempt.sent_on is call:  # The replica has not looked at it.
                    attempt.decide(Unhealthy(opened.replica))

    async def _read_socket(
        self,
        connection: socket.socket,
        reader: feed_socket.FrameReader,
        call: Any,
        opened: FeedOpened,
    ) -> None:
        async with feed_socket.reading(connection, reader) as transport:
            shortcut = _Shortcut(call, opened.replica, transport)
            if not opened.has_peers:
                self._shortcut = shortcut
            try:
                await reader.wait_for_end(SILENCE_S)
            finally:
                if self._shortcut is shortcut:
                    self._shortcut = None

    def _lose(self, attempt: Attempt, cause: str) -> None:
        if attempt.ticket in self._attempts:
            replica = attempt.verdict.replica if isinstance(attempt.verdict, Admitted) else "?"
            log.warning("Replica %s lost a request: %s", replica, cause)
            self.close(attempt)  # A replica that was only slow must not go on with it.
            attempt.decide(None)
            attempt.lost.set()

    def _sort(self, message: FeedMessage, feed: object, admitted: Admitted) -> None:
        find = self._attempts.get
        due = self._due
        for attempt in filter(None, map(find, message.received)):
            attempt.feed = feed
            if attempt.upload:
                self._start_task(attempt.upload(admitted.replica))
        for ticket, note in message.weights:
            if noted := find(ticket):
                noted.note_weights(note)
        for attempt in filter(None, map(find, message.admitted)):
            attempt.decide(admitted)
        waking = bool(due)
        for output in message.outputs:
            if (addressee := find(output.request_id)) is not None:
                addressee.accept(output)
                due[addressee] = None
        for ticket, refusal in message.refused:
            if (refused := find(ticket)) and refusal and not refused.decided.is_set():
                refused.decide(refusal)
            elif refused:
                self._lose(refused, "its engine failed")
        if not waking:
            self._wake_some()

    def _wake_some(self) -> None:
        for attempt in [*itertools.islice(self._due, _WAKES_PER_TURN)]:
            del self._due[attempt]
            attempt.wake()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)


async def _read_until_moved(call: Any, take: Callable[[bytes], None]) -> None:
    """Join the pieces that a feed's call carries into messages."""
    pieces: list[bytes] = []
    while True:
        async with asyncio.timeout(SILENCE_S):
            sent = await anext(call)
        if isinstance(sent, FeedMoved):
            return
        piece, last = sent
        pieces.append(piece)
        if last:
            take(b"".join(pieces))
            pieces.clear()
