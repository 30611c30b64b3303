"""Phi-4-mini's tool calls, which are a JSON list between two markers.

<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]<|/tool_call|>

It may also write the list after the word `functools`, and with no closer.
"""

import json
from collections.abc import Sequence
from typing import Any

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms, ToolFormat
from dovetail_engine.text.formats.granite import GraniteFormat
from dovetail_engine.text.formats.json_calls import list_call_rules
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.json_calls import JsonListParser
from dovetail_engine.text.tool_calls import CallSyntax

_OPENER = "<|tool_call|>"
_CLOSER = "<|/tool_call|>"


class _Phi4Parser(JsonListParser):
    def _between(self, char: str) -> None:
        if char != "]" or self._marker:
            super()._between(char)


class Phi4Format(GraniteFormat):
    name = "phi4"
    markers = (_OPENER, _CLOSER)
    syntax = CallSyntax(_OPENER, _CLOSER, separator=",", alias="functools[")
    parser_class = _Phi4Parser

    def detect(self, template: str) -> bool:
        return "<|tool|>" in template and "<|/tool|>" in template

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        opened, *rest = list_call_rules(use, terms)
        return [f"{opened} {terms.marker(_CLOSER)}?", *rest]

    def text_or_calls(self, terms: LarkTerms) -> list[str]:
        start, *rest = ToolFormat.text_or_calls(self, terms)
        aliased = f'{start} | aliased call (", " call)* "]"'
        return [aliased, f'aliased[lazy]: TEXT "{self.syntax.alias}"', *rest]

    def write_tools(self, tools: Sequence[Any]) -> str:
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        example = '[{"name": <its name>, "arguments": <a JSON object>}]'
        return f"To call a tool, write {_OPENER}{example}{_CLOSER}<|tool|>{listed}<|/tool|>"

    def write_call(self, call: Message) -> str:
        return super().write_call(call) + _CLOSER
