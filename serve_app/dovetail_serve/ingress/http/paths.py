"""The path that a request is routed by, whatever prefix and slashes it came with."""

from starlette.types import Scope

from dovetail_serve.ingress.http import docs

OPEN_PATHS = ("/", "/health", "/ping", "/metrics", *docs.PATHS)
"""These need no API key."""

_PAGES = ("/", "/docs")


def tidy(path: str) -> str:
    """Drop doubled slashes and a closing one."""
    return "/" + "/".join(filter(None, path.split("/")))


def route_path(scope: Scope) -> str:
    """Give the path below the application's `route_prefix`, which Serve leaves in `path`."""
    return tidy(scope["path"].removeprefix(scope.get("root_path", "")))


def page_address(scope: Scope) -> str | None:
    """Give the address to redirect to, if a page's relative links would break at this one."""
    path = route_path(scope)
    address = scope.get("root_path", "") + path
    return address if path in _PAGES and address != scope["path"] else None
