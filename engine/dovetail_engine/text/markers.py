"""Keeps the spelling of a marker as text when it comes from a user or a tool.

Such spellings are hidden behind secret names while the template renders. Then the two swap: the
template's own markers take the secret names, which a copy of the tokenizer knows as its markers,
and the hidden spellings come back as ordinary text. One pass tokenises the result, so text merges
with its neighbours just as it would anywhere else.
"""

import functools
import itertools
import json
import os
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers

from dovetail_engine.text.formats.registry import is_reserved
from dovetail_engine.text.tokenizer import Tokenizer, encode_with

_TURN_MARKER = re.compile(r"<[|｜].+[|｜]>")  # DeepSeek's bars are full-width.


def _is_marker(added: tokenizers.AddedToken) -> bool:
    """Several tokenizers do not flag their markers as special, so the spelling counts too."""
    return bool(
        added.special or _TURN_MARKER.fullmatch(added.content) or is_reserved(added.content)
    )


def _any_of(spellings: Iterable[str]) -> str:
    """Returns a pattern for the longest of the spellings, as a tree of their common prefixes.

    A flat list would be tried in full at every bracket of a text, with the GIL held, and some
    tokenizers have thousands of markers.
    """
    branches = []
    for _, group in itertools.groupby(sorted(spellings, reverse=True), lambda text: text[:1]):
        texts = list(group)
        prefix = os.path.commonprefix(texts)  # noqa: RUF071
        rests = [text.removeprefix(prefix) for text in texts]
        branches.append(re.escape(prefix) + (f"(?:{_any_of(rests)})" if rests[1:] else ""))
    return "|".join(branches)


class Markers:
    def __init__(self, tokenizer: Tokenizer, others: Collection[str] = ()) -> None:
        """`others` are added tokens that count as markers, however they are flagged."""
        self._backend = tokenizer.backend
        self._ids = {
            added.content: token
            for token, added in tokenizer.added.items()
            if _is_marker(added) or added.content in others
        }
        self._secret = secrets.token_hex(8)
        self._hidden = {spelling: f"{self._secret}{t}z" for spelling, t in self._ids.items()}
        self._swapped = self._hidden | {name: text for text, name in self._hidden.items()}
        spellings = _any_of(self._ids) or "(?!)"
        self._spelling = re.compile(spellings)
        self._name = re.compile(rf"{self._secret}\d+z")
        self._either = re.compile(rf"{spellings}|{self._secret}\d+z")

    def hide(self, text: str) -> str:
        return self._spelling.sub(lambda found: self._hidden[found[0]], text)

    def hide_only(self, text: str, spellings: Iterable[str]) -> str:
        for spelling in spellings:
            text = text.replace(spelling, self._hidden.get(spelling, spelling))
        return text

    def count(self, text: str) -> int:
        return len(self._spelling.findall(text))

    def reveal(self, text: str) -> str:
        return self._name.sub(lambda found: self._swapped[found[0]], text)

    def warm_up(self) -> None:
        """Builds the second tokenizer, which holds the GIL for as long as it takes."""
        self._renamed  # noqa: B018

    def encode(self, rendered: str) -> list[int]:
        """Tokenises a rendered template, in which some spellings may be hidden."""
        if self._secret not in rendered:
            return encode_with(self._backend, rendered)
        backend, real_ids = self._renamed
        swapped = self._either.sub(lambda found: self._swapped[found[0]], rendered)
        return [real_ids.get(token, token) for token in encode_with(backend, swapped)]

    @functools.cached_property
    def _renamed(self) -> tuple[Any, dict[int, int]]:
        """The tokenizer with its markers under their secret names, and a map to the real ids."""
        state = json.loads(self._backend.to_str())
        for added in state["added_tokens"]:
            added["content"] = self._hidden.get(added["content"], added["content"])
        backend = tokenizers.Tokenizer.from_str(json.dumps(state))
        return backend, {backend.token_to_id(a["content"]): a["id"] for a in state["added_tokens"]}
