"""The HTTP application, put together from its routes."""

import functools
from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from dovetail_serve.ingress.anthropic import generation as messages
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http import docs as page
from dovetail_serve.ingress.http import monitoring as operations
from dovetail_serve.ingress.http.auth import RequireKey
from dovetail_serve.ingress.http.exchange import ExchangeMiddleware
from dovetail_serve.ingress.http.openapi import describe
from dovetail_serve.ingress.openai import completions
from dovetail_serve.ingress.openai import tokenizer as tokens
from dovetail_serve.ingress.openai.chat import generation as chat
from dovetail_serve.ingress.openai.responses import generation as responses
from dovetail_serve.ingress.playground import routes as playground
from dovetail_serve.ingress.service import Service

API = (chat, completions, responses, messages, tokens, operations)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = ApiError.of(error).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Dovetail", version=version("dovetail-serve"), openapi_url=None)
    app.state.service = service
    keyed = bool(service.settings.api_key)
    app.state.describe = functools.cache(lambda: describe(app.version, keyed))
    for module in (*API, playground, page):
        app.include_router(module.router)
    app.add_exception_handler(HTTPException, _no_such_route)
    # The last added is outermost: a preflight needs no key, and an error gets its CORS headers.
    if key := service.settings.api_key:
        app.add_middleware(RequireKey, key=key.get_secret_value())
    app.add_middleware(ExchangeMiddleware, metrics=service.metrics)
    if origins := service.settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Seed", "X-Request-Id", "Retry-After"],
        )
    return app
