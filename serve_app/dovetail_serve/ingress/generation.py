"""A generation route, from its body to its answer, whatever the protocol."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.http import sse
from dovetail_serve.ingress.http.body import parse_body, read_body
from dovetail_serve.ingress.http.exchange import EXCHANGE, Exchange
from dovetail_serve.ingress.schema import Json
from dovetail_serve.ingress.service import Service

PIECE = 1024
"""With at most this many characters or ids in a delta, an SSE line stays under 64 KiB."""


def pieces(whole: Any, size: int = PIECE) -> list[Any]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


class Generation(ABC):
    """One call of a generation route. It is constructed off the event loop.

    Its answer is a series of events: `opening`, `events` for each output, then `closing` or
    `failure`. A streamed call sends them, and any other gets their fold.
    """

    shape: ClassVar[type[GenerationBody]]
    named_events: ClassVar[bool]
    """Whether an event's type is also sent as its SSE name."""
    last_line: ClassVar[str] = ""

    answer: Answer
    """Set on admission, before any event is asked for."""

    def __init__(self, service: Service, raw: bytes) -> None:
        self.body = parse_body(raw, self.shape)
        self.tokenizer = service.tokenizer
        self.model = service.model_name(self.body.model)
        with self.body.errors_in_own_words():
            self.requests = self.make_requests(service)
            service.check(self.requests)
        self.id, self.created = self.requests[0].id, int(time.time())

    @abstractmethod
    def make_requests(self, service: Service) -> list[Request]: ...

    def opening(self) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def events(self, output: EngineOutput) -> Iterator[Json]: ...

    def closing(self) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def failure(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    async def fold(self, events: AsyncIterator[Json]) -> Json:
        """The whole answer."""

    async def streamed(self, exchange: Exchange) -> AsyncIterator[str]:
        try:
            async for events in self._batches():
                if text := self._encode(events):
                    yield text
        except Exception as error:
            exchange.error = ApiError.of(error)
            yield self._encode(self.failure(exchange.error))
        if self.last_line:
            yield self.last_line

    async def whole(self) -> Json:
        return await self.fold(event async for events in self._batches() for event in events)

    async def _batches(self) -> AsyncIterator[Iterator[Json]]:
        yield self.opening()
        async for outputs in self.answer:
            yield (event for output in outputs for event in self.events(output))
        yield self.closing()

    def _encode(self, events: Iterator[Json]) -> str:
        return "".join(sse.event(e, e["type"] if self.named_events else None) for e in events)


async def respond(http: HttpRequest, kind: type[Generation]) -> Response:
    service: Service = http.app.state.service
    exchange: Exchange = http.scope[EXCHANGE]
    generation = await asyncio.to_thread(kind, service, await read_body(http))
    body = generation.body
    with body.errors_in_own_words():
        generation.answer = await service.start(exchange, generation.requests, body.stream)
    headers = {"X-Seed": str(generation.requests[0].seed)}
    if body.stream:
        return sse.stream(generation.streamed(exchange), headers)
    return JSONResponse(await generation.whole(), headers=headers)
