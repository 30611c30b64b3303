"""The server's routes on engines in this process, with no Ray cluster and no HTTP."""

import asyncio
import contextlib
import dataclasses
import datetime
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Any, Self, cast

from ray.serve.exceptions import DeploymentUnavailableError

from dovetail_engine.builder import load_engine
from dovetail_engine.identity import EngineIdentity
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_serve.cli.batching.clients import BatchClient, fingerprints_among, parts_among
from dovetail_serve.cli.batching.lines import BatchError, Json
from dovetail_serve.cli.batching.routes import own_routes
from dovetail_serve.cluster.engine_server import EngineServer
from dovetail_serve.cluster.messages import (
    Caller,
    FeedOpened,
    GenerateCall,
    ImagePiece,
    NotLoaded,
)
from dovetail_serve.ingress.calls import RouteCalls
from dovetail_serve.ingress.catalog import Catalog, ServedModel
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.openai.models import model_versions
from dovetail_serve.settings import Settings

_REPLICA = "local"


class _LocalCall:
    def __init__(self, messages: AsyncGenerator[Any, None]) -> None:
        self._messages = messages

    async def __anext__(self) -> Any:
        """A feed stays on its call, since only reading the call makes it run."""
        message = await anext(self._messages)
        return message._replace(invitation=None) if isinstance(message, FeedOpened) else message

    def cancel(self) -> None:
        """The event loop closes a generator that is dropped."""
        del self._messages


class _LocalHandle:
    """As much of Serve's handle as `Feeds` needs. One of several models may fail to load."""

    def __init__(self, settings: Settings) -> None:
        self.server: EngineServer | None = None
        self.batch_size = 0
        self._cause = ""
        try:
            self._load(settings)
        except Exception as error:
            if not settings.has_neighbours:
                raise
            self._cause = str(error) if isinstance(error, ModelError) else repr(error)

    def options(self, **_: object) -> Self:
        return self

    def remote(self, job: GenerateCall | ImagePiece) -> _LocalCall | Awaitable[bool]:
        if isinstance(job, ImagePiece):
            return self._upload(job)
        if self.server is None:
            return _LocalCall(self._refuse())
        try:
            self.server.status()
        except RuntimeError as error:  # Nothing here would replace the engine.
            raise DeploymentUnavailableError(cast(Any, error)) from None
        return _LocalCall(self.server.generate(job))

    def _load(self, settings: Settings) -> None:
        checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
        options = dataclasses.replace(settings.engine_options(), threads=settings.engine_threads())
        engine = load_engine(checkpoint, options)
        identity = EngineIdentity(checkpoint, options, engine)
        self.batch_size = engine.capacity.max_batch_size
        self.server = EngineServer(engine, identity, settings, _REPLICA, lambda _: False)

    async def _upload(self, piece: ImagePiece) -> bool:
        await asyncio.sleep(0)  # Other requests get a turn.
        return self.server is not None and self.server.upload(piece)

    async def _refuse(self) -> AsyncGenerator[NotLoaded, None]:
        yield NotLoaded(_REPLICA, has_peers=False, cause=self._cause)


class _LocalFeeds(Feeds):
    def __init__(self, settings: Settings) -> None:
        self.handle = _LocalHandle(settings)
        super().__init__(cast(Any, self.handle), Caller(_REPLICA, settings.model_at_revision))

    async def ask_all(self, method: str) -> list[Any]:
        server = self.handle.server
        return [getattr(server, method)()] if server else []


def _served_on(date: str, settings: Settings, feeds: Feeds) -> ServedModel:
    return ServedModel(settings.model_copy(update={"chat_template_date": date}), feeds, _REPLICA)


class LocalClient(BatchClient):
    """Its templates print one date throughout, so that a job can run past midnight."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.each_model()
        self._lanes = Lanes()
        self.routes = own_routes()
        today = str(datetime.date.today())
        self._handles: list[_LocalHandle] = []
        models = []
        for model_settings in self._settings:
            feeds = _LocalFeeds(model_settings)
            self._handles.append(feeds.handle)
            models.append(
                _served_on(model_settings.chat_template_date or today, model_settings, feeds)
            )
            self.concurrency = max(self.concurrency, 2 * feeds.handle.batch_size)
        self._serve(models)

    async def post(self, path: str, body: Json) -> Json:
        try:
            return await self._calls.whole(path, body)
        except ApiError as error:
            if error.status == 503 and error.param != "model":
                raise BatchError("The engine failed. Run the command again to go on.") from None
            if error.status == 404:
                error.message += " See --served-model-name."
            raise

    def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        return self._calls.stream(path, body)

    async def fingerprints(self, images: bool = False) -> dict[str, str | None]:
        return fingerprints_among(await model_versions(self.catalog), images)

    async def fingerprint_parts(self, model: str, images: bool = False) -> Parts:
        return parts_among(await model_versions(self.catalog), model, images)

    async def use_date(self, model: str, date: str) -> bool:
        models = list(self.catalog.models)
        place = models.index(self.catalog.find(model))
        if self._settings[place].chat_template_date:
            return False
        models[place] = _served_on(date, self._settings[place], models[place].feeds)
        self._serve(models)
        return True

    def stop(self) -> None:
        for handle in self._handles:
            if handle.server:
                handle.server.stop()

    def _serve(self, models: list[ServedModel]) -> None:
        self.catalog = Catalog(models)
        self._calls = RouteCalls(self.catalog, self._lanes)


@contextlib.asynccontextmanager
async def local_client(settings: Settings) -> AsyncIterator[BatchClient]:
    client = LocalClient(settings)
    try:
        yield client
    finally:
        client.stop()
