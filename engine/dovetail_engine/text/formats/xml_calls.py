"""Tool calls in XML, as Qwen3-Coder, Qwen3.5 and Nemotron 3 write them.

<tool_call>
<function=f>
<parameter=x>
1
</parameter>
</function>
</tool_call>
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from dovetail_engine.protocol.constraints import Tool, ToolUse
from dovetail_engine.text.formats.base import JSON_NAME, LarkTerms, NameSlot
from dovetail_engine.text.formats.hermes import HermesFormat
from dovetail_engine.text.formats.json_calls import JsonCallParser, JsonNesting, further_calls
from dovetail_engine.text.formats.xml_values import (
    NOTES,
    is_plain_object,
    parameter_type,
    schemas_by_name,
    value_type,
    with_definitions,
)
from dovetail_engine.text.messages import Message
from dovetail_engine.text.stops import open_prefix
from dovetail_engine.text.tool_calls import CallSyntax

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_LONGEST_TAG = 300
_NAME = re.compile(r"[^<>\s]([^<>\n]{0,254}[^<>\s])?")

_TEXT_VALUE = r'XML_TEXT: (/(?s:.*)/ & ~/(?s:.*)<\/parameter>(?s:.*)/) "\n</parameter>\n"'


def _name_in(tag: str, start: str) -> str | None:
    name = tag[len(start) : -1].strip()
    return name if tag.startswith(start) and _NAME.fullmatch(name) else None


class XmlCallParser(JsonCallParser):
    """Streams a call's parameters as JSON. It also accepts a call that is written as JSON."""

    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str) -> None:
        super().__init__(syntax, use, answer_id)
        self._schemas = schemas_by_name(use.tools)
        self._function, self._comma, self._type = "", "", value_type(True, None)
        self._tag = ""  # The tag that is being read, or what may be the start of one.
        self._value: list[str] = []  # Only a value that is sure to be a string is streamed.

    def _lead(self, char: str) -> None:
        if char == "<":
            self._tag, self._state = "", self._function_tag
            self._function_tag(char)
        else:
            super()._lead(char)

    def _function_tag(self, char: str) -> None:
        self._held.append(char)
        self._tag = tag = self._tag + char
        if char == ">" and (name := _name_in(tag, _FUNCTION)):
            self._begin(name, "{")
            self._function, self._comma, self._tag, self._state = name, "", "", self._body
        elif char in ">\n" or len(tag) > _LONGEST_TAG or not _FUNCTION.startswith(tag[:10]):
            self._give_up()

    def _body(self, char: str) -> None:
        """Reads the tags between values, and skips anything else."""
        self._tag = char if char == "<" else (self._tag + char)[:_LONGEST_TAG]
        if char != ">":
            return
        tag, self._tag = self._tag, ""
        if name := _name_in(tag, _PARAMETER):
            self._type = parameter_type(self._schemas.get(self._function), name)
            key = json.dumps(name, ensure_ascii=False)
            self._extend(f"{self._comma}{key}: " + '"' * self._type.only_text)
            self._comma, self._value, self._state = ", ", [], self._value_start
        elif tag in (_FUNCTION_END, self._syntax.closer):
            self._extend("}")
            self._end()
            if tag != _FUNCTION_END:
                self._state = self._text

    def _value_start(self, char: str) -> None:
        """Skips one newline, which like the one before the end tag is no part of the value."""
        self._nesting, self._state = JsonNesting(), self._in_value
        if char != "\n":
            self._in_value(char)

    def _in_value(self, char: str) -> None:
        text = self._tag + char
        if self._nesting.quoted:  # A string inside a JSON value may spell the end tag.
            self._add_to_value(text)
        elif text.endswith(_PARAMETER_END):
            value = "".join(self._value)
            self._extend('"' if self._type.only_text else self._type.as_json(value))
            self._tag, self._state = "", self._body
        else:
            safe = min(open_prefix(text, end) for end in (_PARAMETER_END, "\n" + _PARAMETER_END))
            self._tag = text[safe:]
            self._add_to_value(text[:safe])

    def _add_to_value(self, text: str) -> None:
        if self._type.only_text and text:
            self._extend(json.dumps(text, ensure_ascii=False)[1:-1])
            return
        for char in text:
            self._value.append(char)
            if not self._type.any_string and self._value[0] in '"[{':
                self._nesting.feed(char)


def _is_plain_word(value: object) -> bool:
    """Whether a value reads back as the same string when it is written without quotes."""
    return isinstance(value, str) and bool(re.fullmatch(r'\w[^<"]*', value))


def _value_term(tool: Tool, root: Any, schema: Any, terms: LarkTerms) -> str:
    """Returns the Lark term for a parameter's value and its end tag."""
    kind, end = value_type(schema, root), json.dumps(f"\n{_PARAMETER_END}\n")
    if kind.any_string:
        return "XML_TEXT"
    words = schema.get("enum") if schema.keys() - NOTES <= {"type", "enum"} else None
    if kind.types == {"string"} and words and all(_is_plain_word(word) for word in words):
        return f"({' | '.join(json.dumps(word, ensure_ascii=False) for word in words)}) {end}"
    schema = with_definitions(schema, root)
    return f"{terms.arguments(tool._replace(parameters=json.dumps(schema)))} {end}"


def _call_term(tool: Tool, terms: LarkTerms) -> str:
    """Returns the Lark term for a call. If tags cannot enforce the schema, the call is JSON."""
    root, arguments = json.loads(tool.parameters), terms.arguments(tool)
    # A tool that is not strict takes any object if its schema cannot be compiled.
    any_object = terms.arguments(tool._replace(parameters='{"type": "object"}'))
    if arguments == any_object or not is_plain_object(tool, root, _NAME):
        head = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
        return f'{head} {arguments} "}}"'
    parts, required = [json.dumps(f"{_FUNCTION}{tool.name}>\n")], set(root.get("required", []))
    for name, schema in root["properties"].items():
        tag = json.dumps(f"{_PARAMETER}{name}>\n", ensure_ascii=False)
        value = _value_term(tool, root, schema, terms)
        parts.append(f"{tag} {value}" if name in required else f"({tag} {value})?")
    return " ".join([*parts, json.dumps(_FUNCTION_END)])


class XmlFormat(HermesFormat):
    """It has Hermes' markers, with tags in place of the JSON between them."""

    name = "xml"
    parser_class = XmlCallParser
    name_slots = (NameSlot(re.compile(rb"\s*<tool_call>\s*<function= *"), b">"), JSON_NAME)

    def detect(self, template: str) -> bool:
        return all(sign in template for sign in (self.syntax.opener, _FUNCTION, _PARAMETER))

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        body = rf'"\n" call "\n" {terms.marker(self.syntax.closer)}'
        others = further_calls(use, rf'"\n" {terms.marker(self.syntax.opener)} {body}')
        calls = " | ".join(_call_term(tool, terms) for tool in use.tools)
        return [f"opened: {body} {others}", f"call: {calls}", _TEXT_VALUE]

    def write_tools(self, tools: Sequence[Any]) -> str:
        example = {"function": {"name": "its_name", "arguments": {"a_parameter": "its value"}}}
        return self._list_tools(tools) + self.write_call(example)

    def write_call(self, call: Message) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if not isinstance(arguments, dict):
            return super().write_call(call)
        lines = [self.syntax.opener, f"{_FUNCTION}{name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines += [f"{_PARAMETER}{key}>", text, _PARAMETER_END]
        return "\n".join([*lines, _FUNCTION_END, self.syntax.closer])
