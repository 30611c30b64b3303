"""Reading a request's JSON body, within limits."""

import codecs
import re
from typing import Any, TypeVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from dovetail_engine.protocol.errors import RequestError
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.schema import UNSUPPORTED, RequestObject

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128

# In the path of a fault, pydantic names a union's member by a label that only its spelling tells
# from a field's name.
_UNION_MEMBER = re.compile(r"str|[\w-]*\[.*\]")

ObjectT = TypeVar("ObjectT", bound=RequestObject)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise RequestError("The body was cut short.") from None
    return bytes(body)


def _too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        members = (v.values() if isinstance(v, dict) else v for v in level)
        level = [m for group in members for m in group if isinstance(m, dict | list)]
    return bool(level)


def _hit_parser_depth_limit(error: ValueError) -> bool:
    """Tell whether the JSON parser gave up at its own limit on nesting, which is above ours.

    pydantic-core raises a bare ValueError for every fault, so only the text can tell.
    """
    return "recursion limit" in str(error)


def parse_body(body: bytes, model: type[ObjectT]) -> ObjectT:
    too_deep = RequestError(f"The body's JSON is nested over the limit of {MAX_DEPTH} deep.")
    try:
        fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        invalid = RequestError(f"The body is not valid JSON in UTF-8: {error}.")
        raise too_deep if _hit_parser_depth_limit(error) else invalid from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    if _too_deep(fields):
        raise too_deep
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
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    code = UNSUPPORTED if fault["type"] == UNSUPPORTED else None
    return RequestError(f"{path}: {fault['msg']}.", path, code)
