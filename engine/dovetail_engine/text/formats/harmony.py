"""Harmony, in which gpt-oss writes its thought, its answer and a call as messages on channels.

<|channel|>analysis<|message|>a thought<|end|><|start|>assistant
<|channel|>final<|message|>an answer<|return|>
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>

The recipient may also stand before the channel. A call ends the turn, so there is at most one.
"""

import json
import re
from collections.abc import Collection
from types import MappingProxyType

from dovetail_engine.protocol.constraints import Phase, ToolUse
from dovetail_engine.protocol.params import EFFORTS
from dovetail_engine.text.formats.base import (
    ANY_TEXT,
    LarkTerms,
    NameSlot,
    ThinkingFormat,
    ToolFormat,
)
from dovetail_engine.text.formats.json_calls import one_call_rules
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.harmony_messages import (
    CHANNEL,
    CONSTRAIN,
    MESSAGE,
    MESSAGE_END,
    RECIPIENT,
    START,
    FirstThoughtParser,
    HarmonyCallParser,
    HarmonyMessages,
)
from dovetail_engine.text.parsing.later_thoughts import AnswerParts, AnswerReader
from dovetail_engine.text.reasoning import ReasoningParser
from dovetail_engine.text.tool_calls import CallSyntax

_LEVELS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
_ASSISTANT = f"{START}assistant"


def _is_harmony(text: str | Collection[str]) -> bool:
    return all(marker in text for marker in (START, CHANNEL, MESSAGE))


class HarmonyThinkingFormat(ThinkingFormat):
    name = "harmony"
    opener = f"{CHANNEL}analysis{MESSAGE}"
    closer = f"{MESSAGE_END}{START}assistant"
    markers = START, CHANNEL, CONSTRAIN, MESSAGE, MESSAGE_END
    turn_ends = "<|return|>", "<|call|>"
    stray_markers = (*markers, *turn_ends)
    reopener = f"{CHANNEL}analysis"
    frames_answer = True
    effort_levels = MappingProxyType(dict.fromkeys(EFFORTS, "high") | _LEVELS)

    def applies_to(self, added_tokens: Collection[str]) -> bool:
        """Other models end their turn with `<|end|>`."""
        return _is_harmony(added_tokens)

    def detect(self, template: str, added_tokens: Collection[str]) -> bool:
        return _is_harmony(template)

    def phase_after(self, header: str) -> Phase:
        return "inside" if header.endswith(self.opener) else "before"

    def answer_header(self, terms: LarkTerms) -> str:
        return _header("final", terms)

    def parser(self, phase: Phase, exact: bool = False) -> ReasoningParser:
        return FirstThoughtParser(self.opener, self.closer, phase, exact)

    def answer_reader(self, parts: AnswerParts, use: ToolUse | None) -> AnswerReader:
        return HarmonyMessages(parts, use)


def _header(channel: str, terms: LarkTerms) -> str:
    return f'{terms.marker(CHANNEL)} "{channel}" {terms.marker(MESSAGE)}'


class HarmonyFormat(ToolFormat):
    name = "harmony"
    syntax = CallSyntax()
    parser_class = HarmonyCallParser
    name_slots = (NameSlot(re.compile(rb"(?s).*?" + re.escape(RECIPIENT.encode())), b" ", b"<"),)

    @property
    def call_sign(self) -> str:
        return RECIPIENT

    def detect(self, template: str) -> bool:
        return _is_harmony(template)

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        def call(name: str, arguments: str) -> str:
            kind = f'{terms.marker(CONSTRAIN)} "json" {terms.marker(MESSAGE)}'
            return f"{json.dumps(name + ' ')} {kind} {arguments}"

        opened = f'opened: {terms.marker(CHANNEL)} "commentary {RECIPIENT}" call'
        return [opened, *one_call_rules(use, terms, call)]

    def text_or_calls(self, terms: LarkTerms) -> list[str]:
        close = f'{terms.marker(MESSAGE_END)} {terms.marker(START)} "assistant"'
        preamble = f"{_header('commentary', terms)} TEXT {close}"
        return [f"start: {_header('final', terms)} TEXT | ({preamble})? calls", ANY_TEXT]

    def adapt_message(self, message: Message) -> Message:
        """The template reads a past thought as `thinking`."""
        rest = {key: value for key, value in message.items() if not key.startswith("reasoning")}
        return rest | {"thinking": message["reasoning"]} if message.get("reasoning") else rest

    def text_before_call(self, before: str, text: str) -> str | None:
        """It is a message of its own, on the commentary channel."""
        earlier, start, header = before.rpartition(_ASSISTANT)
        if not start or MESSAGE in header:
            return None
        return f"{earlier}{start}{CHANNEL}commentary{MESSAGE}{text}{MESSAGE_END}{start}{header}"

    def how_to_call(self) -> str:
        return f"send its arguments as JSON on the commentary channel, with {RECIPIENT}its_name"

    def write_call(self, call: Message) -> str:
        """The call stands in the content of a message, so it ends that and begins its own."""
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        header = f"{CHANNEL}commentary {RECIPIENT}{name} {CONSTRAIN}json{MESSAGE}"
        return f"{MESSAGE_END}{_ASSISTANT}{header}{json.dumps(arguments, ensure_ascii=False)}"
