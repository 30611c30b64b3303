"""Finds the tokens that spell a marker, and those that would complete one."""

import functools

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

    def _spell(self, text: str) -> tuple[int, ...]:
        """Spells a text by always taking the longest token, and puts no space before it."""
        data, spelled = text.encode(), []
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
