"""Gets the text beside a call through a template that would drop it.

The text travels in the call's name, between secret marks. After rendering it is moved to where the
model wrote it, which is just before the call's opener.
"""

import re
import secrets
from collections.abc import Callable

from dovetail_engine.text.messages import Message

_MARK = secrets.token_hex(8)
_CARRIED = re.compile(f"{_MARK}([0-9a-f]*)z")
_TAG_BYTES = 8  # A template may write a name again with its result, and the tag tells that.


def carry_text(message: Message) -> Message:
    if not (message["content"] and "tool_calls" in message):
        return message
    first, *others = message["tool_calls"]
    tag = secrets.token_hex(_TAG_BYTES)
    text = message["content"].encode().hex()
    name = f"{_MARK}{tag}{text}z{first['function']['name']}"
    first = first | {"function": first["function"] | {"name": name}}
    return message | {"content": "", "tool_calls": [first, *others]}


def place_text(rendered: str, text_before_call: Callable[[str, str], str | None]) -> str:
    parts = _CARRIED.split(rendered)
    placed = []
    seen: set[str] = set()
    for before, carried in zip(parts[::2], parts[1::2], strict=False):
        if carried not in seen:
            before = (
                text_before_call(before, bytes.fromhex(carried)[_TAG_BYTES:].decode()) or before
            )
        placed.append(before)
        seen.add(carried)
    return "".join([*placed, parts[-1]])
