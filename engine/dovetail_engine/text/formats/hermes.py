"""Hermes tool calls, which Qwen and SmolLM3 also write. This is the default format.

<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call>
"""

import json

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import RESULT_CLOSER, RESULT_OPENER, LarkTerms, ToolFormat
from dovetail_engine.text.formats.json_calls import further_calls, object_call_rules
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.json_calls import JsonCallParser
from dovetail_engine.text.tool_calls import CallSyntax, ToolCallParser

_OPENER = "<tool_call>"
_CLOSER = "</tool_call>"


class HermesFormat(ToolFormat):
    name = "hermes"
    markers: tuple[str, ...] = (_OPENER, _CLOSER)
    syntax = CallSyntax(_OPENER, _CLOSER)
    parser_class: type[ToolCallParser] = JsonCallParser

    def detect(self, template: str) -> bool:
        return _OPENER in template

    def reserves(self, spelling: str) -> bool:
        return spelling in (*self.markers, RESULT_OPENER, RESULT_CLOSER)

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        body = rf'"\n" call "\n" {terms.marker(_CLOSER)}'
        others = further_calls(use, rf'"\n" {terms.marker(_OPENER)} {body}')
        return [f"opened: {body} {others}", *object_call_rules(use, terms)]

    def how_to_call(self) -> str:
        example = '{"name": <its name>, "arguments": <a JSON object>}'
        return f"write:\n{_OPENER}\n{example}\n{_CLOSER}"

    def write_call(self, call: Message) -> str:
        return f"{_OPENER}\n{json.dumps(call['function'], ensure_ascii=False)}\n{_CLOSER}"
