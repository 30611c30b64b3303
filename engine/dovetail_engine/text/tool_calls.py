"""The part of tool-call parsing that every format shares."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple

import regex

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.protocol.outputs import ToolCallDelta
from dovetail_engine.text.formats.xml_values import schemas_by_name, text_only_by_name
from dovetail_engine.text.parsing.cursor import WHITESPACE, Cursor, Reading
from dovetail_engine.text.parsing.dialect import Dialect
from dovetail_engine.text.parsing.loose_json import LooseJsonReader

_NAMESPACE = re.compile(r"\A(?:(?:functions?|tools?|default_api|call)[.:/])+")


def offered_name(written: str, offered: Collection[str]) -> str:
    """Takes a namespace or stray punctuation off the name of an offered tool."""
    candidates = (
        written,
        written.removeprefix("functions."),
        _NAMESPACE.sub("", written).rstrip("/:"),
    )
    return next((name for name in candidates if name in offered), written)


class CallSyntax(NamedTuple):
    """The text that stands around a format's calls."""

    opener: str = ""
    """If this is empty, calls stand at the start of the answer."""
    closer: str = ""
    separator: str = ""
    """This joins the calls that share one opener."""
    alias: str = ""
    """Another opener, which is read but never asked for."""


class ToolCallParser(ABC):
    """Splits an answer into content and calls.

    A subclass reports a call through `_begin`, `_extend` and `_end`. Once a call has ended, its
    arguments are a JSON object. `exact` says that a grammar holds the answer to the format.
    """

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str, exact: bool) -> None:
        self.begun = 0
        """The number of calls whose name is known."""
        self.complete = 0
        """The number of calls that have ended."""
        self.first_index = 0
        """The number of calls that the answer has made before this parser's."""
        self.settled = 0
        """The number of characters that have turned out to be no part of a call."""
        self._syntax = syntax
        self._use = use
        self._answer_id = answer_id
        self._exact = exact
        self._schemas = schemas_by_name(use.tools)
        self._tool_name = ""
        self._parameters: dict[str, bool] = {}  # Whether each of the call's takes only text.
        self._content: list[str] = []
        self._deltas: list[tuple[ToolCallDelta, list[str]]] = []  # Each has its arguments' parts.

    @property
    def in_call(self) -> bool:
        return self.begun > self.complete

    @property
    def done(self) -> bool:
        """Whether the only call that the request allows has ended."""
        return self.complete > 0 and not self._use.parallel

    @property
    @abstractmethod
    def opening(self) -> str:
        """The text of a call that has opened, from its opener on, until its name is known."""

    @abstractmethod
    def read(self, text: str) -> None: ...

    @abstractmethod
    def finish(self, cut_off: bool) -> None:
        """Reads what was held back. `cut_off` says that the model did not end the answer itself."""

    def take(self) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """Returns the content and the call deltas that have been read and not yet taken."""
        content = "".join(self._content)
        deltas = self._deltas
        self._content = []
        self._deltas = []
        return content, tuple(delta._replace(arguments="".join(parts)) for delta, parts in deltas)

    def _add_content(self, text: str) -> None:
        self._content.append(text)
        self.settled += len(text)

    def _begin(self, name: str, arguments: str) -> None:
        index = self.first_index + self.begun
        # The call's id derives from the answer's, so it stays the same on another replica.
        digest = hashlib.sha256(f"{self._answer_id}/{index}".encode()).hexdigest()
        self._deltas.append((ToolCallDelta(index, "", f"call_{digest[:24]}", name), [arguments]))
        self.begun += 1
        self._tool_name = name
        self._parameters = text_only_by_name(self._schemas.get(name))

    def _extend(self, arguments: str) -> None:
        if not arguments:
            return
        if not self._deltas:
            self._deltas.append((ToolCallDelta(self.first_index + self.begun - 1, ""), []))
        self._deltas[-1][1].append(arguments)

    def _end(self) -> None:
        self.complete += 1


class ReadingCallParser(ToolCallParser):
    """A parser that is written as one generator over a cursor."""

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str, exact: bool) -> None:
        super().__init__(syntax, use, answer_id, exact)
        self._cursor = Cursor()
        self._blank: list[str] = []  # Whitespace, which is no content if a call follows it.
        self._in_code = False  # Whether the content has an open backtick or code fence.
        self._reading = self._read()

    @property
    def opening(self) -> str:
        unread = "" if self.in_call else self._cursor.unread
        return unread if unread.startswith(self._syntax.opener) else ""

    def read(self, text: str) -> None:
        if text and not self.done:
            self._cursor.add(text)
            next(self._reading, None)

    def finish(self, cut_off: bool) -> None:
        self._cursor.end(cut_off)
        next(self._reading, None)
        if not self.begun:
            self._pass_blank_on()

    @abstractmethod
    def _read(self) -> Reading[None]:
        """Reads the whole answer, or until it is `done`."""

    def _offered(self, written: str) -> str:
        return offered_name(written, self._schemas)

    def _pass_on(self, text: str) -> None:
        if words := text.rstrip():
            self._pass_blank_on()
            self._add_content(words)
            self._in_code ^= words.count("`") % 2 == 1
        self._blank.append(text[len(words) :])

    def _pass_blank_on(self) -> None:
        self._add_content("".join(self._blank))
        self._blank = []

    def _drop(self, markup: str) -> None:
        if not self.begun:
            self._pass_blank_on()
        self.settled += len(markup)

    def _begin(self, name: str, arguments: str) -> None:
        self._blank = []
        super()._begin(name, arguments)

    def _read_arguments(self, dialect: Dialect) -> Reading[bool]:
        reader = LooseJsonReader(self._cursor, self._extend, dialect, self._parameters)
        return reader.read_arguments()

    def _skip_tail(self, leftover: regex.Pattern, closer: regex.Pattern) -> Reading[None]:
        """Skips the closer of a call, and the brackets and tags that are left over before it."""
        cursor = self._cursor
        blank = yield from cursor.gather(WHITESPACE)
        while (yield from cursor.skip(leftover)):
            blank = yield from cursor.gather(WHITESPACE)
        if not (yield from cursor.skip(closer)):
            self._pass_on(blank)
