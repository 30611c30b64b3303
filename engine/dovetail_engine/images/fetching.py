"""Fetches images from the hosts that `allowed_media_domains` lists, and from no others.

A URL is parsed once, and that object is both checked and requested. A name is resolved once, and
the connection goes to the addresses that were checked. No message quotes a URL's path or query,
which can hold a secret.
"""

import asyncio
import contextlib
import io
import ipaddress
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from http import HTTPStatus

import aiohttp
from aiohttp.abc import ResolveResult
from aiohttp.http import HttpProcessingError
from yarl import URL

from dovetail_engine.images.limits import check_file_bytes, check_request_bytes
from dovetail_engine.images.parts import ImagePart
from dovetail_engine.images.sources import check_lengths
from dovetail_engine.protocol.errors import RequestError

FETCH_SECONDS = 30.0
"""For all the images of a request together."""
MAX_REDIRECTS = 5

_CONNECTIONS = 8
_READ_BYTES = 1 << 16
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
    "User-Agent": "dovetail",
}
_CAUSES = {
    aiohttp.ClientConnectorDNSError: "its host's name is unknown",
    aiohttp.ClientSSLError: "its host's certificate or TLS was not accepted",
    aiohttp.ClientConnectorError: "its host cannot be reached",
    ValueError: "it is not valid",
}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_OTHER_METADATA_ADDRESSES = {  # Most clouds' are link-local.
    ipaddress.ip_address(address)
    for address in (
        "100.100.100.200",  # Alibaba
        "168.63.129.16",  # Azure
        "192.0.0.192",  # Oracle
        "fd00:ec2::23",  # AWS
        "fd00:ec2::254",
        "fd20:ce::254",  # Google
    )
}


class _ForbiddenAddressError(Exception):
    pass


def is_forbidden(address: str) -> bool:
    """Whether an address is link-local, a cloud's metadata service, or not that of one host."""
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address) and (ip.ipv4_mapped or ip in _NAT64):
        ip = ipaddress.IPv4Address(ip.packed[-4:])
    return (
        ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip in _OTHER_METADATA_ADDRESSES
    )


class CheckingResolver(aiohttp.ThreadedResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        if any(is_forbidden(result["host"]) for result in results):
            raise _ForbiddenAddressError
        return results


@dataclass
class _Fetched:
    """What one request's fetches have got so far."""

    total_bytes: int
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    """By their parts' `param`."""


def _refusal(part: ImagePart, problem: str) -> RequestError:
    return RequestError.for_field(part.param, problem, "invalid_image_url")


class Fetcher:
    """An entry of `domains` is a host, which allows its scheme's usual port, or `host:port`."""

    def __init__(self, domains: Sequence[str]) -> None:
        entries = [URL(f"//{domain}") for domain in domains]
        self._allowed = {(entry.raw_host, entry.explicit_port) for entry in entries}

    @property
    def has_hosts(self) -> bool:
        return bool(self._allowed)

    def fetch(self, parts: Sequence[ImagePart]) -> list[ImagePart]:
        """Gives the same parts, with each remote one's file in place of its URL."""
        # The caller's thread may already run an event loop, as in a notebook. And `asyncio.run`
        # would wait, past the time limit, for a name that is still being resolved.
        with contextlib.closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
            return thread.submit(loop.run_until_complete, self._fetch_in_time(parts)).result()

    async def _fetch_in_time(self, parts: Sequence[ImagePart]) -> list[ImagePart]:
        fetched = _Fetched(total_bytes=check_lengths(parts))
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                await self._fetch_all(parts, fetched)
        except TimeoutError:
            remote = [part for part in parts if part.is_remote]
            late = next((part for part in remote if part.param not in fetched.files), remote[-1])
            problem = (
                f"was not fetched in the {FETCH_SECONDS:g} s that a request's images may take."
            )
            raise _refusal(late, problem) from None
        return [replace(part, source=fetched.files.get(part.param, part.source)) for part in parts]

    def _checked_url(self, part: ImagePart, location: str, base: URL | None = None) -> URL:
        """`base` is the URL that redirected to `location`."""
        has = "has a URL" if base is None else "has a URL that redirects to one"
        try:
            url = URL(location) if base is None else base.join(URL(location))
            host = url.raw_host
            ports = {url.port, None} if url.is_default_port() else {url.port}
        except ValueError:
            raise _refusal(part, f"{has} that is not valid.") from None
        if url.scheme not in ("http", "https") or not host:
            raise _refusal(part, f"{has} that is not http(s).")
        if not any((host, port) in self._allowed for port in ports):
            problem = (
                f"{has} on {url.host_port_subcomponent!r:.100}, which allowed_media_domains does "
                "not list. Send the image as a base64 data URL, or add the host to that setting."
            )
            raise _refusal(part, problem)
        if url.raw_user is not None or url.raw_password is not None:
            raise _refusal(part, f"{has} with a user name or password, which is not supported.")
        with contextlib.suppress(ValueError):  # A name is checked when it is resolved.
            if is_forbidden(host):
                raise _ForbiddenAddressError
        return url

    async def _fetch_all(self, parts: Sequence[ImagePart], fetched: _Fetched) -> None:
        waiting = deque(part for part in parts if part.is_remote)
        for part in waiting:  # Nothing is fetched for a request that will be refused.
            with _blaming(part):
                self._checked_url(part, part.source)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=CheckingResolver()),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            trust_env=False,
        )

        async def take_turns() -> None:
            while waiting:
                part = waiting.popleft()
                with _blaming(part):
                    fetched.files[part.param] = await self._fetch_one(session, part, fetched)

        try:
            async with session, asyncio.TaskGroup() as tasks:
                for _ in range(_CONNECTIONS):
                    tasks.create_task(take_turns())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _fetch_one(
        self, session: aiohttp.ClientSession, part: ImagePart, fetched: _Fetched
    ) -> bytes:
        url = self._checked_url(part, part.source)
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status == HTTPStatus.OK:
                    return await _read_body(response, part, fetched)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise _refusal(part, f"has a URL that answered with status {response.status}.")
                url = self._checked_url(part, response.headers["Location"], base=url)
        raise _refusal(part, f"has a URL that redirects more than {MAX_REDIRECTS} times.")


async def _read_body(response: aiohttp.ClientResponse, part: ImagePart, fetched: _Fetched) -> bytes:
    """The limits count the bytes after any decompression."""
    check_file_bytes(response.content_length or 0, part.param)
    body = io.BytesIO()
    async for piece in response.content.iter_chunked(_READ_BYTES):
        fetched.total_bytes += body.write(piece)
        check_file_bytes(body.tell(), part.param)
        check_request_bytes(fetched.total_bytes, part.param)
    return body.getvalue()


@contextlib.contextmanager
def _blaming(part: ImagePart) -> Iterator[None]:
    """aiohttp's errors are dropped, since they quote the URL or the reply."""
    try:
        yield
    except RequestError:
        raise
    except _ForbiddenAddressError:
        problem = "has a URL that leads to a link-local, metadata or multicast address."
        raise _refusal(part, problem) from None
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        causes = (cause for kind, cause in _CAUSES.items() if isinstance(error, kind))
        cause = next(causes, "the reply was cut off or malformed")
        raise _refusal(part, f"has a URL that could not be fetched: {cause}.") from None
