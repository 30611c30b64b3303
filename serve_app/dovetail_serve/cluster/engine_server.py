"""Serves one engine to its callers: admission, feeds and aborts. It needs no Ray."""

import asyncio
import contextlib
import functools
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prometheus_client import Metric

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_serve.cluster.feed import Feed
from dovetail_serve.cluster.feed_message import Piece
from dovetail_serve.cluster.garbage import drop_tracebacks
from dovetail_serve.cluster.messages import (
    Caller,
    FeedMoved,
    FeedOpened,
    GenerateCall,
    ImagePiece,
    OtherFingerprint,
    QueueFull,
    Refusal,
    ReplicaStatus,
    Unhealthy,
)
from dovetail_serve.cluster.training.follower import StateFollower
from dovetail_serve.cluster.training.orders import Order, OrderResult
from dovetail_serve.cluster.training.state import StateStore
from dovetail_serve.cluster.uploads import Upload
from dovetail_serve.settings import Settings

if TYPE_CHECKING:
    from dovetail_engine.core.engine import Engine
    from dovetail_engine.identity import EngineIdentity

log = logging.getLogger(__name__)

_QUEUES_IN_ALL = 4
"""However many priorities there are, a replica holds at most so many full queues."""


@dataclass(slots=True)
class _OpenAnswer:
    feed: Feed
    ticket: str
    streamed: bool
    priority: int
    ended: asyncio.Future[bool]
    """True if the answer has finished, and false if its feed or the engine is lost."""
    unfinished: int = 0
    charge: int = 0
    """What it counts for against the queue's limit."""


class EngineServer:
    """The engine steps on its own thread. All here but `_sort` runs on the loop that makes it."""

    def __init__(
        self,
        engine: "Engine",
        identity: "EngineIdentity",
        settings: Settings,
        name: str,
        is_dead: Callable[[str], bool],
    ) -> None:
        """`is_dead` is asked about callers, by their names."""
        from dovetail_engine.core.engine_thread import EngineThread

        self._engine = engine
        self._first_parts = identity.first_parts
        self._name = name
        self._is_dead = is_dead
        self._limit = self._engine.capacity.max_batch_size + settings.max_queued_requests
        self._step_timeout_s = settings.step_timeout_s
        self._model = settings.model_at_revision
        self._has_peers = settings.max_replicas > 1
        self.depth = 0
        """How many sequences are running or waiting."""
        self._charged = Counter[int]()  # By priority.
        # Each answer can have a thread, so that none waits while another's grammar is compiled.
        self._preparing = ThreadPoolExecutor(self._limit, "prepare")
        self._failure: str | None = None
        self._feeds: dict[Caller, Feed] = {}
        self._answers: dict[str, _OpenAnswer] = {}
        self._uploads: dict[tuple[Caller, str], Upload] = {}  # By their calls' tickets.
        self._aborting: set[str] = set()
        """The ids of answers that have ended, but whose outputs the engine may yet deliver."""
        self._loop = loop = asyncio.get_running_loop()
        self._thread = EngineThread(
            self._engine,
            deliver=self._sort,
            on_failure=lambda error: loop.call_soon_threadsafe(self.fail, f"raised {error!r}"),
        )
        self._follower = None
        if settings.run:
            self._follower = StateFollower(
                StateStore(settings), engine, identity, self._thread, self._sort, self.fail
            )

    @property
    def _parts(self) -> Parts:
        return self._follower.parts if self._follower else self._first_parts

    async def start(self) -> None:
        """Wait for the weights that trainers have sent so far."""
        if self._follower:
            await self._follower.start()

    async def obey(self, order: Order) -> OrderResult:
        """During an edit that turns trainers' routes on, an old replica has nothing to do."""
        return await self._follower.obey(order) if self._follower else OrderResult()

    async def generate(
        self, job: GenerateCall
    ) -> AsyncGenerator[FeedOpened | Piece | FeedMoved | Refusal | Exception, None]:
        """Refuse an answer, or last as long as it does, or become its caller's feed."""
        if turned_away := self._turn_away(job):
            yield turned_away
        elif feed := self._feeds.get(job.caller):
            if refusal := await self._answer(job, feed):
                yield refusal
        else:
            is_dead = functools.partial(self._is_dead, job.caller.actor_name)
            is_dead()  # The first question starts the watch.
            feed = self._feeds[job.caller] = Feed(is_dead, self._answer_without_call)
            try:
                yield FeedOpened(self._name, self._parts, feed.invitation, self._has_peers)
                async with contextlib.aclosing(feed.run()) as pieces:
                    async for piece in pieces:
                        yield piece
            finally:
                del self._feeds[job.caller]
                feed.close()
                self._end_answers(feed)

    def upload(self, piece: ImagePiece) -> bool:
        """Tell whether the piece's call is waiting here."""
        upload = self._uploads.get((piece.caller, piece.ticket))
        if upload:
            upload.add(piece.slices)
        return upload is not None

    async def _with_files(
        self, job: GenerateCall, feed: Feed, ended: asyncio.Future[bool]
    ) -> GenerateCall:
        """Wait for the files that follow a call, or until its answer has `ended`."""
        key = job.caller, job.ticket
        upload = self._uploads[key] = Upload(job)
        feed.hurry()  # The ingress sends them once it knows which replica has the call.
        try:
            either: list[asyncio.Future[Any]] = [upload.complete, ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._uploads[key]
        if ended.done():
            return job
        requests = await self._loop.run_in_executor(self._preparing, upload.requests)
        return job._replace(requests=requests)

    def _turn_away(self, job: GenerateCall) -> Refusal | None:
        request_id = job.requests[0].id
        # An earlier call for this answer may not have been cancelled yet.
        repeated = request_id in self._answers or request_id in self._aborting
        if self._find_failure() or repeated or job.caller.model != self._model:
            return Unhealthy(self._name)
        if job.parts and not job.began_under(self._parts):
            return OtherFingerprint(self._name)
        if self._is_full(job.requests[0].params.priority) and not job.failed_on:
            return QueueFull(self._name, self._has_peers)
        return None

    async def _answer_without_call(self, job: GenerateCall, feed: Feed) -> None:
        """`generate`, for an answer that has come down its feed's socket."""
        try:
            if refusal := self._turn_away(job) or await self._answer(job, feed):
                feed.refuse(job.ticket, refusal)
        except Exception:
            if not self._failure:  # That has been logged once, for all answers.
                log.exception("An answer failed.")
            feed.refuse(job.ticket, None)

    async def _answer(self, job: GenerateCall, feed: Feed) -> Refusal | Exception | None:
        """Run an answer, whose outputs go to the feed. Cancelling this aborts the answer."""
        request_id = job.requests[0].id
        priority = job.requests[0].params.priority
        ended = self._loop.create_future()
        answer = _OpenAnswer(feed, job.ticket, job.streamed, priority, ended)
        self._answers[request_id] = answer
        self._count(answer, len(job.requests))
        feed.answers += 1
        feed.note_received(job.ticket)
        sequences = []
        follower = self._follower
        try:
            try:
                if job.upload_bytes:
                    job = await self._with_files(job, feed, ended)
                    if ended.done():
                        return Unhealthy(self._name)
                if follower:
                    await follower.enter(job, feed, ended)
                    if ended.done() or (job.parts and not job.began_under(follower.parts)):
                        return (Unhealthy if ended.done() else OtherFingerprint)(self._name)
                prepared = await self._loop.run_in_executor(
                    self._preparing, self._engine.prepare_all, job.requests
                )
            except RequestError as error:
                drop_tracebacks(error)
                return error  # If raised, the ingress would take it for this replica's failure.
            except Exception as error:
                log.exception("A request could not be prepared.")
                return RuntimeError(repr(error))
            if not answer.ended.done():
                sequences = [sequence for sequence, _ in prepared]
                if follower:
                    follower.prepared(job, feed, sequences)
                feed.note_admitted(job.ticket)
                if job.streamed:
                    feed.hurry()
                self._sort([output for _, folded in prepared for output in folded])
                self._thread.add(sequences)
            if await answer.ended:
                return None
            if self._failure:
                raise RuntimeError(self._failure)  # This request may be the cause.
            return Unhealthy(self._name)
        finally:
            ended.cancel()
            del self._answers[request_id]
            feed.answers -= 1
            if answer.unfinished and sequences:
                self._aborting.add(request_id)
                forget = functools.partial(self._aborting.remove, request_id)
                self._thread.abort(sequences, then=lambda: self._loop.call_soon_threadsafe(forget))
            self._count(answer, 0)
            if follower:
                follower.leave(job, feed)

    @property
    def adapters(self) -> tuple[str, ...]:
        """The digests of the adapters that the engine holds."""
        return self._engine.scheduler.admission.adapters.digests

    def status(self) -> ReplicaStatus:
        """Raises if the engine has failed or is frozen."""
        if failure := self._find_failure():
            raise RuntimeError(failure)
        return ReplicaStatus(self._engine.capacity.max_model_len, self._parts)

    def metrics(self) -> list[Metric]:
        return list(self._engine.metrics.registry.collect())

    def stop(self) -> None:
        """Call this before the event loop closes, since the step thread hands it work."""
        if self._follower:
            self._follower.stop()
        self._thread.stop()

    def _is_full(self, priority: int) -> bool:
        """Less urgent work takes no room from a request, since it would be displaced."""
        ahead = sum(charge for level, charge in self._charged.items() if level <= priority)
        return ahead >= self._limit or self._charged.total() >= _QUEUES_IN_ALL * self._limit

    def _count(self, answer: _OpenAnswer, unfinished: int) -> None:
        """One answer counts for at most a quarter of the limit, so it cannot fill the queue."""
        charge = min(unfinished, max(self._limit // 4, 1))
        self.depth += unfinished - answer.unfinished
        self._charged[answer.priority] += charge - answer.charge
        if not self._charged[answer.priority]:
            del self._charged[answer.priority]
        answer.unfinished = unfinished
        answer.charge = charge

    def _find_failure(self) -> str | None:
        if self._thread.stalled_for > self._step_timeout_s:
            self.fail(f"has been in one step for over {self._step_timeout_s:g} s")
        return self._failure

    def _sort(self, outputs: list[EngineOutput]) -> None:
        """Put each output on its ingress's feed. The loop's body runs for every token.

        The step thread calls this itself, since waking the event loop would cost more.
        """
        answers = self._answers
        by_feed: dict[Feed, tuple[list[str], list[EngineOutput]]] = defaultdict(lambda: ([], []))
        awaited = set()
        finished = []
        for output in outputs:
            if (answer := answers.get(output.request_id)) is None:
                continue
            tickets, own = by_feed[answer.feed]
            tickets.append(answer.ticket)
            own.append(output)
            if answer.streamed or output.finish_reason:
                awaited.add(answer.feed)
            if output.finish_reason:
                finished.append(answer)
        for feed, (tickets, own) in by_feed.items():
            feed.add(tickets, own)
        # A feed has its last outputs before it can end, and their room is free before clients know.
        if finished:
            self._loop.call_soon_threadsafe(self._count_finished, finished)
        for feed in awaited:
            feed.hurry()

    def _count_finished(self, answers: list[_OpenAnswer]) -> None:
        """An answer is listed once for each of its sequences that has finished."""
        for answer in answers:
            if not answer.ended.done():
                self._count(answer, answer.unfinished - 1)
                if not answer.unfinished:
                    answer.ended.set_result(True)

    def _end_answers(self, feed: Feed) -> None:
        for answer in self._answers.values():
            if answer.feed is feed and not answer.ended.done():
                answer.ended.set_result(False)

    def fail(self, cause: str) -> None:
        """End every call now, so that the answers move on before Serve replaces this replica."""
        if self._failure is None:
            self._failure = f"The step loop {cause}."
            log.error(self._failure)
        for feed in self._feeds.values():
            self._end_answers(feed)
