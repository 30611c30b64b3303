"""Drafters propose a sequence's next tokens. A draft changes only how soon an answer comes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class DraftToken(NamedTuple):
    token: int
    chance: float
    """The probability that it is accepted, if the draft tokens before it are."""


_LONG = 32  # A match this long is as good as any.
_PRIOR_WEIGHT = 2
_MEMORY = 0.98


class SuffixDrafter:
    """What followed the longest earlier occurrence of the sequence's end will follow again.

    Each sequence has one of its own. Tokens are kept as the characters of a string, so `str.rfind`
    does the search, with no index. Chances are learnt by length of match, from every proposal,
    whether or not it was run.
    """

    def __init__(self) -> None:
        self._text = ""
        self._end = 0
        self._length = 0
        """The match: the `_length` tokens before `_end` are also the last ones."""
        self._hits = [0.0] * (_LONG.bit_length() + 1)
        self._tries = self._hits.copy()

    def propose(self, tokens: Sequence[int], limit: int) -> Iterable[DraftToken]:
        """Up to `limit` tokens to follow these, which begin with those of the last call.

        The caller reads only those that are worth a row, and does so before its next call.
        """
        known = len(self._text)
        self._text += "".join(map(chr, tokens[known:]))
        for position in range(known, len(tokens)):
            if not (self._length and self._follow(tokens[position])):
                self._search()
                break
        if not self._length:
            return []
        # A match that overlaps the end is a cycle, which goes on.
        cycle = itertools.cycle(tokens[self._end : self._end + limit])
        return map(DraftToken, cycle, map(self._chance, range(self._length, self._length + limit)))

    def _follow(self, token: int) -> bool:
        hit = self._text[self._end] == chr(token)
        kind = self._length.bit_length()
        self._hits[kind] = self._hits[kind] * _MEMORY + hit
        self._tries[kind] = self._tries[kind] * _MEMORY + 1
        self._end = self._end + 1
        self._length = min(self._length + 1, _LONG)
        return hit

    def _search(self) -> None:
        """Find the latest of the longest matches."""
        text = self._text
        self._length = 0
        before = len(text) - 1
        while self._length < _LONG:
            start = text.rfind(text[-self._length - 1 :], 0, before)
            if start < 0:
                return
            self._length += 1
            self._end = before = start + self._length

    def _chance(self, length: int) -> float:
        length = min(length, _LONG)
        kind = length.bit_length()
        prior = length / (length + 3)
        return (self._hits[kind] + _PRIOR_WEIGHT * prior) / (self._tries[kind] + _PRIOR_WEIGHT)
