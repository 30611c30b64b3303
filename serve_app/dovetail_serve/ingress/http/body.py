"""Reading a request's JSON body, within limits."""

import asyncio
import codecs
import re
import zlib
from typing import TypeVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from dovetail_engine.protocol.errors import RequestError
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.schema import UNSUPPORTED, Json, RequestObject

MAX_BODY_BYTES = 16 << 20
BODY_TIMEOUT_S = 30
_BYTES_PER_EXTRA_SECOND = 64 << 10

_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

# In the path of a fault, pydantic names a union's member by a label that only its spelling tells
# from a field's name.
_UNION_MEMBER = re.compile(r"str|[\w-]*\[.*\]")

ObjectT = TypeVar("ObjectT", bound=RequestObject)


def _too_large() -> ApiError:
    return ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")


def check_size(body: bytes) -> bytes:
    if len(body) > MAX_BODY_BYTES:
        raise _too_large()
    return body


async def read_body(request: Request, lanes: Lanes) -> bytes:
    """Give the body, decompressed if need be."""
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding not in _ENCODINGS:
        message = f"The Content-Encoding {encoding!r:.60} is not supported, only gzip and deflate."
        raise ApiError(415, message)
    body = await _receive(request)
    return body if encoding == "identity" else await lanes.run(_decompress, body)


async def _receive(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    body = bytearray()
    due = asyncio.get_running_loop().time() + BODY_TIMEOUT_S
    try:
        async with asyncio.timeout_at(due) as deadline:
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
                if len(body) > _BYTES_PER_EXTRA_SECOND:
                    deadline.reschedule(due + len(body) / _BYTES_PER_EXTRA_SECOND)
    except ClientDisconnect:
        raise RequestError("The body was cut short.") from None
    except TimeoutError:
        allowed = f"{BODY_TIMEOUT_S} s, and 1 s more for each {_BYTES_PER_EXTRA_SECOND >> 10} KiB"
        raise ApiError(408, f"The body came too slowly. The limit is {allowed}.") from None
    return bytes(body)


def _decompress(body: bytes) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = inflater.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise RequestError(f"The body does not match its Content-Encoding: {error}.") from None
    check_size(plain)
    if not inflater.eof or inflater.unused_data:
        raise RequestError("The body is not one whole stream in its Content-Encoding.")
    return plain


def _unreadable(error: ValueError) -> RequestError:
    """pydantic-core raises a bare ValueError for every fault, so only its text can tell which."""
    fault, _, place = str(error).partition(" at line ")
    if "recursion limit" in fault:  # The parser's own limit on nesting is above ours.
        return limits.too_deep()
    if "hex escape" in fault:
        return RequestError(
            f"The body has half of a UTF-16 surrogate pair, at line {place}. A text was probably "
            "cut in the middle of a character, such as an emoji."
        )
    return RequestError(f"The body is not valid JSON in UTF-8: {error}.")


def parse_body(body: bytes, model: type[ObjectT], defaults: Json | None = None) -> ObjectT:
    """`defaults` are for the fields that the body lacks."""
    limits.check_unparsed(body)
    try:
        fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise _unreadable(error) from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    limits.check_parsed(fields)
    try:
        return model.model_validate(defaults | fields if defaults else fields)
    except ValidationError as error:
        raise _first_fault(error) from None


def _first_fault(error: ValidationError) -> RequestError:
    faults = error.errors(include_input=False)
    # Each member of a union reports a fault. One that refuses a type by name says the most.
    fault = next((f for f in faults if f["type"] == UNSUPPORTED), faults[0])
    if isinstance(cause := fault.get("ctx", {}).get("error"), RequestError):
        return cause
    steps = (step for step in fault["loc"] if not _UNION_MEMBER.fullmatch(str(step)))
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in steps)[1:]
    code = UNSUPPORTED if fault["type"] == UNSUPPORTED else None
    return RequestError(f"{path}: {fault['msg']}.", path, code)
