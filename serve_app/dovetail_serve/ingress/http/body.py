"""Reading a request's JSON body, within limits."""

import asyncio
import codecs
import functools
import re
import zlib
from typing import TypeVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from dovetail_engine.protocol.errors import RequestError
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http.image_memory import Reservation
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.http.long_strings import LongStrings, too_much_text
from dovetail_serve.ingress.images import ImageBody
from dovetail_serve.ingress.schema import UNSUPPORTED, Json, RequestObject

BODY_TIMEOUT_S = 30
_BYTES_PER_EXTRA_SECOND = 64 << 10
_PIECE_BYTES = 1 << 20

_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

# In the path of a fault, pydantic names a union's member by a label that only its spelling tells
# from a field's name.
_UNION_MEMBER = re.compile(r"str|[\w-]*\[.*\]")

ObjectT = TypeVar("ObjectT", bound=RequestObject)


class _TooLargeError(ApiError):
    def __init__(self, limit: int) -> None:
        super().__init__(413, f"The body is over the limit of {limit >> 20} MiB.")


def check_size(size: int, reservation: Reservation | None = None) -> None:
    """A body that has a `reservation` may hold images."""
    limit = limits.MAX_IMAGE_BODY_BYTES if reservation else limits.MAX_BODY_BYTES
    if size > limit:
        raise _TooLargeError(limit)


def make_room(size: int, reservation: Reservation | None) -> None:
    """For a body of which this much has come."""
    check_size(size, reservation)
    if reservation and size > limits.MAX_BODY_BYTES:
        reservation.grow_to(size)


async def read_body(
    request: Request, lanes: Lanes, reservation: Reservation | None = None
) -> bytes:
    """Give the body, decompressed if need be."""
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding not in _ENCODINGS:
        message = f"The Content-Encoding {encoding!r:.60} is not supported, only gzip and deflate."
        raise ApiError(415, message)
    pieces = await _receive(request, reservation)
    # A join of over a megabyte lets go of the GIL.
    body = pieces[0] if len(pieces) == 1 else await asyncio.to_thread(b"".join, pieces)
    pieces.clear()
    if encoding == "identity":
        return body
    try:
        return await lanes.run(functools.partial(_decompress, limit=limits.MAX_BODY_BYTES), body)
    except _TooLargeError:
        if not reservation:
            raise
    inflate = functools.partial(_decompress, limit=limits.MAX_IMAGE_BODY_BYTES)
    plain = await lanes.largest.run(inflate, body)
    make_room(len(plain), reservation)
    return plain


async def _receive(request: Request, reservation: Reservation | None) -> list[bytes]:
    """One buffer would be copied as it grew."""
    check_size(int(request.headers.get("content-length", 0)), reservation)
    pieces = []
    last = bytearray()
    size = 0
    due = asyncio.get_running_loop().time() + BODY_TIMEOUT_S
    try:
        async with asyncio.timeout_at(due) as deadline:
            async for received in request.stream():
                size += len(received)
                make_room(size, reservation)
                last += received
                if len(last) >= _PIECE_BYTES:
                    pieces.append(bytes(last))
                    last.clear()
                    await asyncio.sleep(0)  # Serve may have the whole body ready.
                if size > _BYTES_PER_EXTRA_SECOND:
                    deadline.reschedule(due + size / _BYTES_PER_EXTRA_SECOND)
    except ClientDisconnect:
        raise RequestError("The body was cut short.") from None
    except TimeoutError:
        allowed = f"{BODY_TIMEOUT_S} s, and 1 s more for each {_BYTES_PER_EXTRA_SECOND >> 10} KiB"
        raise ApiError(408, f"The body came too slowly. The limit is {allowed}.") from None
    return [*pieces, bytes(last)]


def _decompress(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    pieces = []
    size = 0
    for start in range(0, len(body), _PIECE_BYTES):
        unread = body[start : start + _PIECE_BYTES]
        try:
            while piece := inflater.decompress(unread, _PIECE_BYTES):
                unread = b"" if inflater.eof else inflater.unconsumed_tail
                pieces.append(piece)
                if (size := size + len(piece)) > limit:
                    raise _TooLargeError(limit)
        except zlib.error as error:
            raise RequestError(f"The body does not match its Content-Encoding: {error}.") from None
        if inflater.unused_data:
            break
    if not inflater.eof or inflater.unused_data:
        raise RequestError("The body is not one whole stream in its Content-Encoding.")
    return b"".join(pieces)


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
    if len(body) > limits.MAX_BODY_BYTES:
        return _parse_with_images(body, model)
    fields = _parse_json(body)
    return _validate(defaults | fields if defaults else fields, model)


def _parse_with_images(body: bytes, model: type[ObjectT]) -> ObjectT:
    try:
        strings = LongStrings(body)
    except ValueError as error:
        raise _unreadable(error) from None
    fields = _parse_json(strings.rest)
    strings.put_back(fields)
    parsed = _validate(fields, model)
    images = parsed.image_data_length() if isinstance(parsed, ImageBody) else 0
    if strings.length - images > limits.MAX_BODY_BYTES:
        raise too_much_text()
    return parsed


def _parse_json(body: bytes) -> Json:
    limits.check_unparsed(body)
    try:
        fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise _unreadable(error) from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    limits.check_parsed(fields)
    return fields


def _validate(fields: Json, model: type[ObjectT]) -> ObjectT:
    try:
        return model.model_validate(fields)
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
