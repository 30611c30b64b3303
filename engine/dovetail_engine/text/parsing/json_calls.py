"""Reads calls whose arguments are JSON, one character at a time.

Text is gathered in lists, so a character costs the same however much is held back.
"""

import functools
import re
from collections.abc import Callable

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.parsing.dialect import Dialect
from dovetail_engine.text.parsing.json_object import call_in
from dovetail_engine.text.parsing.json_repair import JsonRepair, repaired
from dovetail_engine.text.tool_calls import CallSyntax, ToolCallParser

_LONGEST_OPENING = 1024
_OBJECT_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_OBJECT_TAIL = re.compile(r'(?:\s*,\s*"(?:id|type|name)"\s*:\s*(?:"[^"]*"|\w+))*(?:[\s,]*\})?')
_dialect = functools.cache(Dialect)


class JsonNesting:
    """Tracks the depth of a JSON text, and ignores the brackets inside strings."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = False
        self._escaped = False

    def feed(self, char: str) -> None:
        if self._quoted:
            self._quoted = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        else:
            self._quoted = char == '"'
            self.depth += (char in "{[") - (char in "}]")


class JsonCallParser(ToolCallParser):
    """A state machine in which each state is a method that takes one character.

    If a call's name comes first, its arguments are streamed, and their slips are mended on the
    way. A call lasts until its brackets close, so how it is mended never decides which tokens are
    drawn. If they never close, what follows its arguments is read when the answer ends.
    """

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str, exact: bool) -> None:
        super().__init__(syntax, use, answer_id, exact)
        markers = (syntax.opener, syntax.closer.strip("]"))
        self._dialect = _dialect(*filter(None, markers))
        self._state: Callable[[str], None] = self._text if syntax.opener else self._lead
        self._held_back: list[str] = []  # These characters may still turn out to be content.
        self._marker = ""  # The last of them, if they begin an opener or a closer.
        self._head_at = 0  # Where the call's own text starts in the text that is held back.
        self._may_stream = False  # Only an object's first inner object can be streamed.
        self._nesting = JsonNesting()
        self._repair = JsonRepair(self._extend, self._dialect, {})
        self._closed_one = False  # Whether the brackets of a call have closed.
        self._reading_again = False

    @property
    def in_call(self) -> bool:
        return self._state not in (self._text, self._lead, self._between, self._after_closer)

    @property
    def opening(self) -> str:
        outside = self._state in (self._text, self._between, self._after_closer)
        return (
            "" if outside or len(self._held_back) > _LONGEST_OPENING else "".join(self._held_back)
        )

    @property
    def done(self) -> bool:
        return self._closed_one and not self._use.parallel

    def read(self, text: str) -> None:
        for char in text:
            if not self.done:
                self._state(char)

    def finish(self, cut_off: bool) -> None:
        while self._state == self._arguments and not self.done:
            self._repair.finish(cut_off)
            if not self._repair.whole:
                return
            self._after_arguments(drop_rest=cut_off and self._repair.rest.lstrip().startswith(","))
        if self._state == self._object and not cut_off:
            self._mend_object(self._head.rstrip().removesuffix(self._syntax.closer))
        held_back = "".join(self._held_back)
        if self._state != self._between and not (self.begun and held_back.isspace()):
            self._add_content(held_back)
        self._held_back = []

    @property
    def _head(self) -> str:
        """The call's text so far, until its arguments begin."""
        return "".join(self._held_back[self._head_at :])

    def _is_padding(self, char: str) -> bool:
        """Whether a character may stand between an opener and its call."""
        return char.isspace()

    def _accepts(self, name: str) -> bool:
        """Whether an object with this name is a call."""
        return bool(name.strip())

    def _text(self, char: str) -> None:
        opener = self._syntax.opener
        alias = self._syntax.alias
        if not self._hold_opener(char):
            self._give_up()
            if not self._hold_opener(char):
                self._add_content(char)
        elif self._marker and self._marker in (opener, alias):
            self._marker = ""
            self._state = self._lead

    def _hold_opener(self, char: str) -> bool:
        opener = self._syntax.opener
        alias = self._syntax.alias
        return bool(opener and (self._hold(char, opener) or (alias and self._hold(char, alias))))

    def _hold(self, char: str, marker: str) -> bool:
        """Holds a character back if it continues the marker, or is whitespace before it."""
        if self._marker or not char.isspace():
            if not marker.startswith(self._marker + char):
                return False
            self._marker += char
        self._held_back.append(char)
        return True

    def _lead(self, char: str) -> None:
        """Reads from an opener or a separator to the start of its call."""
        if char == "{":
            self._start_head(char, self._object)
        else:
            self._held_back.append(char)
            if not self._is_padding(char):
                self._give_up()

    def _start_head(self, char: str, state: Callable[[str], None]) -> None:
        self._head_at = len(self._held_back)
        self._may_stream = True
        self._held_back.append(char)
        self._nesting = JsonNesting()
        self._state = state
        if char == "{":
            self._nesting.feed(char)

    def _object(self, char: str) -> None:
        """Reads an object until its arguments open, or else until it closes."""
        self._held_back.append(char)
        self._nesting.feed(char)
        if char == "{" and self._nesting.depth == 2 and self._may_stream:
            self._may_stream = False
            if (found := _OBJECT_HEAD.fullmatch(self._head)) and self._accepts(found[1]):
                self._open_arguments(found[1])
        elif self._nesting.depth == 0:
            if self._take_call(self._head):
                self._closed_one = True
            elif self._use.parallel:
                self._mend_object(self._head)
            else:
                self._give_up()

    def _mend_object(self, text: str) -> None:
        if not self._take_call(repaired(text) or ""):
            self._give_up()

    def _take_call(self, text: str) -> bool:
        """Handles a call whose arguments came first, or as a string, or not at all."""
        call = call_in(text)
        if not (call and self._accepts(call.name)):
            return False
        self._begin(call.name, call.arguments)
        self._end()
        return True

    def _open_arguments(self, name: str) -> None:
        """Begins a call, once the nesting has counted the brace that opens its arguments."""
        self._begin(name, "")
        self._repair = JsonRepair(self._extend, self._dialect, self._parameters)
        self._repair.feed("{")
        self._state = self._arguments

    def _arguments(self, char: str) -> None:
        self._repair.feed(char)
        if self._nesting.depth:
            self._nesting.feed(char)
        closed = self._nesting.depth == 0
        self._closed_one |= closed
        if self.done and not self._repair.whole:
            self._repair.finish(cut_off=False)
        if self._repair.whole and (closed or self._reading_again):
            self._after_arguments()

    def _after_arguments(self, drop_rest: bool = False) -> None:
        """What the call's object holds beside its name, its arguments and an id is content."""
        rest = "" if drop_rest else _OBJECT_TAIL.sub("", self._repair.rest, count=1)
        self._end()
        if self._use.parallel:
            was_reading_again = self._reading_again
            self._reading_again = True
            self.read(rest)
            self._reading_again = was_reading_again
        elif self.done:
            self._add_content(rest)

    def _between(self, char: str) -> None:
        """Reads what follows a call: its closer, a separator, or else more text."""
        closer = self._syntax.closer
        separator = self._syntax.separator
        if self._hold(char, closer):
            if closer and self._marker == closer:
                self._held_back = []
                self._marker = ""
                self._state = self._text if separator else self._after_closer
        elif char == "}" and not self._marker and self._state == self._between:
            self._held_back = []  # The model has closed one bracket too many.
        elif separator and not self._marker and char in (separator, "{"):
            self._held_back = []
            self._state = self._lead
            if char == "{":
                self._lead(char)
        else:
            del self._held_back[len(self._held_back) - len(self._marker) :]
            again = self._marker + char
            self._marker = ""
            self._state = self._text
            for earlier in again:
                self._state(earlier)

    def _after_closer(self, char: str) -> None:
        """Skips a closer that is written again."""
        self._between(char)

    def _begin(self, name: str, arguments: str) -> None:
        self._held_back = []
        super()._begin(name, arguments)

    def _end(self) -> None:
        super()._end()
        self._state = self._between

    def _give_up(self) -> None:
        self._add_content("".join(self._held_back))
        self._held_back = []
        self._marker = ""
        self._state = self._text


class JsonListParser(JsonCallParser):
    """Parses calls that stand in one JSON list."""

    def _is_padding(self, char: str) -> bool:
        return char.isspace() or char == "["
