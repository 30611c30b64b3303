"""Llama 3's tool calls, which are bare JSON objects at the start of the answer.

{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}
"""

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms, ToolFormat
from dovetail_engine.text.formats.json_calls import (
    JsonCallParser,
    further_calls,
    object_call_rules,
)
from dovetail_engine.text.tool_calls import CallSyntax


class Llama3CallParser(JsonCallParser):
    def __init__(self, syntax: CallSyntax, use: ToolUse, answer_id: str) -> None:
        super().__init__(syntax, use, answer_id)
        self._names = {tool.name for tool in use.tools}

    def _accepts(self, name: str) -> bool:
        """There is no opener, so only the name of an offered tool tells a call from other JSON."""
        return name in self._names


class Llama3Format(ToolFormat):
    name = "llama3"
    syntax = CallSyntax(separator=";")
    parser_class = Llama3CallParser
    name_slots = ()  # An object with any other name is an ordinary answer.

    def detect(self, template: str) -> bool:
        return "ipython" in template  # This is the role that its templates give to a tool's result.

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        others = further_calls(use, '"; " call')
        return [f"opened: call {others}", *object_call_rules(use, terms, "parameters")]

    def text_or_calls(self, terms: LarkTerms) -> list[str]:
        """An answer is free text unless it begins with a brace."""
        return ["start: calls | TEXT", r"TEXT: /\s{0,8}[^\s{](?s:.*)/"]
