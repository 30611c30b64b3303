"""Tokenises only as much of a text as can be used, from either end.

A tokenizer takes hundreds of bytes of memory for each character, so a text of megabytes must never
reach it whole.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import tokenizers

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.pooling import Side

_MARGIN = 128
"""The tokens this close to a cut are not used, since a word that is cut has other tokens."""
_USUAL_TOKEN = 5
_SPARSEST_TOKEN = 64
"""These two are in characters. They set how much is read first, and how much at most."""
_BATCH = 1 << 18
"""The characters that are tokenised in one call, unless a single text needs more."""

Cuttable = TypeVar("Cuttable", str, list[int])


def keep(items: Cuttable, count: int, side: Side) -> Cuttable:
    """What is left when all but `count` items are cut from `side`."""
    return items[:count] if side == "right" else items[max(len(items) - count, 0) :]


class Excerpt(NamedTuple):
    text: str
    """The part of the text that was read."""
    ids: list[int]
    """Its tokens, as far as they were asked for."""
    length: int
    """How many tokens that part has."""
    whole: bool


class Reader:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._offsets = functools.lru_cache(2)(self._find_offsets)  # A query, for each document.

    def read(self, text: str, count: int, side: Side) -> Excerpt:
        return next(self.read_each([text], count, side))

    def read_each(self, texts: Iterable[str], count: int, side: Side) -> Iterator[Excerpt]:
        """Gives the `count` tokens that are left of each text when it is cut from `side`."""
        size = _USUAL_TOKEN * (count + _MARGIN)
        for batch in _batches(texts, size):
            first_tries = self._encode([keep(text, size, side) for text in batch])
            for text, ids in zip(batch, first_tries, strict=True):
                yield self._read_on(text, size, ids, count, side)

    def shorten(self, excerpt: Excerpt, count: int, side: Side) -> str:
        """The text of at most `count` of an excerpt's tokens. No character is split."""
        if excerpt.length <= count:
            return excerpt.text
        if count == 0:
            return ""
        offsets = self._offsets(excerpt.text)
        if side == "right":
            return excerpt.text[: min(offsets[count - 1][1], offsets[count][0])]
        return excerpt.text[max(offsets[-count][0], offsets[-count - 1][1]) :]

    def _read_on(self, text: str, size: int, ids: list[int], count: int, side: Side) -> Excerpt:
        """`ids` are the tokens of the `size` characters that have been read."""
        limit = max(_BATCH, _SPARSEST_TOKEN * (count + _MARGIN))
        while size < len(text) and len(ids) < count + _MARGIN:
            if size >= limit:
                raise RequestError.for_field(
                    "prompt",
                    f"is too long to read: {size} of its characters make only {len(ids)} tokens. "
                    "Take out its long runs of spaces, or of characters with no space.",
                    "context_length_exceeded",
                )
            size = min(2 * size, limit)
            (ids,) = self._encode([keep(text, size, side)])
        return Excerpt(keep(text, size, side), keep(ids, count, side), len(ids), size >= len(text))

    def _find_offsets(self, text: str) -> list[tuple[int, int]]:
        return self._backend.encode_batch([text], add_special_tokens=False)[0].offsets

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def _batches(texts: Iterable[str], size: int) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += min(len(text), size)
        if characters >= _BATCH:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
