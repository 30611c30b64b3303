"""The server's routes on engines in this process, with no Ray cluster and no HTTP."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Self, cast

from ray.serve.exceptions import DeploymentUnavailableError

from dovetail_engine.builder import load_engine
from dovetail_engine.fingerprint import engine_parts
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_serve.cli.batching.clients import BatchClient
from dovetail_serve.cli.batching.lines import BatchError, Json
from dovetail_serve.cluster.engine_server import EngineServer
from dovetail_serve.cluster.messages import Caller, GenerateCall
from dovetail_serve.ingress.calls import RouteCalls
from dovetail_serve.ingress.catalog import Catalog, ServedModel
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.settings import Settings


class _LocalCall:
    def __init__(self, messages: AsyncGenerator[Any, None]) -> None:
        self._messages = messages

    async def __anext__(self) -> Any:
        return await anext(self._messages)

    def cancel(self) -> None:
        """The event loop closes a generator that is dropped."""
        del self._messages


class _LocalHandle:
    """As much of Serve's handle as `Feeds` needs."""

    def __init__(self, settings: Settings) -> None:
        checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
        options = dataclasses.replace(settings.engine_options(), threads=settings.local_threads())
        engine, parts = load_engine(checkpoint, options), engine_parts(checkpoint, options)
        self.batch_size = engine.capacity.max_batch_size
        self.server = EngineServer(engine, parts, settings, "local", lambda _: False)

    def options(self, **_: object) -> Self:
        return self

    def remote(self, job: GenerateCall) -> _LocalCall:
        try:
            self.server.status()
        except RuntimeError as error:  # Nothing here would replace the engine.
            raise DeploymentUnavailableError(cast(Any, error)) from None
        return _LocalCall(self.server.generate(job))


class LocalClient(BatchClient):
    def __init__(self, settings: Settings) -> None:
        models = []
        for own in settings.each_model():
            handle = _LocalHandle(own)
            feeds = Feeds(cast(Any, handle), Caller("local", own.model_at_revision))
            models.append(ServedModel(own, feeds, "local"))
            self.concurrency = max(self.concurrency, 2 * handle.batch_size)
        self._calls = RouteCalls(Catalog(models), Lanes())

    async def post(self, path: str, body: Json) -> Json:
        try:
            return await self._calls.whole(path, body)
        except ApiError as error:
            if error.status == 503:
                raise BatchError("The engine failed. Run the command again to go on.") from None
            if error.status == 404:
                error.message += " See --served-model-name."
            raise

    def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        return self._calls.stream(path, body)


@contextlib.asynccontextmanager
async def local_client(settings: Settings) -> AsyncIterator[BatchClient]:
    yield LocalClient(settings)
