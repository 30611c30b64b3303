"""The part of tool-call parsing that every format shares.

An answer is read one character at a time, so the result cannot depend on how tokens split it.
Text is gathered in lists, so a character costs the same however much is held back.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.protocol.outputs import ToolCallDelta

_LONGEST_OPENING = 1024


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
    """A state machine in which each state is a method that takes one character.

    This class reads the text around calls. A format's subclass reads a call itself, starting from
    `_lead`, and reports it through `_begin`, `_extend` and `_end`. If the text turns out not to be
    a call, `_give_up` passes it on as content.
    """

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str) -> None:
        self.complete = 0
        """The number of calls that have ended."""
        self.begun = 0
        """The number of calls whose name is known."""
        self._syntax, self._use, self._answer_id = syntax, use, answer_id
        self._state: Callable[[str], None] = self._text if syntax.opener else self._lead
        self._held: list[str] = []  # These characters may still turn out to be content.
        self._marker = ""  # The last of them, if they begin an opener or a closer.
        self._content: list[str] = []
        self._deltas: list[tuple[ToolCallDelta, list[str]]] = []  # Each has its arguments' parts.

    @property
    def in_call(self) -> bool:
        return self._state not in (self._text, self._lead, self._between)

    @property
    def opening(self) -> str:
        """The text of a call that has opened, from its opener on, until its name is known."""
        named = self._state in (self._text, self._between) or len(self._held) > _LONGEST_OPENING
        return "" if named else "".join(self._held)

    @property
    def done(self) -> bool:
        """Whether the only call that the request allows has ended."""
        return self.complete > 0 and not self._use.parallel and not self.in_call

    def feed(self, text: str) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """Returns the content and the call deltas that `text` adds."""
        self.read(text)
        return self.take()

    def read(self, text: str) -> None:
        for char in text:
            if not self.done:
                self._state(char)

    def take(self) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """Returns the content and the call deltas that have been read and not yet taken."""
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, tuple(delta._replace(arguments="".join(parts)) for delta, parts in deltas)

    def flush(self) -> str:
        """Returns the content that was still held back when the answer ended."""
        held, self._held = "".join(self._held), []
        return "" if self._state == self._between or (self.begun and held.isspace()) else held

    def _text(self, char: str) -> None:
        opener, alias = self._syntax.opener, self._syntax.alias
        if not self._hold_opener(char):
            self._give_up()
            if not self._hold_opener(char):
                self._content.append(char)
        elif self._marker and self._marker in (opener, alias):
            self._marker, self._state = "", self._lead

    def _hold_opener(self, char: str) -> bool:
        opener, alias = self._syntax.opener, self._syntax.alias
        return bool(opener and (self._hold(char, opener) or (alias and self._hold(char, alias))))

    def _hold(self, char: str, marker: str) -> bool:
        """Holds a character back if it continues the marker, or is whitespace before it."""
        if self._marker or not char.isspace():
            if not marker.startswith(self._marker + char):
                return False
            self._marker += char
        self._held.append(char)
        return True

    @abstractmethod
    def _lead(self, char: str) -> None:
        """Reads from an opener or a separator to the start of its call."""

    def _between(self, char: str) -> None:
        """Reads what follows a call: its closer, a separator, or else more text."""
        closer, separator = self._syntax.closer, self._syntax.separator
        if self._hold(char, closer):
            if closer and self._marker == closer:
                self._held, self._marker, self._state = [], "", self._text
        elif separator and not self._marker and char in (separator, "{"):
            self._held, self._state = [], self._lead
            if char == "{":
                self._lead(char)
        else:
            del self._held[len(self._held) - len(self._marker) :]
            again, self._marker, self._state = self._marker + char, "", self._text
            for earlier in again:
                self._state(earlier)

    def _begin(self, name: str, arguments: str) -> None:
        # The call's id derives from the answer's, so it stays the same on another replica.
        digest = hashlib.sha256(f"{self._answer_id}/{self.begun}".encode()).hexdigest()
        delta = ToolCallDelta(self.begun, "", f"call_{digest[:24]}", name)
        self._deltas.append((delta, [arguments]))
        self._held, self.begun = [], self.begun + 1

    def _extend(self, arguments: str) -> None:
        if not self._deltas:
            self._deltas.append((ToolCallDelta(self.begun - 1, ""), []))
        self._deltas[-1][1].append(arguments)

    def _end(self) -> None:
        self.complete += 1
        self._state = self._between

    def _give_up(self) -> None:
        self._content += self._held
        self._held, self._marker, self._state = [], "", self._text
