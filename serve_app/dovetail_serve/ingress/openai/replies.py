"""The objects that several of OpenAI's routes send: the error, and the counts of tokens."""

from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.schema import ReplyObject

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ErrorDetail(ReplyObject):
    message: str
    type: str
    param: str | None
    """The path of the field at fault."""
    code: str | None


class Error(ReplyObject):
    error: ErrorDetail


def error_body(error: ApiError) -> Error:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


class CachedTokens(ReplyObject):
    cached_tokens: int


class ReasoningTokens(ReplyObject):
    reasoning_tokens: int


class Usage(ReplyObject):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


def usage_of(prompt: int, completion: int, *, cached: int, reasoning: int) -> Usage:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
