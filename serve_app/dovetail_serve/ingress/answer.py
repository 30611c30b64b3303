"""One answer in the making: its requests at an engine replica, and the outputs that come back."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any, Self

from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from dovetail_engine.errors import RequestError
from dovetail_engine.request import Output, Request
from dovetail_serve.cluster.mailbox import Mailbox
from dovetail_serve.cluster.messages import QueueFull
from dovetail_serve.ingress.errors import ApiError

log = logging.getLogger(__name__)

MAX_BACKLOG = 1 << 16
"""Outputs that a client may leave unread before its stream is ended."""

REPLICA_WAIT_S = 120


class Answer:
    """Entering waits for admission, so that a refusal comes before any header. Leaving aborts."""

    def __init__(self, engines: DeploymentHandle, requests: list[Request], streamed: bool) -> None:
        self.requests = requests
        self.completion_tokens = 0
        self._engines, self._streamed = engines, streamed
        self._mailbox = Mailbox[Output]()
        self._call: Any = None

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests if request.choice == 0)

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

    async def __aiter__(self) -> AsyncIterator[list[Output]]:
        """All the outputs that are ready, each time that the reader asks."""
        left = len(self.requests)
        while left:
            outputs = await self._mailbox.collect()
            left -= sum(output.finish_reason is not None for output in outputs)
            yield outputs

    async def _submit(self) -> None:
        self._call = self._engines.generate.remote(self.requests, self._streamed)
        try:
            async with asyncio.timeout(REPLICA_WAIT_S):
                verdict = await anext(self._call)
        except (TimeoutError, DeploymentUnavailableError):
            raise ApiError(503, "No engine replica is available.", code="no_replica") from None
        except BackPressureError:
            verdict = QueueFull()
        if isinstance(verdict, QueueFull):
            raise ApiError(429, "The server's queue is full. Try again.", code="queue_full")
        if isinstance(verdict, RequestError):
            raise verdict

    async def _read(self) -> None:
        """Take outputs as fast as they come, so that a slow client never holds up a replica."""
        try:
            async for outputs in self._call:
                self._accept(outputs)
        except asyncio.CancelledError:
            self._call.cancel()
            raise
        except ApiError as error:
            self._call.cancel()
            self._mailbox.fail(error)
        except Exception as error:
            log.warning("An engine replica failed: %s", type(error).__name__)
            self._mailbox.fail(ApiError(503, "The engine replica failed.", code="replica_lost"))

    def _accept(self, outputs: list[Output]) -> None:
        if len(self._mailbox) > MAX_BACKLOG:
            message = f"The client fell over {MAX_BACKLOG} tokens behind in reading its stream."
            raise ApiError(408, message, code="slow_reader")
        for output in outputs:
            if output.finish_reason == "error":
                raise ApiError(500, str(output.stop_reason), code="generation_failed")
            self.completion_tokens += output.event is not None
            self._mailbox.post(output)
