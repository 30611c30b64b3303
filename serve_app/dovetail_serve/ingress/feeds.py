"""The ingress's calls to the engines, and the sorting of what their feeds carry.

`cluster/messages.py` describes the protocol.
"""

import asyncio
import contextvars
import itertools
import logging
from collections.abc import Callable
from typing import Any

from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_serve.cluster import ray_compat
from dovetail_serve.cluster.broadcast import ask_all
from dovetail_serve.cluster.feed import FeedMessage
from dovetail_serve.cluster.messages import (
    SILENCE_S,
    Admitted,
    Caller,
    FeedOpened,
    GenerateCall,
    QueueFull,
    Refusal,
)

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
        self, ticket: str, accept: Callable[[EngineOutput], None], wake: Callable[[], None]
    ) -> None:
        self.ticket = ticket
        self.accept = accept
        self.wake = wake
        """`accept` is given each output, and `wake` is called soon after one or more of them."""
        self.feed: object = None
        """The feed that it has joined, once the replica has said so."""
        self.verdict: Verdict | None = None
        self.decided = asyncio.Event()
        """This is set with the verdict, or with no verdict if the replica is lost before one."""
        self.lost = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        """The task that follows its call, unless that call has become a feed."""

    def decide(self, verdict: Verdict | None) -> None:
        if not self.decided.is_set():
            self.verdict = verdict
            self.decided.set()


class Feeds:
    """All the calls of one ingress to one model's engines."""

    def __init__(self, engines: DeploymentHandle, caller: Caller) -> None:
        self._engines = engines
        self._caller = caller
        self._generate = engines.options(stream=True, method_name="generate")
        self._tickets = map(str, itertools.count())
        self._attempts: dict[str, Attempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._due: dict[Attempt, None] = {}
        """The attempts that have outputs and are still to be woken, the longest waiting first."""

    @property
    def unavailable(self) -> bool:
        """Whether no replica will come, as when the server is stopping."""
        return ray_compat.is_unavailable(self._generate)

    async def ask_all(self, method: str) -> list[Any]:
        return await ask_all(self._engines, method)

    def call(
        self, job: GenerateCall, accept: Callable[[EngineOutput], None], wake: Callable[[], None]
    ) -> Attempt:
        ticket = next(self._tickets)
        attempt = self._attempts[ticket] = Attempt(ticket, accept, wake)
        following = self._follow(attempt, job._replace(caller=self._caller, ticket=ticket))
        # Serve cancels the calls made in a request's context with it, and this may become a feed.
        attempt.task = task = asyncio.create_task(following, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return attempt

    def close(self, attempt: Attempt, finished: bool = False) -> None:
        """Take no more of an attempt's outputs, and abort it unless it has finished."""
        if self._attempts.pop(attempt.ticket, None) and attempt.task and not finished:
            attempt.task.cancel()

    def start_new_feeds(self) -> None:
        """Keep later calls off today's feeds, one of which may be open at only its far end."""
        self._caller = self._caller._replace(epoch=self._caller.epoch + 1)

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
                    attempt.task = None
                    await self._read_feed(call, Admitted(verdict.replica, verdict.parts))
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

    async def _read_feed(self, call: Any, admitted: Admitted) -> None:
        """Take outputs as fast as they come, so that a slow client never holds up a replica."""
        pieces: list[bytes] = []
        cause = "its feed ended"
        try:
            while True:
                async with asyncio.timeout(SILENCE_S):
                    piece, last = await anext(call)
                pieces.append(piece)
                if last:
                    self._sort(FeedMessage.decode(b"".join(pieces)), call, admitted)
                    pieces.clear()
        except StopAsyncIteration:
            pass
        except Exception as error:
            cause = type(error).__name__
            self.start_new_feeds()
        finally:
            for attempt in [each for each in self._attempts.values() if each.feed is call]:
                self._lose(attempt, cause)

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
        for attempt in filter(None, map(find, message.admitted)):
            attempt.decide(admitted)
        waking = bool(due)
        for output in message.outputs:
            if (addressee := find(output.request_id)) is not None:
                addressee.accept(output)
                due[addressee] = None
        if not waking:
            self._wake_some()

    def _wake_some(self) -> None:
        for attempt in [*itertools.islice(self._due, _WAKES_PER_TURN)]:
            del self._due[attempt]
            attempt.wake()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
