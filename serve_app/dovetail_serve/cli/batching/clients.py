"""Sends a batch's requests, a bounded number at a time."""

import asyncio
import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import aiohttp
from rich import progress
from rich.console import Console

from dovetail_engine.protocol.fingerprint import Parts
from dovetail_serve.cli.batching.lines import BatchError, Json
from dovetail_serve.cli.batching.requests import INVALID_LINE, BatchRequest
from dovetail_serve.cli.batching.routes import BatchRoute, described_routes, own_routes
from dovetail_serve.ingress.errors import ApiError, not_loaded

PATIENCE_S = 60
"""How long a request is tried again while its server is out of reach or has no replica."""

MAX_BYTES_IN_FLIGHT = 256 << 20
"""No more lines are begun while those in flight come to this much, as lines with images can."""

_PASSING_STATUSES = (429, 502, 503, 504)
_NOT_LOADED = not_loaded("").message.strip()
"""Anthropic's errors have no code, so this one is known by how its message begins."""

Item = TypeVar("Item")


class BatchClient(ABC):
    concurrency = 64
    routes: dict[str, BatchRoute]
    """By path."""

    @abstractmethod
    async def post(self, path: str, body: Json) -> Json:
        """Raises an `ApiError`, with the status 503 if the server cannot be reached."""

    @abstractmethod
    def stream(self, path: str, body: Json) -> AsyncIterator[Json]: ...

    @abstractmethod
    async def fingerprints(self, images: bool = False) -> dict[str, str | None]:
        """Give one for each served name, or None if no replica is up. The default comes first.

        With `images`, they are those of answers to prompts that have images.
        """

    @abstractmethod
    async def fingerprint_parts(self, model: str, images: bool = False) -> Parts:
        """Give what a model's fingerprint is a hash of, or nothing if that is not known."""

    async def use_date(self, model: str, date: str) -> bool:
        """Have a model's chat template print this date, and say whether that could be done."""
        return False

    def route(self, request: BatchRequest) -> BatchRoute:
        """Raises an `ApiError` if the request's line cannot be run."""
        if request.problem:
            raise ApiError(400, request.problem, code=INVALID_LINE)
        if request.path not in self.routes:
            raise ApiError(400, f"url must be one of {', '.join(self.routes)}.", code=INVALID_LINE)
        return self.routes[request.path]

    async def answer(self, request: BatchRequest) -> Json:
        route = self.route(request)
        return await self.call(request.path, route.body(request, route.seed(request)))

    async def call(self, path: str, body: Json) -> Json:
        """Wait out a full queue or a short outage. An `ApiError` concerns this request alone."""
        pause = 0.1
        waited = 0.0
        while True:
            try:
                return _unless_aborted(await self.post(path, body))
            except ApiError as error:
                if error.status in (401, 403):
                    raise BatchError(error.message) from None
                if error.status not in _PASSING_STATUSES or error.message.startswith(_NOT_LOADED):
                    raise
                if waited >= PATIENCE_S:
                    raise BatchError(f"{error} Run the command again to go on.") from None
                waited += pause * (error.status != 429)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 5)


def _unless_aborted(reply: Json) -> Json:
    if any(choice.get("finish_reason") == "abort" for choice in reply.get("choices", ())):
        raise ApiError(503, "A trainer paused the server, which cut the answer off.")
    return reply


Connection = contextlib.AbstractAsyncContextManager[BatchClient]
"""Entering it may load a model, so the files are checked before that."""


class _HttpServer:
    """Calls a server's routes. Every failure is an `ApiError`."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._base = url.rstrip("/").removesuffix("/v1")

    async def post(self, path: str, body: Json) -> Json:
        with self._explaining():
            async with self._session.post(self._base + path, json=body) as response:
                await self._raise_for_status(response)
                return await response.json()

    async def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        with self._explaining():
            async with self._session.post(self._base + path, json=body) as response:
                await self._raise_for_status(response)
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        yield json.loads(line[5:])

    async def get(self, path: str) -> Json:
        with self._explaining():
            async with self._session.get(self._base + path) as response:
                await self._raise_for_status(response)
                return await response.json()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ApiError(503, f"A request to {self._base} failed: {cause}.") from None

    async def _raise_for_status(self, response: aiohttp.ClientResponse) -> None:
        if response.ok:
            return
        try:
            error = (await response.json())["error"]
            failure = ApiError(
                response.status, error["message"], error.get("param"), error.get("code")
            )
        except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
            failure = ApiError(response.status, f"{response.url} answered {response.status}.")
        raise failure


class UrlClient(BatchClient):
    def __init__(self, server: _HttpServer, routes: dict[str, BatchRoute]) -> None:
        self._server = server
        self.routes = routes

    async def fingerprints(self, images: bool = False) -> dict[str, str | None]:
        return await _listed_fingerprints(self._server, images)

    async def fingerprint_parts(self, model: str, images: bool = False) -> Parts:
        try:
            versions = (await self._server.get("/version"))["models"]
        except ApiError:
            return {}
        return parts_among(versions, model, images)

    async def post(self, path: str, body: Json) -> Json:
        return await self._server.post(path, body)

    def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        return self._server.stream(path, body)


def fingerprints_among(models: Iterable[Mapping[str, Any]], images: bool) -> dict[str, str | None]:
    """`models` are as /v1/models or /version lists them."""
    field = "image_fingerprint" if images else "system_fingerprint"
    return {each["id"]: each.get(field) for each in models}


def parts_among(versions: Iterable[Mapping[str, Any]], model: str, images: bool) -> Parts:
    field = "image_parts" if images else "parts"
    return next((each.get(field) or {} for each in versions if each["id"] == model), {})


async def _listed_fingerprints(server: _HttpServer, images: bool = False) -> dict[str, str | None]:
    try:
        listed = await server.get("/v1/models")
    except ApiError as error:
        raise BatchError(error.message) from None
    return fingerprints_among(listed["data"], images)


async def _served_routes(server: _HttpServer) -> dict[str, BatchRoute]:
    try:
        return described_routes(await server.get("/openapi.json"))
    except ApiError:  # A gateway may pass on only what is under /v1.
        return own_routes()


@contextlib.asynccontextmanager
async def url_client(url: str, api_key: str | None) -> AsyncIterator[BatchClient]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        server = _HttpServer(session, url)
        await _listed_fingerprints(server)  # This fails at once if the address or the key is wrong.
        yield UrlClient(server, await _served_routes(server))


async def for_each(
    items: Iterable[Item],
    work: Callable[[Item], Awaitable[None]],
    size_of: Callable[[Item], int],
    concurrency: int,
    total: int,
    done: int = 0,
) -> None:
    """Items are read only as they are started. In a terminal, a progress bar counts them."""
    columns = [progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
    console = Console(stderr=True)
    remaining = iter(items)
    bytes_in_flight = 0
    one_ended = asyncio.Event()
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        counter = bar.add_task("", total=total, completed=done)

        async def worker() -> None:
            nonlocal bytes_in_flight
            while True:
                while bytes_in_flight >= MAX_BYTES_IN_FLIGHT:
                    one_ended.clear()
                    await one_ended.wait()
                if (item := next(remaining, None)) is None:
                    return
                size = size_of(item)
                bytes_in_flight += size
                await work(item)
                del item  # The worker may now wait for long.
                bytes_in_flight -= size
                one_ended.set()
                bar.advance(counter)

        workers = [asyncio.create_task(worker()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            for each in workers:
                each.cancel()
            await asyncio.wait(workers)
