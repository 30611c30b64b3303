"""Watches the actors that share a replica's model, whether or not any step is in flight."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Protocol

import ray

from dovetail_serve.cluster.messages import FROZEN_S, HEARTBEAT_S
from dovetail_serve.settings import Settings


class Watched(Protocol):
    async def ping(self) -> None:
        """Return once each of the actors has answered."""


async def first_loss(watched: Sequence[Watched], settings: Settings) -> None:
    """Return once a stage or a rank has died or is frozen."""
    with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
        while True:
            async with asyncio.timeout(min(FROZEN_S, settings.step_timeout_s)):
                await asyncio.gather(*(actors.ping() for actors in watched))
            await asyncio.sleep(HEARTBEAT_S)
