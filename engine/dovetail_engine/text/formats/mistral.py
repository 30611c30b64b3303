"""The tool calls of Mistral's older models, which are a JSON list after one marker.

[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]
"""

import json
import re

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms, ToolFormat
from dovetail_engine.text.formats.json_calls import list_call_rules
from dovetail_engine.text.messages import Message, with_short_ids
from dovetail_engine.text.parsing.json_calls import JsonListParser
from dovetail_engine.text.tool_calls import CallSyntax

TOOL_CALLS = "[TOOL_CALLS]"
_CONTROL_TOKEN = re.compile(r"\[/?(TOOL_\w+|THINK)\]")


class MistralFamilyFormat(ToolFormat):
    """The control tokens and the call ids that both of Mistral's formats have."""

    def reserves(self, spelling: str) -> bool:
        return bool(_CONTROL_TOKEN.fullmatch(spelling))

    def adapt_message(self, message: Message) -> Message:
        return with_short_ids(message)


class MistralFormat(MistralFamilyFormat):
    name = "mistral"
    markers = (TOOL_CALLS,)
    syntax = CallSyntax(TOOL_CALLS, closer="]", separator=",")
    parser_class = JsonListParser

    def detect(self, template: str) -> bool:
        return TOOL_CALLS in template

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        return list_call_rules(use, terms)

    def write_call(self, call: Message) -> str:
        return TOOL_CALLS + json.dumps([call["function"]], ensure_ascii=False)
