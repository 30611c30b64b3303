"""Writing JSON cheaply: a stream's events from templates, and a whole reply a little at a time."""

import json
import secrets
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii
from typing import Any

HOLE = secrets.token_hex(16)
"""The text that a template's event is made with. No client can know it."""

_SLICE = 4096
_LEVELS = 5
"""Whatever can be long in a reply is within this many levels of its top."""

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


class Template:
    """An event that is encoded once, with `HOLE` wherever a token's text goes."""

    def __init__(self, encoded: str) -> None:
        self._parts = encoded.split(f'"{HOLE}"')

    def fill(self, text: str) -> str:
        return encode_basestring_ascii(text).join(self._parts)


class EncodedList:
    """A list that is kept as JSON. That is smaller, and the garbage collector does not walk it."""

    def __init__(self) -> None:
        self.members = bytearray()

    def extend(self, more: list[Any]) -> int:
        """Add members, and give the number of bytes that they take."""
        text = _encode(more)[1:-1].encode()
        self.members += b"," + text if text and self.members else text
        return len(text)


def encode_in_pieces(value: Any, levels: int = _LEVELS) -> Iterator[bytes | bytearray]:
    if isinstance(value, EncodedList):
        yield b"["
        yield from (value.members[at : at + _SLICE] for at in range(0, len(value.members), _SLICE))
        yield b"]"
    elif isinstance(value, str) and len(value) > _SLICE:
        yield b'"'
        for at in range(0, len(value), _SLICE):
            yield _encode(value[at : at + _SLICE])[1:-1].encode()
        yield b'"'
    elif levels and value and isinstance(value, dict):
        for place, (key, member) in enumerate(value.items()):
            yield f"{',' if place else '{'}{_encode(key)}:".encode()
            yield from encode_in_pieces(member, levels - 1)
        yield b"}"
    elif levels and value and isinstance(value, list):
        size = 1 if isinstance(value[0], dict) else _SLICE
        for at in range(0, len(value), size):
            yield b"," if at else b"["
            if size == 1:
                yield from encode_in_pieces(value[at], levels - 1)
            else:
                yield _encode(value[at : at + size])[1:-1].encode()
        yield b"]"
    else:
        yield _encode(value).encode()
