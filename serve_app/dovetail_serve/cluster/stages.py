"""Pipeline stages after the first, as Ray actors in their replica's placement group.

Activations go straight from each stage to the next. For every step the replica also holds one call
open on each stage, which brings back its timing, the tokens from the last, and any failure at once.
"""

import asyncio
import collections
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.control import Command, Reply
from dovetail_engine.executor.pipeline import IntermediateTensors, run_stage
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.step import ModelOutput
from dovetail_engine.protocol.timings import StageTiming
from dovetail_engine.ranks.group import RankGroup, starting
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.handlers import run_command
from dovetail_engine.worker.loading import ModelSource, load_shard, start_worker
from dovetail_engine.worker.worker import ModelShard, Worker
from dovetail_serve.cluster import placement
from dovetail_serve.cluster.garbage import collect_garbage_less_often
from dovetail_serve.cluster.ranks import RankActors
from dovetail_serve.cluster.sampler_pool import ActorPool
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings


class StageReport(NamedTuple):
    timing: StageTiming
    output: ModelOutput | None
    sampler_restarts: int
    """The count so far."""


class StageActor:
    """The replica calls `load` on every stage, and `start` with what all of them have room for."""

    def __init__(
        self,
        settings: Settings,
        index: int,
        following: Any,
        bundles: Sequence[int] = (),
        replica: int = 0,
    ) -> None:
        """With several `bundles`, it is the first of its stage's ranks, and starts the others."""
        log_to_stderr()
        self._settings = settings
        self._index = index
        self._following = following
        self._thread = ThreadPoolExecutor(1, "stage")
        self._arrivals: dict[int, asyncio.Future[tuple[IntermediateTensors, float]]] = (
            collections.defaultdict(asyncio.Future)
        )
        self._restarts = 0
        self._ranks = RankActors(settings, index, bundles, replica) if len(bundles) > 1 else None
        self._group: RankGroup | None = None
        self._shard: ModelShard | None = None
        self._worker: Worker | None = None

    async def load(self) -> Capacity | ModelError:
        try:
            self._shard, capacity = await asyncio.to_thread(self._load)
        except ModelError as error:
            return ModelError(f"Stage {self._index}: {error}")  # Raised, Ray would add a traceback.
        return capacity

    async def start(self, capacity: Capacity) -> ModelError | None:
        assert self._shard is not None
        try:
            with starting(self._group):
                started = self._thread.submit(start_worker, self._shard, capacity)
                self._worker = await asyncio.wrap_future(started)
        except ModelError as error:
            return ModelError(f"Stage {self._index}: {error}")
        collect_garbage_less_often()
        return None

    async def accept(self, step: int, tensors: IntermediateTensors) -> None:
        self._arrivals[step].set_result((tensors, time.perf_counter()))

    async def report(self, step: int) -> StageReport:
        tensors, arrived_at = await self._arrivals[step]
        del self._arrivals[step]
        return await asyncio.wrap_future(self._thread.submit(self._run, step, tensors, arrived_at))

    async def control(self, command: Command[Any]) -> Reply:
        assert self._worker is not None
        return await asyncio.wrap_future(self._thread.submit(run_command, command, self._worker))

    async def ping(self) -> None:
        """Answer at once, even while a step runs on the stage's thread, if its other ranks do."""
        if self._ranks:
            await self._ranks.ping()

    def _load(self) -> tuple[ModelShard, Capacity]:
        settings = self._settings
        options = placement.engine_options(settings)
        checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
        source = ModelSource.open(checkpoint, options)
        pool = ActorPool(settings, self._count_restart)
        self._group = self._ranks.connect() if self._ranks else None
        with starting(self._group):
            return load_shard(source, options, self._index, pool, self._group)

    def _run(self, step: int, tensors: IntermediateTensors, arrived_at: float) -> StageReport:
        assert self._worker is not None
        waited = time.perf_counter() - arrived_at
        outcome, timing = run_stage(self._worker, tensors)
        timing = timing._replace(queue_wait_seconds=waited)
        if isinstance(outcome, ModelOutput):
            return StageReport(timing, outcome, self._restarts)
        started = time.perf_counter()
        ray.get(self._following.accept.remote(step, outcome))
        return StageReport(timing._replace(send_seconds=time.perf_counter() - started), None, 0)

    def _count_restart(self) -> None:
        self._restarts += 1


def _answers_to(calls: list[Any]) -> list[Any]:
    try:
        # In order, since a stage after one that has failed would never report on its step.
        return [ray.get(call) for call in calls]
    except ray.exceptions.RayError as error:
        # Ray's error also has the type of its cause, which the engine might take for its own.
        raise RuntimeError(f"A stage failed: {error}") from None


class StageActors:
    """The replica's end. The actors belong to it, so they die with it."""

    def __init__(
        self,
        settings: Settings,
        metrics: EngineMetrics,
        bundles: Sequence[Sequence[int]],
        replica: int,
    ) -> None:
        """`bundles` has those of each stage's ranks. `replica` numbers it on its node."""
        group = ray.util.get_current_placement_group()
        resources = placement.engine_resources(settings)
        assert group is not None
        self._actors: list[Any] = []
        for index in reversed(range(1, settings.stages)):
            bundle = PlacementGroupSchedulingStrategy(group, bundles[index][0])
            actor = ray.remote(StageActor).options(scheduling_strategy=bundle, **resources)
            following = next(iter(self._actors), None)
            self._actors.insert(
                0, actor.remote(settings, index, following, bundles[index], replica)
            )
        self._loading = [actor.load.remote() for actor in self._actors]
        self._steps = itertools.count()
        self._open: collections.deque[list[Any]] = collections.deque()
        self._metrics = metrics
        self._restarts = 0

    def capacities(self) -> list[Capacity]:
        loaded = ray.get(self._loading)
        for error in (each for each in loaded if isinstance(each, ModelError)):
            raise error
        return loaded

    def start(self, capacity: Capacity) -> None:
        for error in filter(None, ray.get([a.start.remote(capacity) for a in self._actors])):
            raise error

    def send(self, tensors: IntermediateTensors) -> None:
        step = next(self._steps)
        accepted = self._actors[0].accept.remote(step, tensors)
        self._open.append([actor.report.remote(step) for actor in self._actors])
        ray.get(accepted)

    def receive(self) -> tuple[ModelOutput, list[StageTiming]]:
        reports = _answers_to(self._open.popleft())
        self._metrics.sampler_restarts.inc(reports[-1].sampler_restarts - self._restarts)
        self._restarts = reports[-1].sampler_restarts
        return reports[-1].output, [report.timing for report in reports]

    def control(self, command: Command[Any]) -> list[Reply]:
        stored = ray.put(command)  # An adapter's weights are serialised once for all the stages.
        return _answers_to([actor.control.remote(stored) for actor in self._actors])

    async def ping(self) -> None:
        await asyncio.gather(*(actor.ping.remote() for actor in self._actors))
