"""Reads the arguments of the Python API, which take one input or a list of them."""

import contextlib
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.text.chat import Chat

Prompt = str | Sequence[int] | Mapping[str, Any]
Prompts = Prompt | Sequence[Prompt]
Texts = str | Sequence[str]
Messages = Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]]
Params = SamplingParams | Sequence[SamplingParams] | None
Lora = str | Sequence[str | None] | None

_CHAT_FIELDS = {
    "chat_template_kwargs" if name == "variables" else name: name for name in Chat._fields
}
"""The field of `Chat` for each key that a prompt with `messages` can have."""


def listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


def each(argument: Any, count: int, noun: str) -> Sequence[Any]:
    if isinstance(argument, str) or not isinstance(argument, Sequence):
        return [argument] * count
    if len(argument) != count:
        raise RequestError(f"There are {count} prompts but {len(argument)} {noun}.")
    return argument


def sampling_params(argument: object) -> SamplingParams:
    if not isinstance(params := argument or SamplingParams(), SamplingParams):
        raise RequestError(f"{argument!r:.60} is not a SamplingParams.", "sampling_params")
    return params


def chat_prompts(messages: Messages, **options: Any) -> list[Prompt]:
    """A prompt for one conversation, or for each of several."""
    batch = messages if messages and isinstance(messages[0], list | tuple) else [messages]
    return [{"messages": conversation, **options} for conversation in batch]


def as_chat(prompt: Any) -> Chat | None:
    """The chat of a prompt that has `messages`."""
    if not (isinstance(prompt, Mapping) and "messages" in prompt):
        return None
    if unknown := prompt.keys() - _CHAT_FIELDS:
        raise RequestError(f"A chat has no key {min(map(str, unknown))}.", "prompt")
    fields = {_CHAT_FIELDS[key]: value for key, value in prompt.items() if value is not None}
    return Chat((), {})._replace(**fields)


def text_or_ids(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        if prompt.get("multi_modal_data"):
            problem = "is not supported. Put each image in a chat's message, as a part."
            raise RequestError.for_field("multi_modal_data", problem)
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
