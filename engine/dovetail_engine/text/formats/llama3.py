"""Llama 3's tool calls, which are bare JSON objects at the start of the answer.

{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}
"""

import json

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import LarkTerms, ToolFormat
from dovetail_engine.text.formats.json_calls import further_calls, object_call_rules
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.json_calls import JsonCallParser
from dovetail_engine.text.tool_calls import CallSyntax


class Llama3CallParser(JsonCallParser):
    def _accepts(self, name: str) -> bool:
        """There is no opener, so only the name of an offered tool tells a call from other JSON."""
        return name in self._schemas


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

    def how_to_call(self) -> str:
        return 'answer with nothing but:\n{"name": <its name>, "parameters": <a JSON object>}'

    def write_call(self, call: Message) -> str:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
