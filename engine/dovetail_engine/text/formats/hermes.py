"""Hermes tool calls, which Qwen and SmolLM3 also write. This is the default format.

<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call>
"""

import json
from collections.abc import Sequence
from typing import Any

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms, ToolFormat, ToolWriter
from dovetail_engine.text.formats.json_calls import (
    JsonCallParser,
    further_calls,
    object_call_rules,
)
from dovetail_engine.text.messages import Message
from dovetail_engine.text.tool_calls import CallSyntax

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_RESULT_OPENER, _RESULT_CLOSER = "<tool_response>", "</tool_response>"


class HermesFormat(ToolFormat, ToolWriter):
    name = "hermes"
    markers: tuple[str, ...] = (_OPENER, _CLOSER)
    syntax = CallSyntax(_OPENER, _CLOSER)
    parser_class = JsonCallParser

    def detect(self, template: str) -> bool:
        return _OPENER in template

    def reserves(self, spelling: str) -> bool:
        return spelling in (*self.markers, _RESULT_OPENER, _RESULT_CLOSER)

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        body = rf'"\n" call "\n" {terms.marker(_CLOSER)}'
        others = further_calls(use, rf'"\n" {terms.marker(_OPENER)} {body}')
        return [f"opened: {body} {others}", *object_call_rules(use, terms)]

    def write_tools(self, tools: Sequence[Any]) -> str:
        example = '{"name": <its name>, "arguments": <a JSON object>}'
        return f"{self._list_tools(tools)}{_OPENER}\n{example}\n{_CLOSER}"

    def _list_tools(self, tools: Sequence[Any]) -> str:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        return (
            f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n"
        )

    def write_call(self, call: Message) -> str:
        return f"{_OPENER}\n{json.dumps(call['function'], ensure_ascii=False)}\n{_CLOSER}"

    def write_result(self, content: str) -> str:
        return f"{_RESULT_OPENER}\n{content}\n{_RESULT_CLOSER}"
