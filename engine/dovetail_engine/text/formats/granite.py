"""Granite 3's tool calls, which are a JSON list after one marker, as Mistral's are.

<|tool_call|>[{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]

Granite 3.1 1B-A400M is asked for that marker, but writes `<tool_call>` as plain text.
"""

import json

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms
from dovetail_engine.text.formats.hermes import HermesFormat
from dovetail_engine.text.formats.json_calls import list_call_rules
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.json_calls import JsonListParser
from dovetail_engine.text.tool_calls import CallSyntax, ToolCallParser

_OPENER = "<|tool_call|>"
_ALIAS = "<tool_call>"


class GraniteFormat(HermesFormat):
    """Its templates drop past calls, so it writes them."""

    name = "granite"
    markers: tuple[str, ...] = (_OPENER,)
    syntax = CallSyntax(_OPENER, closer="]", separator=",", alias=_ALIAS)
    parser_class: type[ToolCallParser] = JsonListParser

    def detect(self, template: str) -> bool:
        return _OPENER in template and "<|start_of_role|>" in template

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        return list_call_rules(use, terms)

    def text_or_calls(self, terms: LarkTerms) -> list[str]:
        start, *rest = super().text_or_calls(terms)
        return [f"{start} | aliased opened", f'aliased[lazy]: TEXT "{_ALIAS}"', *rest]

    def how_to_call(self) -> str:
        example = '{"name": <its name>, "arguments": <a JSON object>}'
        return f"write:\n{_OPENER}[{example}]"

    def write_call(self, call: Message) -> str:
        return _OPENER + json.dumps([call["function"]], ensure_ascii=False)
