"""The parser and the grammar rules that all formats with JSON arguments share."""

import json
import re
from collections.abc import Callable

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms
from dovetail_engine.text.tool_calls import CallSyntax, ToolCallParser

_OBJECT_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


def one_call_rules(use: ToolUse, terms: LarkTerms, call: Callable[[str, str], str]) -> list[str]:
    """Returns the Lark rules that define `call`, which is one call to any of the tools.

    `call` gives a tool's alternative, from its name and the name of the rule for its arguments.
    """
    calls = [call(tool.name, f"arguments_{i}") for i, tool in enumerate(use.tools)]
    arguments = [f"arguments_{i}: {terms.arguments(tool)}" for i, tool in enumerate(use.tools)]
    return [f"call: {' | '.join(calls)}", *arguments]


def object_call_rules(use: ToolUse, terms: LarkTerms, key: str = "arguments") -> list[str]:
    """Returns the Lark rules that define `call` as `{"name": ..., key: ...}`."""

    def call(name: str, arguments: str) -> str:
        return json.dumps(f'{{"name": "{name}", "{key}": ') + f' {arguments} "}}"'

    return one_call_rules(use, terms, call)


def further_calls(use: ToolUse, another: str) -> str:
    """Returns the Lark term for the calls after the first, which is empty if none may follow."""
    return f"({another})*" if use.parallel else ""


def list_call_rules(use: ToolUse, terms: LarkTerms) -> list[str]:
    """Returns the Lark rules that define `opened` as a JSON list of calls."""
    others = further_calls(use, '", " call')
    return [f'opened: " "? "[" call {others} "]"', *object_call_rules(use, terms)]


class JsonNesting:
    """Tracks the depth of a JSON text, and ignores the brackets inside strings."""

    def __init__(self) -> None:
        self.depth, self.quoted, self._escaped = 0, False, False

    def feed(self, char: str) -> None:
        if self.quoted:
            self.quoted = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        else:
            self.quoted = char == '"'
            self.depth += (char in "{[") - (char in "}]")


class JsonCallParser(ToolCallParser):
    """Parses calls that are JSON objects. If the name comes first, the arguments are streamed."""

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str) -> None:
        super().__init__(syntax, use, answer_id)
        self._head_at = 0  # Where the call's own text starts in the text that is held back.
        self._may_stream = False  # Only an object's first inner object can be streamed.
        self._nesting = JsonNesting()
        self._outer = 0  # The depth at which the arguments end.

    @property
    def _head(self) -> str:
        """The call's text so far, until its arguments begin."""
        return "".join(self._held[self._head_at :])

    def _is_padding(self, char: str) -> bool:
        """Whether a character may stand between an opener and its call."""
        return char.isspace()

    def _accepts(self, name: str) -> bool:
        """Whether an object with this name is a call."""
        return bool(name.strip())

    def _lead(self, char: str) -> None:
        if char == "{":
            self._start_head(char, self._object)
        else:
            self._held.append(char)
            if not self._is_padding(char):
                self._give_up()

    def _start_head(self, char: str, state: Callable[[str], None]) -> None:
        self._head_at, self._may_stream = len(self._held), True
        self._held.append(char)
        self._nesting, self._state = JsonNesting(), state
        if char == "{":
            self._nesting.feed(char)

    def _object(self, char: str) -> None:
        """Reads an object until its arguments open, or else until it closes."""
        self._held.append(char)
        self._nesting.feed(char)
        if char == "{" and self._nesting.depth == 2 and self._may_stream:
            self._may_stream = False
            if (found := _OBJECT_HEAD.fullmatch(self._head)) and self._accepts(found[1]):
                self._open_arguments(found[1])
        elif self._nesting.depth == 0:
            self._whole_object()

    def _whole_object(self) -> None:
        """Handles a call whose arguments came first, or as a string, or not at all."""
        try:
            call = json.loads(self._head)
            arguments = call.get("arguments", call.get("parameters")) or {}
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            name = call["name"]
            (name + text).encode()
        except (ValueError, KeyError, TypeError, RecursionError):
            return self._give_up()
        if not self._accepts(name):
            return self._give_up()
        self._begin(name, text)
        return self._end()

    def _open_arguments(self, name: str) -> None:
        """Begins a call, once the nesting has counted the brace that opens its arguments."""
        self._begin(name, "{")
        self._state, self._outer = self._arguments, self._nesting.depth - 1

    def _arguments(self, char: str) -> None:
        self._nesting.feed(char)
        self._extend(char)
        if self._nesting.depth == self._outer:
            self._state = self._rest
            if self._outer == 0:
                self._end()

    def _rest(self, char: str) -> None:
        """Skips what follows the arguments inside the call's object."""
        self._nesting.feed(char)
        if self._nesting.depth == 0:
            self._end()


class JsonListParser(JsonCallParser):
    """Parses calls that stand in one JSON list."""

    def _is_padding(self, char: str) -> bool:
        return char.isspace() or char == "["
