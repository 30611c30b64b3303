"""Checking the API key."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http.paths import OPEN_PATHS


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            headers = Headers(scope=scope)
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [token.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
            if not any(hmac.compare_digest(key.encode("latin-1"), self._key) for key in offered):
                raise ApiError(
                    401,
                    "The API key is missing or wrong. Send it as a Bearer token, or in x-api-key.",
                    code="invalid_api_key",
                )
        await self._app(scope, receive, send)
