"""The engine deployment: one engine, stepping on its own thread, behind Serve's event loop."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from prometheus_client import Metric
from ray import serve

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_serve.cluster import placement, ray_compat
from dovetail_serve.cluster.autoscaling import DEPTH
from dovetail_serve.cluster.garbage import collect_garbage_less_often
from dovetail_serve.cluster.mailbox import Mailbox
from dovetail_serve.cluster.messages import (
    HEARTBEAT_S,
    Admitted,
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

_UNSTREAMED_INTERVAL_S = 0.5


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
        self._depth = 0
        self._charges: dict[str, int] = {}  # What each answer counts for against the limit.
        # Each answer can have a thread, so that none waits while another's grammar is compiled.
        self._preparing = ThreadPoolExecutor(self._limit, "prepare")
        self._failure: str | None = None
        self._mailboxes: dict[str, Mailbox[EngineOutput]] = {}
        loop = asyncio.get_running_loop()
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
    ) -> AsyncIterator[Admitted | QueueFull | Unhealthy | Exception | list[EngineOutput]]:
        """The verdict on one answer's sequences, then their outputs, all that are ready."""
        request_id, left = job.requests[0].id, len(job.requests)
        other_model = job.caller and job.caller.model != self._model
        # An earlier call for this answer may not have been cancelled yet.
        if self._find_failure() or request_id in self._mailboxes or other_model:
            yield Unhealthy(self._name)
            return
        if sum(self._charges.values()) >= self._limit and not job.failed_on:
            yield QueueFull(self._name, self._has_peers)
            return
        mailbox = self._mailboxes[request_id] = Mailbox[EngineOutput]()
        self._depth += left
        self._charge(request_id, left)
        sequences = []
        try:
            try:
                prepared = await asyncio.wrap_future(
                    self._preparing.submit(self._engine.prepare_all, job.requests)
                )
            except Exception as error:
                # Handed over, not raised, or the ingress would take it for this replica's failure.
                if not isinstance(error, RequestError):
                    log.exception("A request could not be prepared.")
                yield error if isinstance(error, RequestError) else RuntimeError(repr(error))
                return
            # Said before any of it runs, so that a request which kills the replica is charged.
            yield Admitted(self._name)
            sequences = [sequence for sequence, _ in prepared]
            self._sort([output for _, folded in prepared for output in folded])
            self._thread.add(sequences)
            while left and not self._caller_is_dead(job):
                if not job.streamed:
                    await mailbox.wait_for_urgent(_UNSTREAMED_INTERVAL_S)
                outputs = await mailbox.collect(HEARTBEAT_S)
                finished = sum(output.finish_reason is not None for output in outputs)
                left, self._depth = left - finished, self._depth - finished
                if finished:
                    self._charge(request_id, left)
                yield outputs
        finally:
            del self._mailboxes[request_id], self._charges[request_id]
            self._depth -= left
            if left and sequences:
                self._thread.abort(sequences)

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

    def _caller_is_dead(self, job: GenerateCall) -> bool:
        """Ray cancels a dead caller's calls over gRPC, but lets its actor calls run on."""
        return job.caller is not None and self._ingress_deaths(job.caller.actor_name).done()

    def _charge(self, request_id: str, sequences: int) -> None:
        """One answer counts for at most a quarter of the limit, so it cannot fill the queue."""
        self._charges[request_id] = min(sequences, max(self._limit // 4, 1))

    def _check_progress(self) -> None:
        if failure := self._find_failure():
            raise RuntimeError(failure)

    def _find_failure(self) -> str | None:
        if self._thread.stalled_for > self._step_timeout_s:
            self._fail(f"has been in one step for over {self._step_timeout_s:g} s")
        return self._failure

    def _sort(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if (mailbox := self._mailboxes.get(output.request_id)) is not None:
                mailbox.post(output, urgent=output.finish_reason is not None)

    def _fail(self, cause: str) -> None:
        """End every call now, so that the answers move on before Serve replaces this replica."""
        if self._failure is None:
            self._failure = f"The step loop {cause}."
            log.error(self._failure)
        for mailbox in self._mailboxes.values():
            mailbox.fail(RuntimeError(self._failure))
