"""A position in a text that is still arriving."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

import regex

_T = TypeVar("_T")

Reading: TypeAlias = Generator[None, None, _T]
"""Yields whenever it needs more text, and returns what it has read."""

END = "\ud800"
"""Stands after the last character. No decoded text holds a lone surrogate."""
GAP = r"\s{0,64}"
"""Whitespace in a pattern that looks ahead, which must have a bounded length."""


def any_of(texts: Iterable[str]) -> str:
    """Returns the source of a pattern for one of these texts."""
    return f"(?:{'|'.join(map(regex.escape, texts))})"


def run_without(chars: str) -> regex.Pattern:
    """Returns a pattern for `Cursor.stream`, which stops at these characters."""
    return regex.compile(f"[^{regex.escape(chars)}{END}]*")


WHITESPACE = regex.compile(r"\s*")


class Cursor:
    """Only text that is being looked ahead at stays here, so a token's cost is bounded."""

    def __init__(self) -> None:
        self.cut_off = False
        """Whether a limit or a stop string ended the text, and not the model."""
        self._text = ""
        self._at = 0
        self._ended = False

    @property
    def unread(self) -> str:
        return self._text[self._at :].removesuffix(END)

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self, cut_off: bool) -> None:
        """From now on, no reading waits."""
        self.add(END)
        self._ended = True
        self.cut_off = cut_off

    def take(self, length: int) -> str:
        """Moves past characters that have been seen, but never past `END`."""
        text = self._text[self._at : self._at + length].removesuffix(END)
        self._at += len(text)
        return text

    def put_back(self, text: str) -> None:
        self._text = text + self._text[self._at :]
        self._at = 0

    def peek(self) -> Reading[str]:
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def match(self, pattern: regex.Pattern) -> Reading[regex.Match | None]:
        """Looks ahead, for as long as the text may yet match.

        The first match counts, so more text must not be able to change what is used of it.
        """
        while True:
            # By default a match gives up the GIL, which the step thread would then wait for.
            found = pattern.match(self._text, self._at, partial=not self._ended, concurrent=False)
            if not (found and found.partial):
                return found
            yield

    def skip(self, pattern: regex.Pattern) -> Reading[str]:
        """Takes what the pattern matches here, if anything."""
        found = yield from self.match(pattern)
        return self.take(len(found[0])) if found else ""

    def stream(self, run: regex.Pattern, sink: Callable[[str], object]) -> Reading[str]:
        """Passes on a run of one class of characters, and returns the character after it."""
        while True:
            if text := run.match(self._text, self._at, concurrent=False)[0]:
                self._at += len(text)
                sink(text)
            if self._at < len(self._text):
                return self._text[self._at]
            yield

    def gather(self, run: regex.Pattern) -> Reading[str]:
        """Takes a whole run of one class of characters."""
        parts: list[str] = []
        yield from self.stream(run, parts.append)
        return "".join(parts)

    def stream_until(
        self, pattern: regex.Pattern, run: regex.Pattern, sink: Callable[[str], object]
    ) -> Reading[regex.Match | None]:
        """Passes on the text up to the next match or the end. No match starts inside a `run`."""
        while (yield from self.stream(run, sink)) != END:
            if found := (yield from self.match(pattern)):
                return found
            sink(self.take(1))
        return None
