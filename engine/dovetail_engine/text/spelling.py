"""Finds the tokens that spell a marker, and those that would complete one."""

import bisect
import functools
from collections.abc import Iterator

import numpy as np

from dovetail_engine.text.vocabulary import Vocabulary


class Speller:
    """Reads the whole vocabulary at first use, so the step thread must not be the first user."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.spell = functools.cache(self._spell)
        self.completers = functools.cache(self._completers)

    @functools.cached_property
    def _tokens(self) -> list[bytes]:
        return [self._vocabulary.bytes_of(token) for token in range(self._vocabulary.size)]

    @functools.cached_property
    def newlines(self) -> list[int]:
        """The tokens that consist only of newlines."""
        return [token for token, data in enumerate(self._tokens) if set(data) == {ord("\n")}]

    @functools.cached_property
    def _sorted(self) -> list[int]:
        return sorted(range(len(self._tokens)), key=self._tokens.__getitem__)

    def warm_up(self) -> None:
        _ = self.newlines, self._sorted

    def starters(self, data: bytes) -> Iterator[int]:
        """Yields the tokens that spell a beginning of `data`, or all of it and then more."""
        tokens = self._tokens
        ranked = self._sorted
        for size in range(1, len(data) + 1):
            prefix = data[:size]
            first = bisect.bisect_left(ranked, prefix, key=tokens.__getitem__)
            if first == len(ranked) or not tokens[ranked[first]].startswith(prefix):
                return
            for rank in range(first, len(ranked)):
                piece = tokens[ranked[rank]]
                if not (piece == prefix or piece.startswith(data)):
                    break
                yield ranked[rank]

    def _spell(self, text: str) -> tuple[int, ...]:
        """Spells a text by always taking the longest token, and puts no space before it."""
        data = text.encode()
        spelled = []
        ids = {piece: token for token, piece in enumerate(self._tokens) if piece and piece in data}
        while data:
            longest = max((piece for piece in ids if data.startswith(piece)), key=len)
            spelled.append(ids[longest])
            data = data[len(longest) :]
        return tuple(spelled)

    def _completers(self, marker: str) -> list[np.ndarray]:
        """Entry n holds the tokens that finish the marker once n of its characters are written."""
        data = marker.encode()
        near = [(token, piece) for token, piece in enumerate(self._tokens) if data[-1:] in piece]
        whole = [token for token, piece in near if data in piece]
        rests = (
            [t for t, piece in near if piece.startswith(data[n:])] for n in range(1, len(data))
        )
        return [np.array(ids, np.int32) for ids in (whole, *rests)]
