"""The tool calls of Mistral's newer models, in which the name stands outside the JSON.

[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}
"""

import json
import re

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.formats.base import JSON_NAME, LarkTerms, NameSlot
from dovetail_engine.text.formats.json_calls import further_calls, one_call_rules
from dovetail_engine.text.formats.mistral import TOOL_CALLS, MistralFamilyFormat
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.json_calls import JsonCallParser
from dovetail_engine.text.tool_calls import CallSyntax

_ARGS = "[ARGS]"
_HEAD = re.compile(r"([\w.:/-]+)(?:\[CALL_ID\])?\w*\[ARGS\]\s*")
_HEAD_SO_FAR = re.compile(r"[\w.:/\[\]-]{1,200}\s{0,200}")


class MistralArgsCallParser(JsonCallParser):
    """Also accepts a call that is written as a whole JSON object."""

    def _lead(self, char: str) -> None:
        if _HEAD_SO_FAR.fullmatch(char):
            self._start_head(char, self._name)
        else:
            super()._lead(char)

    def _name(self, char: str) -> None:
        """Reads the name and the optional id, up to the brace that opens the arguments."""
        head = self._head
        self._held_back.append(char)
        if char == "{" and (found := _HEAD.fullmatch(head)):
            self._nesting.feed(char)
            self._open_arguments(found[1])
        elif not _HEAD_SO_FAR.fullmatch(head + char):
            self._give_up()


class MistralArgsFormat(MistralFamilyFormat):
    name = "mistral_args"
    markers = (TOOL_CALLS, "[CALL_ID]", _ARGS)
    syntax = CallSyntax(TOOL_CALLS)
    parser_class = MistralArgsCallParser
    name_slots = (NameSlot(re.compile(rb"\s*\[TOOL_CALLS\]\s*(?=[^\s{\[])"), b"["), JSON_NAME)

    def detect(self, template: str) -> bool:
        return _ARGS in template

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        def call(name: str, arguments: str) -> str:
            return f"{json.dumps(name)} {terms.marker(_ARGS)} {arguments}"

        others = further_calls(use, f"{terms.marker(TOOL_CALLS)} call")
        return [f"opened: call {others}", *one_call_rules(use, terms, call)]

    def write_call(self, call: Message) -> str:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        return f"{TOOL_CALLS}{name}{_ARGS}{json.dumps(arguments, ensure_ascii=False)}"
