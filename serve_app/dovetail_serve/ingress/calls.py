"""The routes as Python calls, with their bodies, replies and errors, but with no HTTP."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import pydantic_core

from dovetail_engine.loader.updates import NamedTensors
from dovetail_engine.protocol.errors import RequestError
from dovetail_serve.cluster.garbage import drop_tracebacks
from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.control import routes as control
from dovetail_serve.ingress.control.wire import VersionedFields
from dovetail_serve.ingress.encoding import encode_in_pieces
from dovetail_serve.ingress.engine_call import EngineCall
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import Generation
from dovetail_serve.ingress.http.body import check_size, make_room, parse_body
from dovetail_serve.ingress.http.exchange import Exchange
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.http.starting import BodyRunner
from dovetail_serve.ingress.routes import OPERATIONS
from dovetail_serve.ingress.schema import Json

_KINDS = {operation.path: operation.call for operation in OPERATIONS if operation.call}


def _encode(body: object) -> bytes:
    try:
        return pydantic_core.to_json(body)
    except ValueError as error:
        raise RequestError(f"The body cannot be written as JSON: {error}") from None


class RouteCalls:
    """Every failure is raised as an `ApiError`."""

    def __init__(self, catalog: Catalog, lanes: Lanes) -> None:
        self._catalog = catalog
        self._lanes = lanes

    async def call(self, path: str, body: Mapping[str, Any]) -> Json | AsyncIterator[Json]:
        """Give the reply, or the events of a stream if the body asks for one."""
        if isinstance(body, Mapping) and body.get("stream"):
            return self.stream(path, body)
        return await self.whole(path, body)

    async def whole(self, path: str, body: Mapping[str, Any]) -> Json:
        with self._reporting() as exchange:
            async with exchange.cleanup:
                reply = await (await self._start(path, body, exchange)).reply()
            return await asyncio.to_thread(lambda: json.loads(b"".join(encode_in_pieces(reply))))

    async def stream(self, path: str, body: Mapping[str, Any]) -> AsyncIterator[Json]:
        with self._reporting() as exchange:
            async with exchange.cleanup:
                call = await self._start(path, body, exchange)
                assert isinstance(call, Generation), "The other routes refuse to stream."
                async for event in call.each_event():
                    yield event

    async def update_weights(
        self, weights: str | os.PathLike[str] | NamedTensors, fields: Mapping[str, Any]
    ) -> Json:
        with self._reporting():
            raw = _encode(fields)
            check_size(len(raw))
            parsed = parse_body(raw, VersionedFields)
            source = os.fspath(weights) if isinstance(weights, os.PathLike) else weights
            return dict(await control.update(self._catalog, parsed, source, "weights"))

    async def _start(self, path: str, body: object, exchange: Exchange) -> EngineCall[Any, Any]:
        kind = _KINDS[path]
        runner = BodyRunner(self._catalog, self._lanes, exchange, kind.wire_types().body)
        raw = await asyncio.to_thread(_encode, body)
        make_room(len(raw), runner.reservation)
        return await runner.start(kind, raw)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[Exchange]:
        exchange = Exchange(self._catalog.models[0].metrics)
        try:
            yield exchange
            exchange.sent_status = 200
            exchange.complete = True
        except Exception as error:
            exchange.error = ApiError.of(error)
            drop_tracebacks(error)
            raise exchange.error from None
        finally:
            exchange.count(posted=True)
            exchange.error = None  # Its new traceback holds the exchange, and the body too.
