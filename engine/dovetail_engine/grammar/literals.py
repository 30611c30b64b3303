"""The literal texts of a grammar, and whether the model's tokenizer can spell them.

llguidance spells a forced text by tokenising it. That gives other bytes if the tokenizer normalises
the text, as Qwen's does, or finds a special token in it. Such a grammar must run without forcing.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from dovetail_engine.grammar.schemas import SchemaDocument

_REGEX_PIECE = re.compile(
    r"""
    \\[xuU]\{(?P<braced>[0-9a-fA-F]+)\}
    | \\(?P<fixed>x[0-9a-fA-F]{2} | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8})
    | \[\^?\]?(?:\\.|[^\]\\])*\]?  # A class forces none of its members.
    | \\?(?P<plain>.)
    """,
    re.VERBOSE | re.DOTALL,
)


def _regex_character(piece: re.Match[str]) -> str:
    if digits := piece["braced"] or (piece["fixed"] or "")[1:]:
        code = int(digits, 16)
        return chr(code) if code <= sys.maxunicode else ""
    return piece["plain"] or " "


def in_regex(pattern: str) -> str:
    """Returns the pattern with its escapes read and its classes left out."""
    return _REGEX_PIECE.sub(_regex_character, pattern)


def in_schema(document: SchemaDocument) -> Iterator[str]:
    """Yields the constants, property names and patterns, as JSON spells them."""
    for node in document.nodes:
        values = [node.get("const")]
        for key in ("enum", "properties", "required"):
            if isinstance(node.get(key), dict | list):
                values += node[key]
        patterns = [node.get("pattern")]
        if isinstance(node.get("patternProperties"), dict):
            patterns += node["patternProperties"]
        values += [in_regex(pattern) for pattern in patterns if isinstance(pattern, str)]
        yield from (json.dumps(value, ensure_ascii=False) for value in values)


class LiteralChecker:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is an `LLTokenizer`."""
        self._tokenizer = tokenizer
        self._known_bytes = frozenset(tokenizer.decode_bytes(list(range(tokenizer.vocab_size))))

    def unwritable(self, text: str) -> str | None:
        """Returns a character of the text that needs a byte which is in no token."""
        for character in dict.fromkeys(text):
            if not self._known_bytes.issuperset(character.encode(errors="ignore")):
                return character
        return None

    def can_force(self, text: str) -> bool:
        data = text.encode(errors="ignore")
        tokens = self._tokenizer.tokenize_bytes(data)
        if any(map(self._tokenizer.is_special_token, tokens)):
            return False
        return bool(self._tokenizer.decode_bytes(tokens) == data)
