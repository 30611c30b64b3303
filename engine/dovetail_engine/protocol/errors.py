"""The failures that a user can mend. Each message names its cause."""

from typing import Any

OUT_OF_DEVICE_MEMORY = (
    "The GPU ran out of memory. Lower gpu_memory_utilization, kv_cache_gb, max_batch_tokens or "
    "max_batch_size, or stop what else is using the GPU."
)

NO_TOWER_WEIGHTS = (
    "This model reads only text, because its checkpoint has no weights for a vision tower."
)

GRAMMAR_BUSY = "grammar_busy"
"""The code of a `RequestError` that is no fault of the request, which may be sent again."""


PAUSED = "paused"
"""The code of a `RequestError` for a request that came while a trainer had paused the server."""


class ModelError(Exception):
    """A model cannot be served as asked."""


class RequestError(ValueError):
    """A request cannot be honoured. `param` names the field at fault."""

    index: int | None = None
    """In the Python API, the place of the prompt at fault."""
    _problem: str | None = None
    """The rest of a message that begins with `param`."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.message = message
        self.param = param
        self.code = code

    def __str__(self) -> str:
        return self.message

    @staticmethod
    def for_field(param: str, problem: str, code: str | None = None) -> "RequestError":
        """Make an error whose message is the field's path and then `problem`."""
        error = RequestError(f"{param} {problem}", param, code)
        error._problem = problem
        return error

    def with_param(self, param: str) -> "RequestError":
        """Give the same error for a protocol that has another name for the field."""
        if self._problem is None:
            return RequestError(self.message, param, self.code)
        return RequestError.for_field(param, self._problem, self.code)


class ContextLengthError(RequestError):
    """A prompt leaves no room for an answer in a context window of `limit` tokens.

    If `exact` is false, the prompt was too long to count, and `prompt_tokens` is a lower bound.
    """

    def __init__(self, limit: int, prompt_tokens: int, exact: bool = True) -> None:
        count = prompt_tokens if exact else f"at least {prompt_tokens}"
        # Agents look for these words and this code before they shorten their history.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your prompt has "
            f"{count} tokens, and the answer needs at least one more. Please shorten the prompt.",
            "prompt",
            "context_length_exceeded",
        )
        self.limit = limit
        self.prompt_tokens = prompt_tokens
        self.exact = exact

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.limit, self.prompt_tokens, self.exact), vars(self)
