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
from typing import Any

from dovetail_engine.protocol.constraints import Tool, ToolUse
from dovetail_engine.text.formats.base import JSON_NAME, LarkTerms, NameSlot, ToolFormat
from dovetail_engine.text.formats.hermes import HermesFormat
from dovetail_engine.text.formats.json_calls import further_calls
from dovetail_engine.text.formats.xml_values import (
    NOTES,
    is_plain_object,
    value_type,
    with_definitions,
)
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.xml_calls import (
    FUNCTION,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_END,
    XmlCallParser,
)

_NAME = re.compile(r"[^<>\s]([^<>\n]{0,254}[^<>\s])?")

_TEXT_VALUE = r'XML_TEXT: (/(?s:.*)/ & ~/(?s:.*)<\/parameter>(?s:.*)/) "\n</parameter>\n"'


def _is_plain_word(value: object) -> bool:
    """Whether a value reads back as the same string when it is written without quotes."""
    return isinstance(value, str) and bool(re.fullmatch(r'\w[^<"]*', value))


def _value_term(tool: Tool, root: Any, schema: Any, terms: LarkTerms) -> str:
    """Returns the Lark term for a parameter's value and its end tag."""
    kind = value_type(schema, root)
    end = json.dumps(f"\n{PARAMETER_END}\n")
    if kind.any_string:
        return "XML_TEXT"
    words = schema.get("enum") if schema.keys() - NOTES <= {"type", "enum"} else None
    if kind.types == {"string"} and words and all(_is_plain_word(word) for word in words):
        return f"({' | '.join(json.dumps(word, ensure_ascii=False) for word in words)}) {end}"
    schema = with_definitions(schema, root)
    return f"{terms.arguments(tool._replace(parameters=json.dumps(schema)))} {end}"


def _call_term(tool: Tool, terms: LarkTerms) -> str:
    """Returns the Lark term for a call. If tags cannot enforce the schema, the call is JSON."""
    root = json.loads(tool.parameters)
    arguments = terms.arguments(tool)
    # A tool that is not strict takes any object if its schema cannot be compiled.
    any_object = terms.arguments(tool._replace(parameters='{"type": "object"}'))
    if arguments == any_object or not is_plain_object(tool, root, _NAME):
        head = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
        return f'{head} {arguments} "}}"'
    parts = [json.dumps(f"{FUNCTION}{tool.name}>\n")]
    required = set(root.get("required", []))
    for name, schema in root["properties"].items():
        tag = json.dumps(f"{PARAMETER}{name}>\n", ensure_ascii=False)
        value = _value_term(tool, root, schema, terms)
        parts.append(f"{tag} {value}" if name in required else f"({tag} {value})?")
    return " ".join([*parts, json.dumps(FUNCTION_END)])


class XmlFormat(HermesFormat):
    """It has Hermes' markers, with tags in place of the JSON between them."""

    name = "xml"
    parser_class = XmlCallParser
    stray_markers = HermesFormat.markers
    name_slots = (NameSlot(re.compile(rb"\s*<tool_call>\s*<function= *"), b">"), JSON_NAME)

    def detect(self, template: str) -> bool:
        return all(sign in template for sign in (self.syntax.opener, FUNCTION, PARAMETER))

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        body = rf'"\n" call "\n" {terms.marker(self.syntax.closer)}'
        others = further_calls(use, rf'"\n" {terms.marker(self.syntax.opener)} {body}')
        calls = " | ".join(_call_term(tool, terms) for tool in use.tools)
        return [f"opened: {body} {others}", f"call: {calls}", _TEXT_VALUE]

    def how_to_call(self) -> str:
        return ToolFormat.how_to_call(self)

    def write_call(self, call: Message) -> str:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, dict):
            return super().write_call(call)
        lines = [self.syntax.opener, f"{FUNCTION}{name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines += [f"{PARAMETER}{key}>", text, PARAMETER_END]
        return "\n".join([*lines, FUNCTION_END, self.syntax.closer])
