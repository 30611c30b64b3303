"""Gemma 4's thoughts and tool calls. Its arguments are like JSON, but for their quotes.

<|channel>thought
a thought<channel|><|tool_call>call:f{city:<|"|>Paris<|"|>,days:[1,2]}<tool_call|>
"""

import json
import re
from collections.abc import Collection
from typing import Any

from dovetail_engine.protocol.constraints import Tool, ToolUse
from dovetail_engine.text.carried_text import carry_text
from dovetail_engine.text.formats.base import LarkTerms, NameSlot, ThinkingFormat, ToolFormat
from dovetail_engine.text.formats.json_calls import further_calls
from dovetail_engine.text.formats.xml_values import (
    NOTES,
    is_plain_object,
    value_type,
    with_definitions,
)
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.gemma4_calls import CLOSER, OPENER, QUOTE, Gemma4CallParser
from dovetail_engine.text.tool_calls import CallSyntax

_RESULT = "<|tool_response>"
_OTHER_MARKERS = _RESULT, "<tool_response|>", "<|tool>", "<tool|>", "<|turn>", "<turn|>"
_BARE_KEY = re.compile(r"[\w.$@-]+")
_DEEPEST = 8


class Gemma4ThinkingFormat(ThinkingFormat):
    name = "gemma4"
    opener = "<|channel>thought"
    closer = "<channel|>"
    markers = ("<|channel>", closer)
    stray_markers = (*markers, OPENER, CLOSER, QUOTE, *_OTHER_MARKERS)
    markers_are_words = False

    def detect(self, template: str, added_tokens: Collection[str]) -> bool:
        """Some of its templates never write the opener."""
        return self.closer in template or self.closer in added_tokens


class _ArgumentRules:
    """Lark rules for arguments in Gemma's own syntax. What that cannot enforce is left as JSON."""

    def __init__(self, terms: LarkTerms) -> None:
        self._terms = terms
        self._quote = terms.marker(QUOTE)
        text = r'/(?s:.*)/ & ~/(?s:.*)<\|"\|>(?s:.*)/'
        if self._quote.startswith("<"):  # A special token cannot be part of a terminal.
            self.rules = [f"string: {self._quote} GEMMA_TEXT {self._quote}", f"GEMMA_TEXT: {text}"]
        else:
            self.rules = [
                f"string: {self._quote} GEMMA_TEXT",
                f"GEMMA_TEXT: ({text}) {self._quote}",
            ]

    def of_tool(self, tool: Tool) -> str:
        root = json.loads(tool.parameters)
        as_json = self._terms.arguments(tool)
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
        required = set(schema.get("required", []))
        following_keys = ""
        starts = '""'
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            value = self._value(tool, root, schema["properties"][key], depth + 1)
            item = f"{json.dumps(key + ':', ensure_ascii=False)} {value}"
            starts = self._rule(
                f"{item} {following_keys}" + ("" if key in required else f" | {starts}")
            )
            following_keys = self._rule(
                f'("," {item}){"" if key in required else "?"} {following_keys}'
            )
        return self._rule(f'"{{" {starts} "}}"')

    def _value(self, tool: Tool, root: Any, schema: Any, depth: int) -> str:
        keywords = schema.keys() - NOTES
        kind = schema.get("type")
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


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


class Gemma4Format(ToolFormat):
    name = "gemma4"
    markers = (OPENER, CLOSER, QUOTE)
    stray_markers = (*markers, *_OTHER_MARKERS)
    turn_ends = (_RESULT,)
    syntax = CallSyntax(OPENER, CLOSER)
    parser_class = Gemma4CallParser
    name_slots = (NameSlot(re.compile(rb"\s*<\|tool_call>\s*call:"), b"{"),)

    def detect(self, template: str) -> bool:
        return OPENER in template and QUOTE in template

    def reserves(self, spelling: str) -> bool:
        return spelling in (*self.markers, *_OTHER_MARKERS)

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        arguments = _ArgumentRules(terms)
        body = f"call {terms.marker(CLOSER)}"
        calls = [f"{json.dumps(f'call:{t.name}')} {arguments.of_tool(t)}" for t in use.tools]
        others = further_calls(use, f"{terms.marker(OPENER)} {body}")
        return [f"opened: {body} {others}", f"call: {' | '.join(calls)}", *arguments.rules]

    def adapt_message(self, message: Message) -> Message:
        """The template would put the text beside a call after its result, and end the turn."""
        return carry_text(message)

    def write_call(self, call: Message) -> str:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        arguments = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return f"{OPENER}call:{name}{_written(arguments)}{CLOSER}"
