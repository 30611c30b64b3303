"""Takes a body to its route's handler, and waits until an engine admits the call that it makes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dovetail_engine.loader.lora.retry import RETRY_PAUSE_S, should_retry
from dovetail_engine.protocol.errors import RequestError
from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.engine_call import EngineCall
from dovetail_serve.ingress.http.body import parse_body
from dovetail_serve.ingress.http.exchange import Exchange
from dovetail_serve.ingress.http.image_memory import Reservation
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.images import ImageBody
from dovetail_serve.ingress.service import Service

T = TypeVar("T")


@dataclass(frozen=True)
class _Deferred(Generic[T]):
    """The rest of the work on a body that has images to fetch."""

    finish: Callable[[bytes], T]


class BodyRunner:
    """Does the work on one request's body, off the event loop."""

    def __init__(self, catalog: Catalog, lanes: Lanes, exchange: Exchange, body_type: Any) -> None:
        self._catalog = catalog
        self._lanes = lanes
        self._exchange = exchange
        self._body_type = body_type
        self.reservation: Reservation | None = None
        """A body that may hold images has one, and with it the larger limit."""
        if issubclass(body_type, ImageBody) and catalog.takes_images:
            self.reservation = exchange.cleanup.enter_context(lanes.image_memory.reservation())

    async def handle(self, handler: Callable[[Service, Any], T], body: bytes) -> T:
        def work(raw: bytes) -> T | _Deferred[T]:
            parsed = parse_body(raw, self._body_type)
            service = self._exchange.open(self._catalog, parsed.model)
            if self.reservation and _fetches(service, parsed):
                return _Deferred(lambda _: handler(service, parsed))
            return handler(service, parsed)

        result = await self._lanes.run(work, body)
        if isinstance(result, _Deferred):
            return await self._lanes.fetching.run(result.finish, body)
        return result

    async def start(self, kind: type[EngineCall[Any, Any]], body: bytes) -> EngineCall[Any, Any]:
        """The answer is aborted with the exchange.

        If the call's adapter is replaced before a replica has read it, the whole call is made
        again. So its prompt, its weights and its fingerprint all come from one version. It is also
        made again if its model turns out to have no tower.
        """
        started = time.monotonic()
        while True:
            call = None
            try:
                call = await self.handle(kind, body)
                if self.reservation:
                    self.reservation.grow_to(call.image_bytes)
                self._exchange.answer = call.answer
                await call.start(self._exchange.cleanup)
                return call
            except RequestError as error:
                if call and call.image_bytes and await call.service.lacks_tower():
                    continue
                if not should_retry(error, started):
                    raise
            await asyncio.sleep(RETRY_PAUSE_S)


def _fetches(service: Service, body: ImageBody) -> bool:
    if not service.settings.allowed_media_domains:
        return False
    return service.processor.needs_fetching(body.chat())
