"""Reads what follows the first thought, where a model may begin to think again."""

from abc import ABC, abstractmethod
from typing import Protocol

import regex

from dovetail_engine.text.parsing.cursor import (
    END,
    WHITESPACE,
    Cursor,
    Reading,
    any_of,
    run_without,
)

_NEWLINES = regex.compile(r"\n*")
_BEFORE_A_MENTION = " \t\"'(“‘"


class AnswerParts(Protocol):
    """Takes the parts of an answer, in the order in which they were written."""

    @property
    def in_call(self) -> bool:
        """Whether the answer so far ends inside a call, whose arguments may spell any marker."""

    def add_answer(self, text: str) -> None: ...

    def add_reasoning(self, text: str) -> None: ...

    def open_thought(self) -> None: ...

    def close_thought(self) -> None: ...

    def add_unmade_call(self, name: str, arguments: str) -> None:
        """Takes a call that the request does not allow."""


class AnswerReader(ABC):
    """Splits the text after the first thought into more reasoning and the answer."""

    def __init__(self, parts: AnswerParts) -> None:
        self.thinking = False
        self._parts = parts
        self._cursor = Cursor()
        self._reading = self._read()

    @property
    def call_opening(self) -> str:
        """The text so far of a call's header, if this reader is the one that holds it back."""
        return ""

    def feed(self, text: str) -> None:
        self._cursor.add(text)
        next(self._reading, None)

    def finish(self, cut_off: bool) -> None:
        self._cursor.end(cut_off)
        next(self._reading, None)

    @abstractmethod
    def _read(self) -> Reading[None]: ...


class LaterThoughts(AnswerReader):
    """Finds further thoughts between two markers, and drops a closer that closes nothing.

    If the markers are `words`, an answer may also talk about them, in a sentence or in code.
    """

    def __init__(self, parts: AnswerParts, opener: str, closer: str, words: bool) -> None:
        super().__init__(parts)
        self._opener = opener
        self._words = words
        self._marker = regex.compile(any_of([opener, closer]))
        self._closer = regex.compile(rf"\n?{regex.escape(closer)}")
        self._text = run_without(opener[0] + closer[0])
        self._thought_text = run_without("\n" + closer[0])
        self._last_char = ""
        self._in_code = False
        self._mentioned = False

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        blank = yield from cursor.gather(WHITESPACE)
        while marker := (yield from cursor.skip(self._marker)):
            if marker == self._opener:
                yield from self._read_thought()
            yield from cursor.gather(WHITESPACE)
            blank = ""
        self._add_answer(blank)
        while found := (yield from cursor.stream_until(self._marker, self._text, self._add_answer)):
            marker = cursor.take(len(found[0]))
            if self._parts.in_call or self._is_mention(marker):
                self._add_answer(marker)
            elif marker == self._opener and self._words and self._last_char != "\n":
                yield from self._read_possible_thought()
            elif marker == self._opener:
                yield from self._read_thought()

    def _add_answer(self, text: str) -> None:
        self._last_char = text[-1:] or self._last_char
        self._in_code ^= text.count("`") % 2 == 1
        self._parts.add_answer(text)

    def _is_mention(self, marker: str) -> bool:
        closes_a_mention = self._mentioned and marker != self._opener
        in_sentence = self._last_char in _BEFORE_A_MENTION
        self._mentioned = self._words and (self._in_code or in_sentence or closes_a_mention)
        return self._mentioned

    def _read_possible_thought(self) -> Reading[None]:
        """An opener in the middle of a line begins a thought only if a closer follows."""
        held_back: list[str] = []
        if (
            yield from self._cursor.stream_until(self._closer, self._thought_text, held_back.append)
        ):
            yield from self._cursor.skip(self._closer)
            self._parts.add_reasoning("".join(held_back).lstrip("\n"))
        else:
            self._add_answer(self._opener + "".join(held_back))

    def _read_thought(self) -> Reading[None]:
        cursor = self._cursor
        parts = self._parts
        self.thinking = True
        parts.open_thought()
        yield from cursor.gather(_NEWLINES)
        yield from cursor.stream_until(self._closer, self._thought_text, parts.add_reasoning)
        if (yield from cursor.peek()) != END:
            yield from cursor.skip(self._closer)
            parts.close_thought()
            self.thinking = False
