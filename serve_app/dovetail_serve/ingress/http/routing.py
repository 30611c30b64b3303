"""Declaring a route once, so that it is served and described from the same types."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_type_hints

from fastapi import APIRouter, Request
from starlette.responses import Response

from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.engine_call import EngineCall
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import Generation
from dovetail_serve.ingress.http import sse
from dovetail_serve.ingress.http.body import parse_body, read_body
from dovetail_serve.ingress.http.exchange import EXCHANGE, Exchange
from dovetail_serve.ingress.http.starting import BodyRunner
from dovetail_serve.ingress.http.whole import json_response
from dovetail_serve.ingress.schema import Json, RequestObject
from dovetail_serve.ingress.service import Service

_BODY_FAILURES = (400, 404, 408, 413, 415, 429, 503)
_ENGINE_FAILURES = (*_BODY_FAILURES, 500)

_TURN_CHARACTERS = 32 << 10
"""After encoding this much of a stream at once, other requests get a turn."""

Method = Literal["get", "post"]


@dataclass(frozen=True)
class Endpoint:
    """What the OpenAPI description says of a route, apart from its types."""

    path: str
    id: str
    summary: str
    example: Json | None = None
    takes_model: bool = False
    """Whether it has the query parameter `model`."""


@dataclass(frozen=True)
class Operation:
    """A route with its types."""

    method: Method
    endpoint: Endpoint
    reply: Any
    failures: tuple[int, ...]
    body: type[RequestObject] | None = None
    query: type[RequestObject] | None = None
    event: Any = None
    framing: sse.Framing | None = None
    call: type[EngineCall] | None = None
    for_trainers: bool = False

    @property
    def path(self) -> str:
        """The path as OpenAPI writes it, which is without Starlette's converter."""
        return self.endpoint.path.replace(":path}", "}")


class Routes:
    """A group of routes. The types of each one are read from its handler's annotations."""

    def __init__(self) -> None:
        self.router = APIRouter()
        self.operations: list[Operation] = []

    def without_body(
        self,
        endpoint: Endpoint,
        handler: Callable[..., Awaitable[Mapping[str, object] | Response]],
        failures: tuple[int, ...] = (),
        method: Method = "get",
    ) -> None:
        """Add a route that reads no body. Its handler takes its arguments from FastAPI."""
        self._add(Operation(method, endpoint, get_type_hints(handler)["return"], failures), handler)

    def post(
        self, endpoint: Endpoint, handler: Callable[[Service, Any], Mapping[str, object]]
    ) -> None:
        """Add a route whose handler takes the service and a `body`, and runs on a thread."""
        types = get_type_hints(handler)

        async def respond(http: Request) -> Response:
            runner, raw = await _read(http, types["body"])
            return json_response(await runner.handle(handler, raw))

        operation = Operation("post", endpoint, types["return"], _BODY_FAILURES, body=types["body"])
        self._add(operation, respond)

    def control(
        self,
        endpoint: Endpoint,
        handler: Callable[[Catalog, Any], Awaitable[Mapping[str, object]]],
        method: Method = "post",
    ) -> None:
        """Add a trainer's route. Its handler takes the catalog, and a `body` or a `query`.

        Those names say where the fields are documented. Either kind is read from both places.
        """
        types = get_type_hints(handler)
        body = types.get("body")
        query = types.get("query")

        async def respond(http: Request) -> Response:
            lanes = http.app.state.lanes
            kind = body or types["query"]
            parse = functools.partial(parse_body, model=kind, defaults=dict(http.query_params))
            raw = await read_body(http, lanes) or b"{}"
            return json_response(await handler(http.app.state.catalog, await lanes.run(parse, raw)))

        failures = (*(_ENGINE_FAILURES if body else (400, 404, 503)), 403)
        operation = Operation(
            method, endpoint, types["return"], failures, body=body, query=query, for_trainers=True
        )
        self._add(operation, respond)

    def engine(
        self, endpoint: Endpoint, kind: type[EngineCall], framing: sse.Framing | None = None
    ) -> None:
        """Add a route that an engine answers: whole, or with `framing` in server-sent events."""
        body, reply, event = kind.wire_types()

        async def respond(http: Request) -> Response:
            runner, raw = await _read(http, body)
            call = await runner.start(kind, raw)  # No header is sent before admission.
            del raw  # The answer may take minutes.
            return await _answer(call, http.scope[EXCHANGE], framing)

        operation = Operation(
            method="post",
            endpoint=endpoint,
            reply=reply,
            failures=_ENGINE_FAILURES,
            body=body,
            event=event,
            framing=framing,
            call=kind,
        )
        self._add(operation, respond)

    def _add(self, operation: Operation, handler: Callable[..., Any]) -> None:
        methods = [operation.method.upper()]
        path = operation.endpoint.path
        self.router.add_api_route(path, handler, methods=methods, response_model=None)
        self.operations.append(operation)


async def _read(http: Request, body_type: Any) -> tuple[BodyRunner, bytes]:
    state = http.app.state
    runner = BodyRunner(state.catalog, state.lanes, http.scope[EXCHANGE], body_type)
    return runner, await read_body(http, state.lanes, runner.reservation)


async def _answer(call: EngineCall, exchange: Exchange, framing: sse.Framing | None) -> Response:
    headers = {"X-Seed": str(call.requests[0].seed)} if framing else {}
    if framing and call.streamed and isinstance(call, Generation):
        return sse.EventStream(_events(call, exchange, framing), framing, headers)
    return json_response(await call.reply(), headers)


async def _events(
    generation: Generation, exchange: Exchange, framing: sse.Framing
) -> AsyncIterator[str]:
    """Yield the text of each write: all that is ready, unless that is too much for one turn."""
    encode = framing.encode
    shortcut = generation.shortcut
    text = ""
    try:
        for event in map(encode, generation.opening()):  # Each can repeat megabytes of the request.
            yield event
            await asyncio.sleep(0)
        async for outputs in generation.answer:
            for output in outputs:
                plain = shortcut(output, encode)
                for event in map(encode, generation.events(output)) if plain is None else (plain,):
                    text += event
                    if len(text) >= _TURN_CHARACTERS:
                        yield text
                        text = ""
                        await asyncio.sleep(0)
            if text:
                yield text
                text = ""
        text = "".join(map(encode, generation.closing()))
    except Exception as error:
        exchange.error = ApiError.of(error)
        text += "".join(map(encode, generation.failure(exchange.error)))
    if framing.last_data:
        text += f"data: {framing.last_data}\n\n"
    if text:
        yield text
