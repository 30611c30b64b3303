"""The ASGI application: every protocol's routes behind the shared middleware."""

import functools
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from dovetail_serve.ingress.anthropic import replies as anthropic_replies
from dovetail_serve.ingress.anthropic import routes as anthropic
from dovetail_serve.ingress.auth import RequireKey
from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http import docs, monitoring
from dovetail_serve.ingress.http.cors import origin_pattern
from dovetail_serve.ingress.http.exchange import ErrorFormat, ExchangeMiddleware, error_response
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.http.openapi import describe
from dovetail_serve.ingress.openai import replies as openai_replies
from dovetail_serve.ingress.openai import routes as openai
from dovetail_serve.ingress.playground import routes as playground

API = (openai.routes, anthropic.routes, monitoring.routes)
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
    catalog: Catalog, lanes: Lanes, ingress_metrics: Callable[[], Awaitable[list[Any]]]
) -> FastAPI:
    """`ingress_metrics` collects the families of each ingress replica."""
    app = FastAPI(title="Dovetail", version=version("dovetail-serve"), openapi_url=None)
    app.state.catalog, app.state.lanes, app.state.ingress_metrics = catalog, lanes, ingress_metrics
    keyed, metrics = bool(catalog.settings.api_key), catalog.models[0].metrics
    app.state.describe = functools.cache(
        lambda: describe(OPERATIONS, error_format, app.version, keyed)
    )
    for router in (*(routes.router for routes in API), playground.router, docs.router):
        app.include_router(router)
    app.add_exception_handler(HTTPException, _no_such_route)
    # The last added is outermost: a preflight needs no key, and an error gets its CORS headers.
    if key := catalog.settings.api_key:
        app.add_middleware(RequireKey, key=key.get_secret_value())
    app.add_middleware(ExchangeMiddleware, metrics=metrics, error_format=error_format)
    if origins := catalog.settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=["*"] if "*" in origins else [],
            allow_origin_regex=origin_pattern(origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Seed", "X-Request-Id", "Retry-After", "X-Should-Retry"],
        )
    return app
