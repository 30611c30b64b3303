"""The failures that a user can mend. Each message names its cause."""

OUT_OF_DEVICE_MEMORY = (
    "The GPU ran out of memory. Lower gpu_memory_utilization, kv_cache_gb, max_batch_tokens or "
    "max_batch_size, or stop what else is using the card."
)


class ModelError(Exception):
    """A model cannot be served as asked."""


class RequestError(ValueError):
    """A request cannot be honoured. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.message, self.param, self.code = message, param, code

    def __str__(self) -> str:
        return self.message


def context_too_long(limit: int, count: int | str) -> RequestError:
    # Agents look for these words and this code before they shorten their history.
    return RequestError(
        f"This model's maximum context length is {limit} tokens. However, your prompt has {count} "
        "tokens, and the answer needs at least one more. Please shorten the prompt.",
        "prompt",
        "context_length_exceeded",
    )
