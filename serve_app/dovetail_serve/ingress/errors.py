"""Every failure as an HTTP status and an error object: OpenAI's, or on its routes Anthropic's."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from dovetail_engine.protocol.errors import RequestError

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def speaks_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return cls(400, error.message, error.param, error.code)
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"{error.detail}.")
        log.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The server failed unexpectedly. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": self.message, **fields}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else None
        body = self.anthropic_body() if speaks_anthropic(path) else self.body()
        return JSONResponse(body, self.status, headers)
