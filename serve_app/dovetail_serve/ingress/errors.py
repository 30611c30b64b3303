"""A failure that a client is told of. Each protocol turns it into its own error object."""

import logging

from dovetail_engine.protocol.errors import GRAMMAR_BUSY, PAUSED, RequestError
from dovetail_engine.protocol.lora import ADAPTER_CHANGING

log = logging.getLogger(__name__)

_STATUSES: dict[str | None, int] = {GRAMMAR_BUSY: 429, ADAPTER_CHANGING: 503, PAUSED: 503}
"""These codes are no fault of the request. Any other is a 400."""


class ApiError(Exception):
    """`status` is the HTTP status, and the other fields are those of OpenAI's error object."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Convert any exception. An unexpected one is logged, and its text is kept from clients."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            status = _STATUSES.get(error.code, 400)
            return cls(status, error.message, error.param, error.code)
        log.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The server failed unexpectedly. Its log has the cause.")


def not_loaded(cause: str) -> ApiError:
    return ApiError(503, f"This model failed to load. {cause}", "model", "no_replica")
