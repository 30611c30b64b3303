"""The middleware around every HTTP exchange. It sends errors, cleans up and logs one line."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dovetail_serve.cluster.garbage import drop_tracebacks
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http import paths
from dovetail_serve.ingress.metrics import IngressMetrics
from dovetail_serve.ingress.service import Service

log = logging.getLogger("dovetail_serve.requests")

EXCHANGE = "dovetail.exchange"
"""The key under which an ASGI scope holds its `Exchange`."""

_UNLOGGED = ("/health", "/ping", "/metrics")
_CLIENT_LEFT = 499

RETRY_STATUSES = (429, 503)
_NOT_TO_RETRY = ("replica_lost", "generation_failed")
"""The official clients retry a 500 unless told not to, and the request may be what fails."""

ErrorFormat = Callable[[ApiError], Mapping[str, object]]
"""A function that makes a protocol's error object. Its return type goes into the description."""


def error_response(error: ApiError, error_format: ErrorFormat) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status in RETRY_STATUSES else {}
    if error.code in _NOT_TO_RETRY:
        headers["X-Should-Retry"] = "false"
    return JSONResponse(error_format(error), error.status, headers)


@dataclass
class Exchange:
    metrics: IngressMetrics
    """Those of the request's model, or of the first model until that is known."""
    cleanup: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    """This closes once the response has ended, or the client has left."""
    answer: Answer | None = None
    error: ApiError | None = None
    """The failure that the client was told of, even in mid-stream."""
    sent_status: int | None = None
    complete: bool = False

    @property
    def status(self) -> int:
        if self.error:
            return self.error.status
        return self.sent_status if self.complete and self.sent_status else _CLIENT_LEFT

    def open(self, catalog: Catalog, name: str | None) -> Service:
        """Find the request's model. Do not call this on the event loop."""
        model = catalog.find(name)
        self.metrics = model.metrics
        return model.open()

    def count(self, posted: bool) -> None:
        if posted:
            self.metrics.responses[f"{self.status // 100}xx"].inc()
        if self.error and self.error.code in self.metrics.rejected:
            self.metrics.rejected[self.error.code].inc()


class ExchangeMiddleware:
    def __init__(
        self, app: ASGIApp, metrics: IngressMetrics, error_format: Callable[[str], ErrorFormat]
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._error_format = error_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if address := paths.page_address(scope):
            await RedirectResponse(address)(scope, receive, send)
            return
        exchange = Exchange(self._metrics)
        started = time.monotonic()
        # From here on, a path has no prefix and no stray slash.
        scope = {**scope, "path": paths.route_path(scope), "root_path": "", EXCHANGE: exchange}

        async def watch(message: Message) -> None:
            exchange.sent_status = message.get("status", exchange.sent_status)
            exchange.complete = "body" in message["type"] and not message.get("more_body")
            await send(message)

        try:
            async with exchange.cleanup:
                await self._app(scope, receive, watch)
        except Exception as error:
            if exchange.sent_status is not None:
                raise
            exchange.error = ApiError.of(error)
            drop_tracebacks(error)
            response = error_response(exchange.error, self._error_format(scope["path"]))
            await response(scope, receive, watch)
        finally:
            if scope["path"] not in _UNLOGGED:
                self._report(scope, exchange, time.monotonic() - started)

    def _report(self, scope: Scope, exchange: Exchange, seconds: float) -> None:
        answer = exchange.answer
        code = exchange.error.code if exchange.error else None
        exchange.count(posted=scope["method"] == "POST")
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "method": scope["method"],
            "path": scope["path"][:100],
            "status": exchange.status,
            "code": code,
            "seconds": round(seconds, 3),
            "x_request_id": Headers(scope=scope).get("x-request-id", "")[:100],
        }
        if answer:
            line |= {
                "id": answer.requests[0].id,
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": answer.completion_tokens,
                "resumes": answer.resumes,
            }
        log.info(json.dumps(line))
