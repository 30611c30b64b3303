"""The part of tool-call parsing that every format shares.

An answer is read one character at a time, so the result cannot depend on how tokens split it.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.protocol.outputs import ToolCallDelta


class CallSyntax(NamedTuple):
    """The text that stands around a format's calls."""

    opener: str = ""
    """If this is empty, calls stand at the start of the answer."""
    closer: str = ""
    separator: str = ""
    """This joins the calls that share one opener."""


class ToolCallParser(ABC):
    """A state machine in which each state is a method that takes one character.

    This class reads the text around calls. A format's subclass reads a call itself, starting from
    `_lead`, and reports it through `_begin`, `_extend` and `_end`. If the text turns out not to be
    a call, `_give_up` passes it on as content.
    """

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str) -> None:
        self.complete = 0
        """The number of calls that have ended."""
        self._syntax, self._use, self._answer_id = syntax, use, answer_id
        self._state: Callable[[str], None] = self._text if syntax.opener else self._lead
        self._held = ""  # This text may still turn out to be content.
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        self._begun = 0

    @property
    def in_call(self) -> bool:
        return self._state not in (self._text, self._lead, self._between)

    @property
    def done(self) -> bool:
        """Whether the only call that the request allows has ended."""
        return self.complete > 0 and not self._use.parallel and not self.in_call

    def feed(self, text: str) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """Returns the content and the call deltas that `text` adds."""
        for char in text:
            if not self.done:
                self._state(char)
        found = self._content, tuple(self._deltas)
        self._content, self._deltas = "", []
        return found

    def flush(self) -> str:
        """Returns the content that was still held back when the answer ended."""
        held, self._held = self._held, ""
        return "" if self._state == self._between or (self._begun and held.isspace()) else held

    def _text(self, char: str) -> None:
        self._held += char
        opener, candidate = self._syntax.opener, self._held.lstrip()
        if opener and candidate == opener:
            self._state = self._lead
        elif not (opener and opener.startswith(candidate)):
            # Whitespace is held too, because it belongs to the call if one follows.
            keep = opener[:1] == char or (opener and char.isspace())
            sent = self._held[:-1].rstrip() if keep else self._held
            self._content, self._held = self._content + sent, self._held[len(sent) :]

    @abstractmethod
    def _lead(self, char: str) -> None:
        """Reads from an opener or a separator to the start of its call."""

    def _between(self, char: str) -> None:
        """Reads what follows a call: its closer, a separator, or else more text."""
        self._held += char
        seen = self._held.lstrip()
        if seen and seen == self._syntax.closer:
            self._held, self._state = "", self._text
        elif self._syntax.separator and seen in (self._syntax.separator, "{"):
            self._held, self._state = "", self._lead
            if seen == "{":
                self._lead(char)
        elif not self._syntax.closer.startswith(seen):
            again, self._held, self._state = self._held, "", self._text
            for earlier in again:
                self._state(earlier)

    def _begin(self, name: str, arguments: str) -> None:
        # The call's id derives from the answer's, so it stays the same on another replica.
        digest = hashlib.sha256(f"{self._answer_id}/{self._begun}".encode()).hexdigest()
        self._deltas.append(ToolCallDelta(self._begun, arguments, f"call_{digest[:24]}", name))
        self._held, self._begun = "", self._begun + 1

    def _extend(self, arguments: str) -> None:
        last = self._deltas.pop() if self._deltas else ToolCallDelta(self._begun - 1, "")
        self._deltas.append(last._replace(arguments=last.arguments + arguments))

    def _end(self) -> None:
        self.complete += 1
        self._state = self._between

    def _give_up(self) -> None:
        self._content, self._held, self._state = self._content + self._held, "", self._text
