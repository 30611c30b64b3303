"""Admission and failover for one answer.

The token events so far are all the state that an answer has, so it can go on at another replica.
"""

import asyncio
import contextlib
import time
from array import array
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Self

from ray.serve.exceptions import DeploymentUnavailableError

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_serve.cluster.garbage import drop_tracebacks
from dovetail_serve.cluster.messages import (
    SILENCE_S,
    Admitted,
    GenerateCall,
    NotLoaded,
    OtherFingerprint,
    QueueFull,
    Refusal,
    Unhealthy,
)
from dovetail_serve.cluster.training.orders import CatchUp
from dovetail_serve.ingress.errors import ApiError, not_loaded
from dovetail_serve.ingress.feeds import Attempt, Feeds, Verdict
from dovetail_serve.ingress.weight_history import VersionSpan, WeightHistory

MAX_BACKLOG = 1 << 16
"""How many outputs a client may leave unread before its stream is ended."""

MAX_TRIES = 5
"""How many replicas may die under one answer, whether or not they had admitted it."""

MAX_FRUITLESS_TRIES = 2
"""How many replicas in a row may die before giving a token. The request may be killing them."""

REPLICA_WAIT_S = 300
FINGERPRINT_WAIT_S = 30
"""How long an answer that has lost its replica may find only ones with other fingerprints."""
_RETRY_PAUSE_S = 0.2
_CHECK_PERIOD_S = 1.0


def _no_replica() -> ApiError:
    return ApiError(503, "No engine replica is available.", code="no_replica")


def _queue_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again.", code="queue_full")


class Answer:
    """An async context manager that yields the outputs of one call's sequences.

    Entering waits for admission, so that a refusal comes before any header is sent. Leaving aborts
    whatever is unfinished.
    """

    _attempt: Attempt

    def __init__(
        self,
        feeds: Feeds,
        requests: list[Request],
        streamed: bool,
        on_resume: Callable[[], None],
        catch_up: CatchUp | None = None,
    ) -> None:
        self.requests = requests
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.resumes = 0
        self.weights = WeightHistory(range(len(requests)))
        self._catch_up = catch_up or CatchUp()
        self._lengths: dict[int, int] = {}  # Of the sequences that have finished.
        self._feeds = feeds
        self._streamed = streamed
        self._on_resume = on_resume
        self._unfinished: dict[int, list[TokenEvent]] = {r.index: [] for r in requests}
        self._unread: list[EngineOutput] = []
        self._backlog = 0
        """How many outputs the reader has been woken for, and has not taken."""
        self._waiter: asyncio.Future[None] | None = None
        self._failure: Exception | None = None
        self._failed_on: frozenset[str] = frozenset()
        self._losses = self._fruitless = self._tokens_at_last_loss = 0
        self._cached: dict[int, int] = {}  # By the sequence of each prompt's first choice.

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests if request.choice == 0)

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    def version_spans(self, sequence: int) -> list[VersionSpan]:
        """For a sequence whose last output has come."""
        return self.weights.spans(sequence, self._lengths[sequence])

    async def __aenter__(self) -> Self:
        try:
            replica = await self._submit()
        except BaseException:
            self._close()
            raise
        self._failover = asyncio.create_task(self._fail_over(replica))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._failover.cancel()
        self._close()

    async def __aiter__(self) -> AsyncIterator[list[EngineOutput]]:
        """Yield all the outputs that are ready, each time that the reader asks."""
        new_future = asyncio.get_running_loop().create_future
        while self._unread or self._unfinished:
            if outputs := self._unread:
                self._unread = []
                self._backlog = 0
                yield outputs
            elif self._failure:
                raise self._failure
            else:
                self._waiter = new_future()
                await self._waiter

    def _close(self) -> None:
        self._feeds.close(self._attempt)
        # An answer is in reference cycles, so it may wait long to be freed. Its call has this list.
        if self.requests[0].images:
            self.requests[:] = [replace(request, images=()) for request in self.requests]
            drop_tracebacks(self._failure)

    async def _submit(self) -> str:
        """Go from replica to replica until one admits what is unfinished, and give its name."""
        # A list of ints is unpickled in one call, which would hold up the replica's step loop.
        prompts = {id(request.prompt): request.prompt for request in self.requests}
        packed = {key: array("i", prompt) for key, prompt in prompts.items()}
        carried = self.weights.mixed
        requests = []
        for index, events in self._unfinished.items():
            request = self.requests[index]
            prompt = packed[id(request.prompt)]
            done = tuple(events)
            requests.append(
                replace(request, prompt=prompt, events=done, delivered=len(done), carried=carried)
            )
        job = GenerateCall(
            requests,
            self._streamed,
            self._failed_on,
            parts=self.weights.parts,
            catch_up=self._catch_up,
        )
        deadline = time.monotonic() + REPLICA_WAIT_S
        first_stranger = None
        while True:
            verdict = await self._ask(job, deadline)
            if isinstance(verdict, Admitted):
                self.weights.admitted(verdict.parts)
                return verdict.replica
            self._feeds.close(self._attempt)
            if isinstance(verdict, DeploymentUnavailableError) or time.monotonic() > deadline:
                raise _no_replica()
            if isinstance(verdict, Exception):
                raise verdict
            if isinstance(verdict, QueueFull | NotLoaded) and (
                not verdict.has_peers or verdict.replica in job.declined_by
            ):
                raise not_loaded(verdict.cause) if isinstance(verdict, NotLoaded) else _queue_full()
            if isinstance(verdict, OtherFingerprint):
                first_stranger = first_stranger or time.monotonic()
                if time.monotonic() - first_stranger >= FINGERPRINT_WAIT_S:
                    message = "The replica was lost, and no other has its system_fingerprint."
                    raise ApiError(503, message, code="no_replica")
            if isinstance(verdict, Refusal):
                job = job._replace(declined_by=job.declined_by | {verdict.replica})
            if verdict is None:
                self._count_loss()
            if verdict is None or isinstance(verdict, Unhealthy | OtherFingerprint):
                await asyncio.sleep(_RETRY_PAUSE_S)  # Serve has yet to start another replica.

    async def _ask(self, job: GenerateCall, deadline: float) -> Verdict | None:
        """Make one call, waiting for a replica to start if need be. None means that it was lost."""
        self._attempt = attempt = self._feeds.call(
            job, self._accept, self._wake, self.weights.record
        )

        sent_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_PERIOD_S):
                    await attempt.decided.wait()
            if attempt.decided.is_set():
                return attempt.verdict
            if attempt.feed is not None:  # A replica has it, and may hold it through a pause.
                continue
            if time.monotonic() > deadline or self._feeds.unavailable:
                raise _no_replica()
            if time.monotonic() - sent_at > SILENCE_S:
                # It may have gone to a frozen replica, or to a node that has vanished.
                self._feeds.start_new_feeds()
                return Unhealthy("")

    def _count_loss(self) -> None:
        made_progress = self.completion_tokens > self._tokens_at_last_loss
        self._tokens_at_last_loss = self.completion_tokens
        self._losses += 1
        self._fruitless = 0 if made_progress else self._fruitless + 1
        if self._losses >= MAX_TRIES or self._fruitless >= MAX_FRUITLESS_TRIES:
            message = f"{self._losses} replicas failed while working on this request."
            raise ApiError(500, message, code="replica_lost")

    async def _fail_over(self, replica: str) -> None:
        try:
            while True:
                await self._attempt.lost.wait()
                self._count_loss()
                self._failed_on |= {replica}
                replica = await self._submit()
                self.resumes += 1
                self._on_resume()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Abort the answer, and have its reader raise once it has had the earlier outputs."""
        self._feeds.close(self._attempt)
        self._failure = error
        self._wake()

    def _accept(self, output: EngineOutput) -> None:
        """This runs for every token."""
        sequence = output.sequence
        reason = output.finish_reason
        if reason == "error":
            self._fail(ApiError(500, str(output.stop_reason), code="generation_failed"))
            return
        # After a partial replay, the prompt is looked up only when decoding goes on. After a
        # failover, the first replica's count stands.
        if (
            output.cached_tokens
            and not (self._failed_on and self._unfinished[sequence])
            and self.requests[sequence].choice == 0
        ):
            self._cached[sequence] = output.cached_tokens
        if event := output.event:
            self._unfinished[sequence].append(event)
            self.completion_tokens += 1
        self._unread.append(output)
        if reason:
            self._lengths[sequence] = len(self._unfinished.pop(sequence))
            self.reasoning_tokens += output.reasoning_tokens
            if not self._unfinished:
                self._feeds.close(self._attempt, finished=True)

    def _wake(self) -> None:
        if self._backlog > MAX_BACKLOG and self._unfinished and not self._failure:
            message = f"The client fell over {MAX_BACKLOG} tokens behind in reading its stream."
            self._fail(ApiError(408, message, code="slow_reader"))
        self._backlog = len(self._unread)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
