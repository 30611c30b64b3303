"""Admission and failover for one answer.

The token events so far are all the state that an answer has, so it can go on at another replica.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, Self

from ray.serve.exceptions import (
    BackPressureError,
    DeploymentUnavailableError,
    RequestCancelledError,
)
from ray.serve.handle import DeploymentHandle

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_serve.cluster import ray_compat
from dovetail_serve.cluster.mailbox import Mailbox
from dovetail_serve.cluster.messages import SILENCE_S, Caller, GenerateCall, QueueFull, Unhealthy
from dovetail_serve.ingress.errors import ApiError

log = logging.getLogger(__name__)

MAX_BACKLOG = 1 << 16
"""How many outputs a client may leave unread before its stream is ended."""

MAX_TRIES = 5
"""How many replicas may die under one answer, whether or not they had admitted it."""

MAX_FRUITLESS_TRIES = 2
"""How many replicas in a row may die before giving a token. The request may be killing them."""

REPLICA_WAIT_S = 300
_RETRY_PAUSE_S = 0.2


class Answer:
    """An async context manager that yields the outputs of one call's sequences.

    Entering waits for admission, so that a refusal comes before any header is sent. Leaving aborts
    whatever is unfinished.
    """

    def __init__(
        self,
        engines: DeploymentHandle,
        requests: list[Request],
        streamed: bool,
        on_resume: Callable[[], None],
        caller: Caller | None = None,
    ) -> None:
        self.requests, self._caller = requests, caller
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.resumes = 0
        self._engines, self._streamed, self._on_resume = engines, streamed, on_resume
        self._unfinished: dict[int, list[TokenEvent]] = {r.index: [] for r in requests}
        self._mailbox = Mailbox[EngineOutput]()
        self._failed_on: frozenset[str] = frozenset()
        self._replica = ""
        self._losses = self._fruitless = 0
        self._cached: dict[int, int] = {}  # By the sequence of each prompt's first choice.
        self._call: Any = None

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests if request.choice == 0)

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    async def __aenter__(self) -> Self:
        try:
            await self._submit()
        except BaseException:
            self._call.cancel()
            raise
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reader.cancel()
        if self._unfinished:
            self._call.cancel()

    async def __aiter__(self) -> AsyncIterator[list[EngineOutput]]:
        """Yield all the outputs that are ready, each time that the reader asks."""
        left = len(self.requests)
        while left:
            outputs = await self._mailbox.collect()
            left -= sum(output.finish_reason is not None for output in outputs)
            yield outputs

    async def _submit(self) -> None:
        """Have a replica admit what is unfinished, waiting for one to start if need be."""
        requests = [
            replace(self.requests[index], events=tuple(events), delivered=len(events))
            for index, events in self._unfinished.items()
        ]
        job = GenerateCall(requests, self._streamed, self._failed_on, caller=self._caller)
        try:
            async with asyncio.timeout(REPLICA_WAIT_S) as deadline:
                watch = asyncio.create_task(self._expire_if_unavailable(deadline))
                try:
                    verdict = await self._ask(job)
                finally:
                    watch.cancel()
        except (TimeoutError, DeploymentUnavailableError):
            raise ApiError(503, "No engine replica is available.", code="no_replica") from None
        if isinstance(verdict, QueueFull):
            raise ApiError(429, "The server's queue is full. Try again.", code="queue_full")
        if isinstance(verdict, Exception):
            raise verdict
        self._replica = verdict.replica

    async def _expire_if_unavailable(self, deadline: asyncio.Timeout) -> None:
        """End the wait once no replica will come, as when the server is stopping."""
        while not ray_compat.is_unavailable(self._engines):
            await asyncio.sleep(1)
        if not deadline.expired():
            deadline.reschedule(0)

    async def _ask(self, job: GenerateCall) -> Any:
        """Go from replica to replica, until one admits or refuses the call, or all are full."""
        while True:
            self._call = self._engines.generate.remote(job)
            try:
                verdict = await self._next_message()
            except BackPressureError:
                return QueueFull("", has_peers=False)
            except DeploymentUnavailableError:
                raise
            except Exception as error:
                # Serve itself retries a replica that was dead already, so this one had the call.
                log.warning("A replica died while admitting a request: %s", type(error).__name__)
                self._count_loss(made_progress=False)
                await asyncio.sleep(_RETRY_PAUSE_S)
                continue
            if isinstance(verdict, Unhealthy):  # Serve has yet to hear of it.
                await asyncio.sleep(_RETRY_PAUSE_S)
            elif (
                not (isinstance(verdict, QueueFull) and verdict.has_peers)
                or verdict.replica in job.declined_by
            ):
                return verdict
            job = job._replace(declined_by=job.declined_by | {verdict.replica})

    def _count_loss(self, made_progress: bool) -> None:
        self._losses += 1
        self._fruitless = 0 if made_progress else self._fruitless + 1
        if self._losses >= MAX_TRIES or self._fruitless >= MAX_FRUITLESS_TRIES:
            message = f"{self._losses} replicas failed while working on this request."
            raise ApiError(500, message, code="replica_lost")

    async def _read(self) -> None:
        """Take outputs as fast as they come, so that a slow client never holds up a replica."""
        try:
            while True:
                before = self.completion_tokens
                await self._read_call()
                if not self._unfinished:
                    return
                self._count_loss(made_progress=self.completion_tokens > before)
                self._failed_on |= {self._replica}
                await self._submit()
                self.resumes += 1
                self._on_resume()
        except Exception as error:
            self._call.cancel()
            self._mailbox.fail(error)

    async def _read_call(self) -> None:
        """Read until the answer is finished, or its replica is lost."""
        while True:
            try:
                async with asyncio.timeout(SILENCE_S):
                    outputs = await self._next_message()
            except StopAsyncIteration:
                return
            except Exception as error:
                log.warning("Replica %s lost a request: %s", self._replica, type(error).__name__)
                self._call.cancel()  # A replica that was only slow must not go on with it.
                return
            self._accept(outputs)

    async def _next_message(self) -> Any:
        try:
            return await anext(self._call)
        except RequestCancelledError:
            # Serve raises this when this task is cancelled. When a client leaves, it also cancels
            # the call just before it cancels this task. Neither case means a lost replica.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise asyncio.CancelledError from None
            await asyncio.sleep(_RETRY_PAUSE_S)
            raise

    def _accept(self, outputs: list[EngineOutput]) -> None:
        if len(self._mailbox) > MAX_BACKLOG:
            message = f"The client fell over {MAX_BACKLOG} tokens behind in reading its stream."
            raise ApiError(408, message, code="slow_reader")
        for output in outputs:
            if output.finish_reason == "error":
                raise ApiError(500, str(output.stop_reason), code="generation_failed")
            # After a partial replay, the prompt is looked up only when decoding goes on. After a
            # failover, the first replica's count stands.
            counts = not (self.resumes and self._unfinished[output.sequence])
            if output.cached_tokens and counts and self.requests[output.sequence].choice == 0:
                self._cached[output.sequence] = output.cached_tokens
            if output.event:
                self._unfinished[output.sequence].append(output.event)
                self.completion_tokens += 1
            if output.finish_reason:
                del self._unfinished[output.sequence]
                self.reasoning_tokens += output.reasoning_tokens
            self._mailbox.post(output)
