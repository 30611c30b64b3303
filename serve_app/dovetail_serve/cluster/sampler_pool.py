"""The sampling pool: Ray actors on the replica's node, which die with the replica."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing import connection, reduction
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.sampling import SampledToken, SamplingMetadata
from dovetail_engine.sampling.host.staging import StagingBuffer
from dovetail_serve.cluster.sampler import SamplerActor
from dovetail_serve.settings import Settings

log = logging.getLogger(__name__)

_START_S = 180  # The first start compiles kernels.
_WAIT_S = 45
_RESPAWN_PAUSE_S = 2


class PoolWorker(NamedTuple):
    actor: Any
    socket: connection.Connection


class PendingRow(NamedTuple):
    worker: PoolWorker
    row: int
    deadline: float


def _failure(message: str) -> SampledToken:
    return SampledToken(None, message, "pool")


class ActorPool:
    """Each actor has one row at a time, so a crash or a hang is pinned on its cause."""

    def __init__(self, settings: Settings, on_restart: Callable[[], object]) -> None:
        self._settings = settings
        self._on_restart = on_restart
        self._idle: queue.SimpleQueue[PoolWorker] = queue.SimpleQueue()
        self._staging: StagingBuffer | None = None

    def start(self, staging: StagingBuffer, wait: bool) -> None:
        if self._staging is not None:
            return
        self._staging = staging
        threads = [self._spawn() for _ in range(self._settings.sampler_workers)]
        deadline = time.monotonic() + _START_S
        for thread in threads if wait else []:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                raise ModelError("The sampling pool's actors did not start. The log has the cause.")

    @property
    def ready(self) -> bool:
        return not self._idle.empty()

    def sample(
        self, rows: dict[int, SamplingMetadata], wanted: Callable[[int], bool]
    ) -> Iterator[tuple[int, SampledToken]]:
        unsent = deque(rows)
        retried = set[int]()
        jobs: dict[Any, PendingRow] = {}
        while unsent or jobs:
            if unsent and not wanted(unsent[0]):
                unsent.popleft()
            elif unsent and (self.ready or not jobs):
                try:
                    worker = self._idle.get(timeout=_WAIT_S)
                except queue.Empty:
                    yield from ((row, _failure("No pool actor is running.")) for row in unsent)
                    return
                if job := self._send(worker, unsent[0], rows[unsent[0]]):
                    jobs[worker.socket] = job
                    unsent.popleft()
            else:
                for job, sampled in self._collect(jobs):
                    if sampled is None and job.row not in retried:
                        retried.add(job.row)
                        unsent.appendleft(job.row)
                    else:
                        yield job.row, sampled or _failure("Two pool actors died on this request.")

    def _send(self, worker: PoolWorker, row: int, metadata: SamplingMetadata) -> PendingRow | None:
        try:
            worker.socket.send((row, metadata))
        except OSError:  # It died while idle, which is no fault of this row.
            self._replace(worker, "had died")
            return None
        return PendingRow(worker, row, time.monotonic() + self._settings.plugin_timeout_s)

    def _collect(
        self, jobs: dict[Any, PendingRow]
    ) -> Iterator[tuple[PendingRow, SampledToken | None]]:
        """Wait for a reply or a deadline, and take out the jobs that ended. None is a death."""
        soonest = min(job.deadline for job in jobs.values())
        answered = connection.wait(list(jobs), max(0, soonest - time.monotonic()))
        for socket in answered:
            job = jobs.pop(socket)
            try:
                sampled = job.worker.socket.recv()
            except (EOFError, OSError):
                self._replace(job.worker, "died")
                sampled = None
            else:
                self._idle.put(job.worker)
            yield job, sampled
        for socket in [s for s, job in jobs.items() if not answered and job.deadline <= soonest]:
            job = jobs.pop(socket)
            limit = self._settings.plugin_timeout_s
            self._replace(job.worker, "hung")
            yield job, _failure(f"A plug-in took longer than plugin_timeout_s, {limit:g} s.")

    def _replace(self, worker: PoolWorker, fate: str) -> None:
        log.warning("A pool actor %s, and is being replaced.", fate)
        self._on_restart()
        worker.socket.close()
        ray.kill(worker.actor)
        self._spawn()

    def _spawn(self) -> threading.Thread:
        def keep_trying() -> None:
            while True:
                try:
                    return self._idle.put(self._new_worker())
                except (ray.exceptions.RayError, OSError, EOFError) as error:
                    log.warning("A pool actor failed to start: %s", error)
                    time.sleep(_RESPAWN_PAUSE_S)

        thread = threading.Thread(target=keep_trying, name="sampler-start", daemon=True)
        thread.start()
        return thread

    def _new_worker(self) -> PoolWorker:
        assert self._staging is not None
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor_class = ray.remote(SamplerActor).options(num_cpus=0, scheduling_strategy=here)
        actor: Any = actor_class.remote(self._settings.logits_processors)
        address, key = ray.get(actor.address.remote())
        rows, vocab_size = self._staging.logits.shape
        actor.serve.remote(rows, vocab_size)
        socket = connection.Client(address, authkey=key)
        reduction.send_handle(socket, self._staging.descriptor, None)
        return PoolWorker(actor, socket)
