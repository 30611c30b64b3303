"""The ASGI application: every protocol's routes behind the shared middleware."""

import functools
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from dovetail_serve.cluster.addresses import listens_on_loopback
from dovetail_serve.ingress.anthropic import replies as anthropic_replies
from dovetail_serve.ingress.anthropic import routes as anthropic
from dovetail_serve.ingress.auth import RequireKey
from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.control import routes as control
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http import docs, monitoring
from dovetail_serve.ingress.http.cors import CorsHeaders, RequireOrigin
from dovetail_serve.ingress.http.exchange import ErrorFormat, ExchangeMiddleware, error_response
from dovetail_serve.ingress.http.hosts import RequireHost
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.http.openapi import describe
from dovetail_serve.ingress.inference import routes as inference
from dovetail_serve.ingress.openai import replies as openai_replies
from dovetail_serve.ingress.openai import routes as openai
from dovetail_serve.ingress.playground import routes as playground

API = (openai.routes, anthropic.routes, inference.routes, control.routes, monitoring.routes)
OPERATIONS = [operation for routes in API for operation in routes.operations]


def error_format(path: str) -> ErrorFormat:
    """Errors have Anthropic's shape under its paths, and OpenAI's everywhere else."""
    if f"{path}/".startswith("/v1/messages/"):
        return anthropic_replies.error_body
    return openai_replies.error_body


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    failure = ApiError(error.status_code, f"{error.detail}: {request.method} {path:.200}.")
    response = error_response(failure, error_format(path))
    response.headers.update(error.headers or {})
    return response


def create_app(
    catalog: Catalog,
    lanes: Lanes,
    ingress_metrics: Callable[[], Awaitable[list[Any]]],
    host: str | None = None,
) -> FastAPI:
    """`ingress_metrics` collects the families of each ingress replica.

    `host` is where Serve listens. On a cluster, that need not be what the settings say.
    """
    settings = catalog.settings
    host = host or settings.host
    app = FastAPI(title="Dovetail", version=version("dovetail-serve"), openapi_url=None)
    app.state.catalog = catalog
    app.state.lanes = lanes
    app.state.ingress_metrics = ingress_metrics
    app.state.describe = functools.cache(
        lambda: describe(OPERATIONS, error_format, app.version, bool(settings.api_key))
    )
    for routes in API:
        app.include_router(routes.router)
    app.include_router(playground.router)
    app.include_router(docs.router)
    app.add_exception_handler(HTTPException, _no_such_route)
    # The last added is outermost: a preflight needs no key, and an error gets its CORS headers.
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key.get_secret_value())
    elif listens_on_loopback(host):
        app.add_middleware(RequireHost, names=[host, *settings.allowed_hosts])
    app.add_middleware(RequireOrigin, origins=settings.cors_origins)
    metrics = catalog.models[0].metrics
    app.add_middleware(ExchangeMiddleware, metrics=metrics, error_format=error_format)
    if settings.cors_origins:
        app.add_middleware(CorsHeaders, origins=settings.cors_origins)
    return app
