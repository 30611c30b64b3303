"""Gemma 4's thoughts and tool calls. Its arguments are like JSON, but for their quotes.

<|channel>thought
a thought<channel|><|tool_call>call:f{city:<|"|>Paris<|"|>,days:[1,2]}<tool_call|>
"""

import json
import re
from typing import Any

from dovetail_engine.protocol.constraints import Tool, ToolUse
from dovetail_engine.text.carried_text import carry_text
from dovetail_engine.text.formats.base import LarkTerms, NameSlot, ThinkingFormat, ToolFormat
from dovetail_engine.text.formats.json_calls import JsonNesting, further_calls
from dovetail_engine.text.formats.xml_values import (
    NOTES,
    is_plain_object,
    value_type,
    with_definitions,
)
from dovetail_engine.text.messages import Message
from dovetail_engine.text.stops import open_prefix
from dovetail_engine.text.tool_calls import CallSyntax, ToolCallParser

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_RESULT = "<|tool_response>"
_OTHER_MARKERS = _RESULT, "<tool_response|>", "<|tool>", "<tool|>", "<|turn>", "<turn|>"
_HEAD = re.compile(r"\s*call:\s*([\w.:/-]+)\s*")
_LONGEST_HEAD = 200
_BARE_KEY = re.compile(r"[\w.$@-]+")
_ANY_VALUE = value_type(True, None)._replace(any_string=False)
_DEEPEST = 8


class Gemma4ThinkingFormat(ThinkingFormat):
    name = "gemma4"
    opener, closer = "<|channel>thought", "<channel|>"
    markers = ("<|channel>", closer)

    def variables(self, effort: str) -> dict[str, Any]:
        """It thinks only when it is asked to."""
        return {self.switch: effort != "none"}


class Gemma4CallParser(ToolCallParser):
    """Streams a call's arguments as JSON. It also accepts keys and strings in JSON's quotes."""

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str) -> None:
        super().__init__(syntax, use, answer_id)
        self._word: list[str] = []  # A name, a key or a literal that is being read.
        self._tail = ""  # What may be the start of a quote, inside a string.
        self._nesting = JsonNesting()

    def _lead(self, char: str) -> None:
        self._held.append(char)
        head = "".join(self._word)
        self._word.append(char)
        if char == "{" and (found := _HEAD.fullmatch(head)):
            self._begin(found[1], "{")
            self._word, self._state = [], self._structure
            self._nesting = JsonNesting()
            self._nesting.feed(char)
        elif (
            char == "{"
            or len(head) > _LONGEST_HEAD
            or not "call:".startswith((head + char).lstrip()[:5])
        ):
            self._word = []
            self._give_up()

    def _structure(self, char: str) -> None:
        if char == '"' and not self._word:
            self._state = self._json_string
            self._json_string(char)
        elif char in "{}[]:,":
            word, self._word = "".join(self._word).strip(), []
            if word:
                self._extend(
                    json.dumps(word, ensure_ascii=False)
                    if char == ":"
                    else _ANY_VALUE.as_json(word)
                )
            self._extend(char + " " * (char in ":,"))
            self._nesting.feed(char)
            if self._nesting.depth == 0:
                self._end()
        elif self._word or not char.isspace():
            self._word.append(char)
            if len(self._word) == len(_QUOTE) and "".join(self._word) == _QUOTE:
                self._word, self._state = [], self._string
                self._extend('"')

    def _string(self, char: str) -> None:
        text = self._tail + char
        if text == _QUOTE:
            self._tail, self._state = "", self._structure
            self._extend('"')
            return
        safe = open_prefix(text, _QUOTE)
        self._tail = text[safe:]
        if safe:
            self._extend(json.dumps(text[:safe], ensure_ascii=False)[1:-1])

    def _json_string(self, char: str) -> None:
        self._nesting.feed(char)
        self._extend(char)
        if not self._nesting.quoted:
            self._state = self._structure


class _ArgumentRules:
    """Lark rules for arguments in Gemma's own syntax. What that cannot enforce is left as JSON."""

    def __init__(self, terms: LarkTerms) -> None:
        self._terms, self._quote = terms, terms.marker(_QUOTE)
        text = r'/(?s:.*)/ & ~/(?s:.*)<\|"\|>(?s:.*)/'
        if self._quote.startswith("<"):  # A special token cannot be part of a terminal.
            self.rules = [f"string: {self._quote} GEMMA_TEXT {self._quote}", f"GEMMA_TEXT: {text}"]
        else:
            self.rules = [
                f"string: {self._quote} GEMMA_TEXT",
                f"GEMMA_TEXT: ({text}) {self._quote}",
            ]

    def of_tool(self, tool: Tool) -> str:
        root, as_json = json.loads(tool.parameters), self._terms.arguments(tool)
        # A tool that is not strict takes any object if its schema cannot be compiled.
        any_object = self._terms.arguments(tool._replace(parameters='{"type": "object"}'))
        if as_json == any_object or not is_plain_object(tool, root, _BARE_KEY):
            return self._rule(as_json)
        return self._object(tool, root, root, 0)

    def _rule(self, body: str) -> str:
        self.rules.append(f"{(name := f'part_{len(self.rules)}')}: {body}")
        return name

    def _object(self, tool: Tool, root: Any, schema: Any, depth: int) -> str:
        """The keys come in sorted order, which is how the template shows them to the model."""
        required, later, starts = set(schema.get("required", [])), "", '""'
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            value = self._value(tool, root, schema["properties"][key], depth + 1)
            item = f"{json.dumps(key + ':', ensure_ascii=False)} {value}"
            starts = self._rule(f"{item} {later}" + ("" if key in required else f" | {starts}"))
            later = self._rule(f'("," {item}){"" if key in required else "?"} {later}')
        return self._rule(f'"{{" {starts} "}}"')

    def _value(self, tool: Tool, root: Any, schema: Any, depth: int) -> str:
        keywords, kind = schema.keys() - NOTES, schema.get("type")
        if value_type(schema, root).only_text:
            return "string"
        words = (
            schema.get("enum")
            if keywords <= {"type", "enum"} and kind in (None, "string")
            else None
        )
        if words and all(isinstance(word, str) and "<|" not in word for word in words):
            choices = " | ".join(json.dumps(word, ensure_ascii=False) for word in words)
            return self._rule(f"{self._quote} ({choices}) {self._quote}")
        if depth < _DEEPEST and kind == "object" and is_plain_object(tool, schema, _BARE_KEY):
            return self._object(tool, root, schema, depth)
        listed = kind == "array" and keywords == {"type", "items"}
        if depth < _DEEPEST and listed and isinstance(schema["items"], dict):
            item = self._value(tool, root, schema["items"], depth + 1)
            return self._rule(f'"[" ({item} ("," {item})*)? "]"')
        parameters = json.dumps(with_definitions(schema, root))
        return self._rule(self._terms.arguments(tool._replace(parameters=parameters)))


class Gemma4Format(ToolFormat):
    name = "gemma4"
    markers = (_OPENER, _CLOSER, _QUOTE)
    turn_ends = (_RESULT,)
    syntax = CallSyntax(_OPENER, _CLOSER)
    parser_class = Gemma4CallParser
    name_slots = (NameSlot(re.compile(rb"\s*<\|tool_call>\s*call:"), b"{"),)

    def detect(self, template: str) -> bool:
        return _OPENER in template and _QUOTE in template

    def reserves(self, spelling: str) -> bool:
        return spelling in (*self.markers, *_OTHER_MARKERS)

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        arguments, body = _ArgumentRules(terms), f"call {terms.marker(_CLOSER)}"
        calls = [f"{json.dumps(f'call:{t.name}')} {arguments.of_tool(t)}" for t in use.tools]
        others = further_calls(use, f"{terms.marker(_OPENER)} {body}")
        return [f"opened: {body} {others}", f"call: {' | '.join(calls)}", *arguments.rules]

    def adapt_message(self, message: Message) -> Message:
        """The template would put the text beside a call after its result, and end the turn."""
        return carry_text(message)
