"""Converts the many shapes of message that clients send into the one that templates read."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.image_tags import PART_BREAK, ImageTag

Message = dict[str, Any]

UNREADABLE_PART_NOTE = "[Part of this result is not text, and was left out.]"
"""Stands for a part of a tool's result that the model cannot take. A client keeps such a result in
its history, so refusing it would fail every later turn."""

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def _refuse(where: str, problem: str) -> RequestError:
    return RequestError.for_field(where, f"{problem}.")


def _text(content: object, where: str, from_tool: bool) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _refuse(where, "must be a string or a list of parts")
    texts: list[str | ImageTag] = []
    for number, part in enumerate(content):
        if isinstance(part, ImageTag):
            texts.append(part)
            continue
        kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
        if from_tool and isinstance(kind, str) and kind not in _TEXT_PARTS:
            texts.append(UNREADABLE_PART_NOTE)
            continue
        if not isinstance(kind, str) or kind not in _TEXT_PARTS:
            raise _refuse(f"{where}[{number}]", f"is {kind!r:.40}, which is not supported")
        text = part.get(_TEXT_PARTS[kind]) if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise _refuse(f"{where}[{number}].text", "must be a string")
        texts.append(text)
    separator = PART_BREAK if any(isinstance(text, ImageTag) for text in texts) else "\n"
    runs = itertools.groupby(texts, lambda text: isinstance(text, ImageTag))
    return "".join(("" if are_tags else separator).join(map(str, run)) for are_tags, run in runs)


def _tool_call(call: object, where: str) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _refuse(f"{where}.function", "must be an object with a name")
    assert isinstance(call, Mapping)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            arguments = function["arguments"]  # A call that was cut off stays as it was written.
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _message(raw_message: object, where: str) -> Message:
    if not isinstance(raw_message, Mapping):
        raise _refuse(where, "must be an object")
    role = _ROLES.get(str(raw_message.get("role")))
    if role is None:
        raise _refuse(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    for field in ("audio", "function_call"):
        if raw_message.get(field) is not None:
            raise _refuse(f"{where}.{field}", "is not supported")
    content = raw_message.get("content")
    if content is None and role == "assistant":
        content = ""
    text = _text(content, f"{where}.content", from_tool=role == "tool")
    message: Message = {"role": role, "content": text}
    message |= {
        k: raw_message[k] for k in ("name", "tool_call_id") if isinstance(raw_message.get(k), str)
    }
    if role == "assistant":
        thought = raw_message.get("reasoning") or raw_message.get("reasoning_content")
        if isinstance(thought, str):
            message |= {"reasoning": thought, "reasoning_content": thought}
        if calls := raw_message.get("tool_calls"):
            if not isinstance(calls, list):
                raise _refuse(f"{where}.tool_calls", "must be a list")
            message["tool_calls"] = [
                _tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)
            ]
    return message


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def with_short_ids(message: Message) -> Message:
    """Some templates refuse a call's id unless it is nine letters or digits."""
    if "tool_calls" in message:
        calls = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
    return message


def with_parts_as_content(message: Message) -> Message:
    """Some templates take only a list of parts."""
    content = message["content"]
    if not isinstance(content, str):
        return message
    return message | {"content": [{"type": "text", "text": content}]}


def normalise(messages: Sequence[object]) -> list[Message]:
    if not messages:
        raise _refuse("messages", "must hold at least one message")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
