"""Which web pages may call the API: the server's own, and those of `cors_origins`."""

import re
from collections.abc import Iterable, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from dovetail_serve.ingress.errors import ApiError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _pattern(origin: str) -> str:
    """A browser sends only a scheme, a host, and a port that is not the scheme's default."""
    if origin == "*":
        return ".*"
    scheme, separator, rest = origin.lower().partition("://")
    if not separator:
        rest = scheme
        scheme = ""
    host = rest.partition("/")[0].removesuffix(_DEFAULT_PORTS.get(scheme, ""))
    pattern = re.escape(f"{scheme}{separator}{host}")
    pattern = pattern.replace(r":\*", r"(:\d+)?").replace(r"\*", "[^/]{1,253}")
    return pattern if separator else f"(https?://)?{pattern}"


def origin_pattern(origins: Iterable[str]) -> str:
    """Give a regex for the origins, in which `*` stands for any part of a host, or any port."""
    return f"(?i:{'|'.join(map(_pattern, origins))})"


def _is_own(origin: str, headers: Headers) -> bool:
    """Tell whether a page came from the address that its request went to.

    A proxy in front may end TLS, so the scheme is not compared. It may also rewrite Host. Then
    Sec-Fetch-Site tells, which the browser writes and a page cannot.
    """
    scheme, _, address = origin.lower().partition("://")
    if scheme not in _DEFAULT_PORTS:
        return False
    host = headers.get("host", "").lower().removesuffix(_DEFAULT_PORTS[scheme])
    return address == host or headers.get("sec-fetch-site") == "same-origin"


class RequireOrigin:
    """Refuses any other page's request. CORS alone would run it, and only hide the answer."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        self._listed = re.compile(origin_pattern(origins))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            origin = headers.get("origin")
            if origin and not self._listed.fullmatch(origin) and not _is_own(origin, headers):
                raise ApiError(
                    403,
                    f"Pages of the origin {origin!r:.200} may not call this server. "
                    "To let them, add that origin to the setting cors_origins.",
                    code="origin_not_allowed",
                )
        await self._app(scope, receive, send)


class CorsHeaders(CORSMiddleware):
    """Answers the listed origins' preflights, and leaves the others to `RequireOrigin`."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        super().__init__(
            app,
            allow_origins=["*"] if "*" in origins else [],
            allow_origin_regex=origin_pattern(origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Seed", "X-Request-Id", "Retry-After", "X-Should-Retry"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope.get("method") == "OPTIONS" else None
        if origin and not self.is_allowed_origin(origin):
            await self.app(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)
