"""The engine deployment: it loads one model, and answers Serve's questions about it."""

import asyncio
import functools
import gc
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from prometheus_client import Metric
from ray import serve

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_serve.cluster import placement, ray_compat
from dovetail_serve.cluster.autoscaling import ADAPTERS, DEPTH
from dovetail_serve.cluster.broadcast import ask_all
from dovetail_serve.cluster.engine_server import EngineServer
from dovetail_serve.cluster.feed_message import Piece
from dovetail_serve.cluster.garbage import collect_garbage_less_often
from dovetail_serve.cluster.messages import (
    HEARTBEAT_S,
    RELOAD_S,
    SILENCE_S,
    FeedMoved,
    FeedOpened,
    GenerateCall,
    ImagePiece,
    LoadReport,
    NotLoaded,
    Refusal,
    ReplicaStatus,
)
from dovetail_serve.cluster.training.orders import Order, OrderResult
from dovetail_serve.cluster.watching import Watched, first_loss
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings

if TYPE_CHECKING:
    from dovetail_engine.core.engine import Engine
    from dovetail_engine.identity import EngineIdentity

log = logging.getLogger(__name__)


def load_replica(
    settings: Settings, replica: str, number: int = 0
) -> tuple["Engine", "EngineIdentity", list[Watched]]:
    """`number` counts the replicas of its node. It also returns the other stages and ranks."""
    # Imported here, so that the process that builds the application needs no torch.
    from dovetail_engine.builder import load_engine
    from dovetail_engine.identity import EngineIdentity
    from dovetail_engine.loader.checkpoint import Checkpoint
    from dovetail_serve.cluster.ranks import RankActors
    from dovetail_serve.cluster.sampler_pool import ActorPool
    from dovetail_serve.cluster.stages import StageActors

    metrics = EngineMetrics(settings.model_names[0], replica, settings.stages)
    bundles = placement.bundles_by_stage(settings)
    remote_stages = StageActors(settings, metrics, bundles, number) if len(bundles) > 1 else None
    remote_ranks = RankActors(settings, 0, bundles[0], number) if len(bundles[0]) > 1 else None
    checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
    checkpoint.check_ranks(settings.tensor_parallel_size)
    pool = ActorPool(settings, metrics.sampler_restarts.inc)
    options = placement.engine_options(settings)
    ranks = remote_ranks.connect() if remote_ranks else None
    engine = load_engine(checkpoint, options, metrics, pool, remote_stages, paced=True, ranks=ranks)
    if not checkpoint.pooling:
        engine.warm_up()
    watched: list[Watched] = [each for each in (remote_stages, remote_ranks) if each]
    return engine, EngineIdentity(checkpoint, options, engine), watched


class EngineReplica:
    """If one of several models fails to load, its replica stays up, says why, and tries again.

    A constructor that raised would fail the whole application, and with it the other models. But
    Serve stops an old replica for each new one that stays up, so it does raise if an old one works.
    """

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        log_to_stderr()
        ray_compat.keep_replica_port_on_loopback()
        self._settings = settings
        self._context = serve.get_replica_context()
        self._name = self._context.replica_id.unique_id
        self.server: EngineServer | None = None
        self._cause = ""
        self._retrying: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None
        self._ingress_deaths = functools.cache(
            lambda name: asyncio.create_task(ray_compat.wait_for_replica_death(name, HEARTBEAT_S))
        )
        await self._start()
        if self.server is None:
            if await self._replaces_a_working_replica():
                raise ModelError(self._cause)
            self._retrying = asyncio.create_task(self._start_later())

    async def generate(
        self, job: GenerateCall
    ) -> AsyncIterator[FeedOpened | Piece | FeedMoved | Refusal | Exception]:
        if self.server is None:
            yield NotLoaded(self._name, self._settings.max_replicas > 1, self._cause)
            return
        messages = self.server.generate(job)
        try:
            async for message in messages:
                yield message
        finally:
            await messages.aclose()

    async def upload(self, piece: ImagePiece) -> bool:
        return self.server.upload(piece) if self.server else False

    async def status(self) -> ReplicaStatus | None:
        return self.server.status() if self.server else None

    async def obey(self, order: Order) -> OrderResult | None:
        return await self.server.obey(order) if self.server else None

    async def load_report(self) -> LoadReport:
        return LoadReport(self._context.code_version, None if self.server else self._cause)

    async def metrics(self) -> list[Metric] | None:
        return self.server.metrics() if self.server else None

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {DEPTH: self.server.depth if self.server else 0}

    async def record_routing_stats(self) -> dict[str, Any]:
        return {DEPTH: self.server.depth, ADAPTERS: self.server.adapters} if self.server else {}

    async def check_health(self) -> None:
        if self.server:
            self.server.status()

    async def _replaces_a_working_replica(self) -> bool:
        context = self._context
        peers = await asyncio.to_thread(
            serve.get_deployment_handle, context.deployment, context.app_name
        )
        reports = await ask_all(peers, "load_report", SILENCE_S)
        return any(peer.version != context.code_version and not peer.failure for peer in reports)

    async def _start(self) -> None:
        number = self._context.rank.local_rank if self._context.rank else 0
        try:
            engine, identity, watched = await asyncio.to_thread(
                load_replica, self._settings, self._name, number
            )
        except Exception as error:
            if not self._settings.has_neighbours:
                raise
            expected = isinstance(error, ModelError)
            name = self._settings.model_names[0]
            self._cause = str(error) if expected else "The server's log has the cause."
            log.error("%s failed to load: %s", name, error, exc_info=not expected)
            return
        collect_garbage_less_often()
        # Ray cancels a dead caller's calls over gRPC, but lets its actor calls run on.
        server = EngineServer(
            engine,
            identity,
            self._settings,
            self._name,
            lambda name: self._ingress_deaths(name).done(),
        )
        await server.start()
        self.server = server
        if watched:
            self._watch = asyncio.create_task(first_loss(watched, self._settings))
            self._watch.add_done_callback(lambda _: server.fail("has lost a stage or a rank"))

    async def _start_later(self) -> None:
        pause = RELOAD_S
        while self.server is None:
            gc.collect()
            await asyncio.sleep(pause)
            await self._start()
            pause = min(2 * pause, 20 * RELOAD_S)
