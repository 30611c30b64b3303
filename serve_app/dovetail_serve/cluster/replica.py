"""The engine deployment: one engine, stepping on its own thread, behind Serve's event loop."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import Metric
from ray import serve

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_serve.cluster import placement, ray_compat
from dovetail_serve.cluster.autoscaling import DEPTH
from dovetail_serve.cluster.feed import Feed, Piece
from dovetail_serve.cluster.garbage import collect_garbage_less_often
from dovetail_serve.cluster.messages import (
    HEARTBEAT_S,
    Caller,
    FeedOpened,
    GenerateCall,
    QueueFull,
    ReplicaStatus,
    Unhealthy,
)
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings

if TYPE_CHECKING:
    from dovetail_engine.core.engine import Engine
    from dovetail_serve.cluster.stages import StageActors

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _OpenAnswer:
    feed: Feed
    ticket: str
    streamed: bool
    ended: asyncio.Future[bool]
    """True if the answer has finished, and false if its feed or the engine is lost."""
    unfinished: int = 0
    charge: int = 0
    """What it counts for against the queue's limit."""


def _load(settings: Settings, replica: str) -> tuple["Engine", "StageActors | None"]:
    # Imported here, so that the process that builds the application needs no torch.
    from dovetail_engine.builder import load_engine
    from dovetail_engine.loader.checkpoint import Checkpoint
    from dovetail_serve.cluster.sampler_pool import ActorPool
    from dovetail_serve.cluster.stages import StageActors

    metrics = EngineMetrics(settings.model_names[0], replica, settings.stages)
    later = StageActors(settings, metrics) if settings.stages > 1 else None
    checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
    pool = ActorPool(settings, metrics.sampler_restarts.inc)
    options = placement.engine_options(settings)
    engine = load_engine(checkpoint, options, metrics, pool, later, paced=True)
    engine.warm_up()
    return engine, later


class EngineReplica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        from dovetail_engine.core.engine_thread import EngineThread

        log_to_stderr()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._engine, later = await asyncio.to_thread(_load, settings, self._name)
        collect_garbage_less_often()
        self._limit = self._engine.capacity.max_batch_size + settings.max_queued_requests
        self._step_timeout_s = settings.step_timeout_s
        self._model = settings.model_at_revision
        self._ingress_deaths = functools.cache(
            lambda name: asyncio.create_task(ray_compat.wait_for_replica_death(name, HEARTBEAT_S))
        )
        self._has_peers = settings.max_replicas > 1
        self._depth = self._charged = 0
        # Each answer can have a thread, so that none waits while another's grammar is compiled.
        self._preparing = ThreadPoolExecutor(self._limit, "prepare")
        self._failure: str | None = None
        self._feeds: dict[Caller, Feed] = {}
        self._answers: dict[str, _OpenAnswer] = {}
        self._aborting: set[str] = set()
        """The ids of answers that have ended, but whose outputs the engine may yet deliver."""
        self._loop = loop = asyncio.get_running_loop()
        self._thread = EngineThread(
            self._engine,
            deliver=lambda outputs: loop.call_soon_threadsafe(self._sort, outputs),
            on_failure=lambda error: loop.call_soon_threadsafe(self._fail, f"raised {error!r}"),
        )
        if later:
            self._watch = asyncio.create_task(later.first_loss())
            self._watch.add_done_callback(lambda _: self._fail("has lost one of its stages"))

    async def generate(
        self, job: GenerateCall
    ) -> AsyncIterator[FeedOpened | Piece | QueueFull | Unhealthy | Exception]:
        """Refuse an answer, or last as long as it does, or become its caller's feed."""
        request_id = job.requests[0].id
        # An earlier call for this answer may not have been cancelled yet.
        repeated = request_id in self._answers or request_id in self._aborting
        if self._find_failure() or repeated or job.caller.model != self._model:
            yield Unhealthy(self._name)
        elif self._charged >= self._limit and not job.failed_on:
            yield QueueFull(self._name, self._has_peers)
        elif feed := self._feeds.get(job.caller):
            if refusal := await self._answer(job, feed):
                yield refusal
        else:
            feed = self._feeds[job.caller] = Feed()
            # Ray cancels a dead caller's calls over gRPC, but lets its actor calls run on.
            death = self._ingress_deaths(job.caller.actor_name)
            try:
                yield FeedOpened(self._name)
                async for message in feed.messages():
                    if death.done():
                        return
                    for piece in message.encode():
                        yield piece
            finally:
                del self._feeds[job.caller]
                self._end_answers(feed)

    async def _answer(self, job: GenerateCall, feed: Feed) -> Unhealthy | Exception | None:
        """Run an answer, whose outputs go to the feed. Cancelling this aborts the answer."""
        request_id = job.requests[0].id
        answer = _OpenAnswer(feed, job.ticket, job.streamed, self._loop.create_future())
        self._answers[request_id] = answer
        self._count(answer, len(job.requests))
        feed.answers += 1
        feed.received.append(job.ticket)
        sequences = []
        try:
            try:
                prepared = await self._loop.run_in_executor(
                    self._preparing, self._engine.prepare_all, job.requests
                )
            except RequestError as error:
                return error  # If raised, the ingress would take it for this replica's failure.
            except Exception as error:
                log.exception("A request could not be prepared.")
                return RuntimeError(repr(error))
            if not answer.ended.done():
                feed.admitted.append(job.ticket)
                if job.streamed:
                    feed.hurry()
                sequences = [sequence for sequence, _ in prepared]
                self._sort([output for _, folded in prepared for output in folded])
                self._thread.add(sequences)
            if await answer.ended:
                return None
            if self._failure:
                raise RuntimeError(self._failure)  # This request may be the cause.
            return Unhealthy(self._name)
        finally:
            del self._answers[request_id]
            feed.answers -= 1
            if answer.unfinished and sequences:
                self._aborting.add(request_id)
                forget = functools.partial(self._aborting.remove, request_id)
                self._thread.abort(sequences, then=lambda: self._loop.call_soon_threadsafe(forget))
            self._count(answer, 0)

    async def status(self) -> ReplicaStatus:
        self._check_progress()
        return ReplicaStatus(self._engine.capacity.max_model_len)

    async def metrics(self) -> list[Metric]:
        return list(self._engine.metrics.registry.collect())

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {DEPTH: self._depth}

    async def record_routing_stats(self) -> dict[str, int]:
        return {DEPTH: self._depth}

    async def check_health(self) -> None:
        self._check_progress()

    def _count(self, answer: _OpenAnswer, unfinished: int) -> None:
        """One answer counts for at most a quarter of the limit, so it cannot fill the queue."""
        charge = min(unfinished, max(self._limit // 4, 1))
        self._depth += unfinished - answer.unfinished
        self._charged += charge - answer.charge
        answer.unfinished, answer.charge = unfinished, charge

    def _check_progress(self) -> None:
        if failure := self._find_failure():
            raise RuntimeError(failure)

    def _find_failure(self) -> str | None:
        if self._thread.stalled_for > self._step_timeout_s:
            self._fail(f"has been in one step for over {self._step_timeout_s:g} s")
        return self._failure

    def _sort(self, outputs: list[EngineOutput]) -> None:
        """Put each output on its ingress's feed. The loop's body runs for every token."""
        answers, awaited = self._answers, set()
        for output in outputs:
            if (answer := answers.get(output.request_id)) is None:
                continue
            feed = answer.feed
            feed.tickets.append(answer.ticket)
            feed.outputs.append(output)
            if answer.streamed or output.finish_reason:
                awaited.add(feed)
            if output.finish_reason:
                self._count(answer, answer.unfinished - 1)
                if not answer.unfinished and not answer.ended.done():
                    answer.ended.set_result(True)
        for feed in awaited:
            feed.hurry()

    def _end_answers(self, feed: Feed) -> None:
        for answer in self._answers.values():
            if answer.feed is feed and not answer.ended.done():
                answer.ended.set_result(False)

    def _fail(self, cause: str) -> None:
        """End every call now, so that the answers move on before Serve replaces this replica."""
        if self._failure is None:
            self._failure = f"The step loop {cause}."
            log.error(self._failure)
        for feed in self._feeds.values():
            self._end_answers(feed)
