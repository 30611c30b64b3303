"""Tensor-parallel ranks after the first, as Ray actors in their replica's placement group.

Ray only starts them and watches them. Steps travel over the ranks' own connections.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dovetail_engine.executor.following import follow
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.ranks.meeting import Meeting, RankInvitation, join
from dovetail_engine.worker.loading import ModelSource
from dovetail_serve.cluster import placement
from dovetail_serve.cluster.garbage import collect_garbage_less_often
from dovetail_serve.logs import log_to_stderr
from dovetail_serve.settings import Settings


def _node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


class RankActor:
    def __init__(self, settings: Settings, stage: int, rank: int) -> None:
        log_to_stderr()
        self._settings = settings
        self._stage = stage
        self._rank = rank

    async def node(self) -> str:
        """Answer at once, even while a step runs on the rank's thread."""
        return _node_id()

    async def run(self, invitation: RankInvitation) -> None:
        """The process ends with its group, which frees any rank that waits for it in gloo."""
        try:
            await asyncio.to_thread(self._follow, invitation)
        finally:
            ray.actor.exit_actor()

    def _follow(self, invitation: RankInvitation) -> None:
        settings = self._settings
        options = placement.engine_options(settings)

        def open_source() -> ModelSource:
            checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
            return ModelSource.open(checkpoint, options)

        ranks = join(invitation, self._rank, ray.util.get_node_ip_address())
        follow(ranks, open_source, options, self._stage, on_start=collect_garbage_less_often)


class RankActors:
    """The first rank's end. The actors belong to its process, so they die with it."""

    def __init__(
        self, settings: Settings, stage: int, bundles: Sequence[int], replica: int
    ) -> None:
        """`bundles` has one for each rank of the stage. `replica` numbers it on its node."""
        group = ray.util.get_current_placement_group()
        assert group is not None
        resources = placement.engine_resources(settings)
        self._turn = replica * settings.stages + stage
        self._actors: list[Any] = []
        for rank, bundle in enumerate(bundles[1:], start=1):
            place = PlacementGroupSchedulingStrategy(group, bundle)
            actor = ray.remote(RankActor).options(scheduling_strategy=place, **resources)
            self._actors.append(actor.remote(settings, stage, rank))

    def connect(self) -> RankGroup:
        try:
            nodes = ray.get([actor.node.remote() for actor in self._actors])
        except ray.exceptions.RayError as error:
            raise ModelError(f"A tensor-parallel rank did not start: {error}") from None
        meeting = Meeting([_node_id(), *nodes], ray.util.get_node_ip_address(), self._turn)
        runs = [actor.run.remote(meeting.invitation) for actor in self._actors]
        return meeting.wait(all_alive=lambda: not ray.wait(runs, timeout=0)[0])

    async def ping(self) -> None:
        await asyncio.gather(*(actor.node.remote() for actor in self._actors))
