"""Matching the `cors_origins` setting against the Origin header that browsers send."""

import re
from collections.abc import Iterable

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _pattern(origin: str) -> str:
    """A browser sends only a scheme, a host, and a port that is not the scheme's default."""
    scheme, separator, rest = origin.lower().partition("://")
    if not separator:
        scheme, rest = "", scheme
    host = rest.partition("/")[0].removesuffix(_DEFAULT_PORTS.get(scheme, ""))
    pattern = re.escape(f"{scheme}{separator}{host}")
    pattern = pattern.replace(r":\*", r"(:\d+)?").replace(r"\*", "[^/]{1,253}")
    return pattern if separator else f"(https?://)?{pattern}"


def origin_pattern(origins: Iterable[str]) -> str:
    """Give a regex for the origins, in which `*` stands for any part of a host, or any port."""
    return f"(?i:{'|'.join(map(_pattern, origins))})"
