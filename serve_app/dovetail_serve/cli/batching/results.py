"""A line of the output of `dovetail batch`: an answer or an error, in OpenAI's format."""

from typing import Any

from dovetail_serve.cli.batching.lines import Json, parse_object
from dovetail_serve.cli.batching.requests import ID_PREFIX, INVALID_LINE, BatchRequest
from dovetail_serve.ingress.errors import ApiError

_OPENING = f'{{"id": "{ID_PREFIX}'


def answered(request: BatchRequest, seed: Any, body: Json) -> Json:
    if body.get("object") == "chat.completion":  # Each of its choices has the prompt's ids too.
        body = {name: value for name, value in body.items() if name != "prompt_token_ids"}
    return {
        "id": request.id,
        "custom_id": request.custom_id,
        "seed": seed,
        "system_fingerprint": body.get("system_fingerprint"),
        "response": {"status_code": 200, "request_id": body.get("id"), "body": body},
        "error": None,
    }


def failed(request: BatchRequest, error: ApiError) -> Json:
    details = {"message": f"Line {request.line}: {error}", "param": error.param, "code": error.code}
    response = {"status_code": error.status, "request_id": None, "body": {"error": details}}
    return {
        "id": request.id,
        "custom_id": request.custom_id,
        "response": None if error.code == INVALID_LINE else response,
        "error": details | {"line": request.line},
    }


def is_answer(result: Json) -> bool:
    match result:
        case {
            "id": str(),
            "custom_id": str(),
            "system_fingerprint": str(),
            "response": {"body": {"model": str()}},
            "error": None,
        }:
            return True
    return False


def is_error(result: Json) -> bool:
    """Other tools write OpenAI's format too, but their errors name no line."""
    match result:
        case {
            "id": str(),
            "custom_id": str() | None,
            "response": None | {"body": {"error": {}}},
            "error": {"line": int()},
        }:
            return True
    return False


def is_torn(text: str) -> bool:
    """Whether a line is the beginning of a result, as a kill leaves it at the end of a file."""
    if text.endswith("\n") or not _OPENING.startswith(text[: len(_OPENING)]):
        return False
    try:
        parse_object(text)
    except ValueError:
        return True
    return False
