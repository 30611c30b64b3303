"""Reads the arguments of the Python API, which take one input or a list of them."""

import contextlib
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dovetail_engine.protocol.errors import RequestError

Prompt = str | Sequence[int] | Mapping[str, Any]
Prompts = Prompt | Sequence[Prompt]
Texts = str | Sequence[str]


def listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


def each(given: Any, count: int, noun: str) -> Sequence[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"There are {count} prompts but {len(given)} {noun}.")
    return given


def text_or_ids(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        return text_or_ids(prompt.get("prompt_token_ids") or prompt.get("prompt") or "")
    try:
        return (
            prompt.encode().decode() if isinstance(prompt, str) else [*map(operator.index, prompt)]
        )
    except (TypeError, UnicodeError):
        raise RequestError(
            f"{prompt!r:.60} is neither valid text nor token ids.", "prompt"
        ) from None


@contextlib.contextmanager
def naming(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.index = index
        error.message = f"Prompt {index}: {error.message}"
        raise
