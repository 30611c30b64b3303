"""Reading a request's JSON body, within limits."""

import codecs
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from dovetail_engine.errors import RequestError
from dovetail_serve.ingress.errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128

Body = TypeVar("Body", bound=BaseModel)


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


def parse_body(body: bytes, shape: type[Body]) -> Body:
    """Null means absent, and unknown fields are ignored."""
    too_deep = RequestError(f"The body's JSON is nested over the limit of {MAX_DEPTH} deep.")
    try:
        fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        invalid = RequestError(f"The body is not valid JSON in UTF-8: {error}.")
        raise too_deep if "recursion limit" in str(error) else invalid from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    if _too_deep(fields):
        raise too_deep
    try:
        return shape.model_validate({k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
        if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
            raise cause from None
        raise RequestError(f"{path}: {first['msg']}.", path) from None
