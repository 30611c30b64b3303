"""Which names a server with no key answers to, while it listens on loopback.

A web page can point its own name at 127.0.0.1, which is called DNS rebinding. The browser then
takes the server for the page's own, and only the Host header shows that it is not.
"""

import fnmatch
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from dovetail_serve.cluster.addresses import is_loopback_name
from dovetail_serve.ingress.errors import ApiError


def _host_name(address: str) -> str:
    """Give the name in lower case, without its port or a closing dot, or "" if there is none."""
    try:
        name = urlsplit(address if "://" in address else f"//{address}").hostname
    except ValueError:
        return ""
    return (name or "").removesuffix(".")


class RequireHost:
    def __init__(self, app: ASGIApp, names: Sequence[str]) -> None:
        """`names` are allowed beside loopback's. In each, `*` stands for any part of a name."""
        self._app = app
        self._patterns = [pattern for pattern in map(_host_name, names) if pattern]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A browser always sends the header. A health check in HTTP/1.0 need not.
        host = Headers(scope=scope).get("host") if scope["type"] == "http" else None
        if host and not self._allows(_host_name(host), scope):
            raise ApiError(
                403,
                f"This server has no API key, so it does not answer to the host {host!r:.200}. "
                "Call it as localhost, add that name to the setting allowed_hosts, or set api_key.",
                code="host_not_allowed",
            )
        await self._app(scope, receive, send)

    def _allows(self, name: str, scope: Scope) -> bool:
        socket_address, _ = scope.get("server") or (None, None)
        return (
            is_loopback_name(name)
            or name == socket_address
            or any(fnmatch.fnmatchcase(name, pattern) for pattern in self._patterns)
        )
