"""Finding tool calls in an answer, one character at a time, so that no split can matter."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import NamedTuple

from dovetail_engine.protocol.constraints import ToolFormat, ToolUse
from dovetail_engine.protocol.outputs import ToolCallDelta


class Syntax(NamedTuple):
    opener: str
    """If empty, calls stand at the start of the answer."""
    closer: str
    separator: str
    """Joins calls under one opener."""


SYNTAX: dict[ToolFormat, Syntax] = {
    "tagged": Syntax("<tool_call>", "</tool_call>", ""),
    "llama3": Syntax("", "", ";"),
    "mistral": Syntax("[TOOL_CALLS]", "]", ","),
    "mistral_args": Syntax("[TOOL_CALLS]", "", ""),
}

_OBJECT_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_BARE_HEAD = re.compile(r"([\w.:/-]+)(?:\[CALL_ID\])?\w*\[ARGS\]\s*")
_BARE_SO_FAR = re.compile(r"[\w.:/\[\]-]{1,200}\s*")


class _Nesting:
    """How deep a JSON text is, with brackets in strings ignored."""

    def __init__(self) -> None:
        self.depth, self._quoted, self._escaped = 0, False, False

    def feed(self, char: str) -> None:
        if self._quoted:
            self._quoted = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        else:
            self._quoted = char == '"'
            self.depth += (char in "{[") - (char in "}]")


class ToolCallParser:
    """Each state is a method that takes a character. What turns out to be no call is content."""

    def __init__(self, use: ToolUse, answer_id: str) -> None:
        self.complete = 0
        self._use, self._syntax, self._answer_id = use, SYNTAX[use.format], answer_id
        self._state: Callable[[str], None] = self._text if self._syntax.opener else self._lead
        self._held = ""  # Text that may yet be content.
        self._head = ""
        self._nesting, self._outer = _Nesting(), 0
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        self._begun = 0

    @property
    def in_call(self) -> bool:
        return self._state in (self._object, self._bare, self._arguments, self._rest)

    @property
    def done(self) -> bool:
        return self.complete > 0 and not self._use.parallel and not self.in_call

    def feed(self, text: str) -> tuple[str, tuple[ToolCallDelta, ...]]:
        for char in text:
            if not self.done:
                self._state(char)
        found = self._content, tuple(self._deltas)
        self._content, self._deltas = "", []
        return found

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self._state == self._between or (self._begun and held.isspace()) else held

    def _text(self, char: str) -> None:
        self._held += char
        opener, candidate = self._syntax.opener, self._held.lstrip()
        if opener and candidate == opener:
            self._state = self._lead
        elif not (opener and opener.startswith(candidate)):
            # A blank is held too, since it goes with the call if one follows.
            keep = opener[:1] == char or (opener and char.isspace())
            sent = self._held[:-1].rstrip() if keep else self._held
            self._content, self._held = self._content + sent, self._held[len(sent) :]

    def _lead(self, char: str) -> None:
        """Between an opener, or a separator, and its call."""
        self._held += char
        self._head, self._nesting = char, _Nesting()
        if char == "{":
            self._nesting.feed(char)
            self._state = self._object
        elif self._use.format == "mistral_args" and _BARE_SO_FAR.fullmatch(char):
            self._state = self._bare
        elif not (char.isspace() or (char == "[" and self._syntax.opener == "[TOOL_CALLS]")):
            self._give_up()

    def _object(self, char: str) -> None:
        self._held, self._head = self._held + char, self._head + char
        self._nesting.feed(char)
        if char == "{" and self._nesting.depth == 2:
            if (found := _OBJECT_HEAD.fullmatch(self._head)) and self._plausible(found[1]):
                self._begin(found[1], "{")
                self._state, self._outer = self._arguments, 1
        elif self._nesting.depth == 0:
            self._whole_object()

    def _bare(self, char: str) -> None:
        self._held += char
        if char == "{" and (found := _BARE_HEAD.fullmatch(self._head)):
            self._nesting.feed(char)
            self._begin(found[1], "{")
            self._state, self._outer = self._arguments, 0
        elif not _BARE_SO_FAR.fullmatch(self._head + char):
            self._give_up()
        self._head += char

    def _whole_object(self) -> None:
        """A call whose arguments came first, or as a string, or not at all."""
        try:
            call = json.loads(self._head)
            arguments = call.get("arguments", call.get("parameters")) or {}
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            name = call["name"]
            (name + text).encode()
        except (ValueError, KeyError, TypeError, RecursionError):
            return self._give_up()
        if not self._plausible(name):
            return self._give_up()
        self._begin(name, text)
        return self._end()

    def _arguments(self, char: str) -> None:
        self._nesting.feed(char)
        last = self._deltas.pop() if self._deltas else ToolCallDelta(self._begun - 1, "")
        self._deltas.append(last._replace(arguments=last.arguments + char))
        if self._nesting.depth == self._outer:
            self._state = self._rest
            if self._outer == 0:
                self._end()

    def _rest(self, char: str) -> None:
        self._nesting.feed(char)
        if self._nesting.depth == 0:
            self._end()

    def _between(self, char: str) -> None:
        """After a call: its closer, a separator, or else more text."""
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

    def _plausible(self, name: str) -> bool:
        """With no opener, only a tool's own name tells a call from other JSON."""
        return bool(self._syntax.opener) or any(tool.name == name for tool in self._use.tools)

    def _begin(self, name: str, arguments: str) -> None:
        # Derived from the answer's id, so that it is the same after a move to another replica.
        digest = hashlib.sha256(f"{self._answer_id}/{self._begun}".encode()).hexdigest()
        self._deltas.append(ToolCallDelta(self._begun, arguments, f"call_{digest[:24]}", name))
        self._held, self._begun = "", self._begun + 1

    def _end(self) -> None:
        self.complete += 1
        self._state = self._between

    def _give_up(self) -> None:
        self._content, self._held, self._state = self._content + self._held, "", self._text
