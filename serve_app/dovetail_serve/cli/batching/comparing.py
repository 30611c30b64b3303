"""Finds where a recorded answer differs from the one that the model gives."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from dovetail_serve.cli.batching.clients import BatchClient
from dovetail_serve.cli.batching.lines import Json

_BODY = "response.body."
_RANDOM_ID = re.compile(
    r"response\.request_id|response\.body\.(id|request_id"
    r"|choices\[\d+]\.message\.tool_calls\[\d+]\.id"
    r"|(output|content)\[\d+]\.(id|call_id|signature))"
)
"""The paths of the ids that are new in every reply. Only their form can be checked."""
_TIME = re.compile(r"response\.body\.(created|created_at)")
_NOTHING = object()


def _first_difference(recorded: list[Any], true: list[Any]) -> tuple[int, Any, Any] | None:
    pairs = enumerate(itertools.zip_longest(recorded, true, fillvalue="nothing"))
    return next(((place, a, b) for place, (a, b) in pairs if a != b), None)


def _texts(choice: Json) -> dict[str, str]:
    """The strings that a choice, or one delta of it, holds."""
    message = choice.get("message") or choice.get("delta") or choice
    texts = {name: message.get(name) or "" for name in ("reasoning", "content", "text")}
    for number, call in enumerate(message.get("tool_calls") or ()):
        for name, text in call["function"].items():
            texts[f"tool_calls[{call.get('index', number)}].{name}"] = text
    return {name: text for name, text in texts.items() if text}


async def _changed_word(
    client: BatchClient, path: str, body: Json, index: int, recorded: Json
) -> str:
    """Stream the answer, to see which token's text is not the recorded one."""
    unread = _texts(recorded)
    tokens = 0
    found = None
    async for event in client.stream(path, body | {"stream": True}):
        for delta in (each for each in event.get("choices", ()) if each["index"] == index):
            for name, text in _texts(delta).items():
                rest = unread.get(name, "")
                written = rest[: len(text)]
                unread[name] = rest[len(text) :]
                if written != text and not found:
                    found = (
                        f"token {tokens} reads {text!r}, but the recorded {name} has {written!r}"
                    )
            tokens += len(delta.get("token_ids") or ())
    return found or f"the recorded text goes on after its last token, {tokens - 1}"


async def token_difference(
    client: BatchClient, path: str, body: Json, recorded: Json, true: Json
) -> str | None:
    """Name the first token of two replies' choices that differs. `body` gave the true one."""
    for index, (choice, true_choice) in enumerate(
        zip(recorded["choices"], true["choices"], strict=True)
    ):
        for name, noun in [("prompt_token_ids", "prompt token"), ("token_ids", "token")]:
            if found := _first_difference(choice.get(name, []), true_choice.get(name, [])):
                place, written, expected = found
                cause = f"{noun} {place} is recorded as {written}, but the model gives {expected}"
                return f"in choice {index}, {cause}"
        if _texts(choice) != _texts(true_choice):
            return f"in choice {index}, {await _changed_word(client, path, body, index, choice)}"
    return None


def _form_of_id(value: str) -> str:
    return re.sub(r"[0-9a-f]+$", lambda digits: "0" * len(digits[0]), value)


def _agree(path: str, recorded: Any, true: Any) -> bool:
    if _RANDOM_ID.fullmatch(path) and isinstance(recorded, str) and isinstance(true, str):
        return _form_of_id(recorded) == _form_of_id(true)
    if _TIME.fullmatch(path):
        return type(recorded) is int
    return recorded == true and isinstance(recorded, bool) == isinstance(true, bool)


def _differences(path: str, recorded: Any, true: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(recorded, dict) and isinstance(true, dict):
        for name in true | recorded:
            inner = f"{path}.{name}" if path else name
            yield from _differences(inner, recorded.get(name, _NOTHING), true.get(name, _NOTHING))
    elif isinstance(recorded, list) and isinstance(true, list):
        for place, pair in enumerate(itertools.zip_longest(recorded, true, fillvalue=_NOTHING)):
            yield from _differences(f"{path}[{place}]", *pair)
    elif not _agree(path, recorded, true):
        yield path, recorded, true


def _shown(value: Any) -> str:
    return "nothing" if value is _NOTHING else f"{json.dumps(value):.100}"


def _take_cached_tokens(recorded: Json, true: Json) -> None:
    """Copy the recorded count of cached tokens if it is a possible one, since caches differ."""
    match recorded, true:
        case {"cache_read_input_tokens": int(cached)}, {"cache_read_input_tokens": int()}:
            prompt = true["input_tokens"] + true["cache_read_input_tokens"]
            if 0 <= cached <= prompt:
                true["cache_read_input_tokens"] = cached
                true["input_tokens"] = prompt - cached
    for total in ("prompt_tokens", "input_tokens"):
        details = f"{total}_details"
        match recorded.get(details), true.get(details):
            case {"cached_tokens": int(cached)}, {} if 0 <= cached <= true[total]:
                true[details]["cached_tokens"] = cached


def field_difference(recorded: Json, true: Json) -> str | None:
    """Name the first field in which two results differ. This may change `true`."""
    response = recorded["response"]
    if response.get("request_id") != response["body"].get("id"):
        return "its request_id is not the id of its body"
    _take_cached_tokens(response["body"].get("usage", {}), true["response"]["body"]["usage"])
    for path, written, expected in _differences("", recorded, true):
        name = path.removeprefix(_BODY)
        return f"its {name:.200} is recorded as {_shown(written)}, but should be {_shown(expected)}"
    return None
