"""Harmony, in which gpt-oss writes its thought, its answer and a call as messages on channels.

<|channel|>analysis<|message|>a thought<|end|><|start|>assistant
<|channel|>final<|message|>an answer<|return|>
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>

The recipient may also stand before the channel. A call ends the turn, so there is at most one.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from dovetail_engine.protocol.constraints import Phase, ToolUse
from dovetail_engine.text.formats.base import (
    ANY_TEXT,
    LarkTerms,
    NameSlot,
    ThinkingFormat,
    ToolFormat,
)
from dovetail_engine.text.formats.json_calls import JsonCallParser, one_call_rules
from dovetail_engine.text.messages import Message
from dovetail_engine.text.reasoning import ReasoningParser
from dovetail_engine.text.stops import open_prefix
from dovetail_engine.text.tool_calls import CallSyntax, ToolCallParser

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_RECIPIENT = "to=functions."
_CALL = _CHANNEL + _RECIPIENT
"""The call parser is given every call's header in this form, wherever its recipient stood."""
_HEADER_STARTS = _START, _CHANNEL, _RECIPIENT
_LONGEST_HEADER = 300
_NAME = re.compile(r"[\w.:/-]+")
_LEVELS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}


def _is_harmony(text: str | Collection[str]) -> bool:
    return all(marker in text for marker in (_START, _CHANNEL, _MESSAGE))


class _ChannelParser(ReasoningParser):
    """After the first thought, it takes the headers off the messages that follow."""

    def __init__(self, opener: str, closer: str, phase: Phase, exact: bool) -> None:
        super().__init__(opener, closer, phase, exact)
        self.filters_answer = True
        self._pending = ""
        self._in_header, self._thinking = True, False

    def feed(self, text: str) -> tuple[str, str]:
        reasoning, answer = super().feed(text)
        self._pending += answer
        parts, found = [reasoning, ""], True
        while found and self._pending:
            found = self._read_header() if self._in_header else self._read_body(parts)
        return parts[0], parts[1]

    def flush(self) -> tuple[str, str]:
        """A header or a close that was cut off is dropped."""
        reasoning, answer = super().flush()
        rest, self._pending = self._pending + answer, ""
        if self._in_header and rest.lstrip().startswith(_HEADER_STARTS):
            rest = ""
        reasoning = reasoning.partition(_END)[0]
        return (reasoning + rest, "") if self._thinking else (reasoning, rest)

    def _read_header(self) -> bool:
        text = self._pending.lstrip()
        header, ended, body = text.partition(_MESSAGE)
        if not text.startswith(_HEADER_STARTS) or len(header) > _LONGEST_HEADER:
            # What has no header is part of the answer.
            self._in_header = any(start.startswith(text) for start in _HEADER_STARTS)
        elif _RECIPIENT in header:
            self._pending, self._in_header = _CALL + text.partition(_RECIPIENT)[2], False
        elif ended:
            self._pending, self._in_header = body, False
            self._thinking = f"{_CHANNEL}analysis" in header
        return not self._in_header

    def _read_body(self, parts: list[str]) -> bool:
        body, ended, rest = self._pending.partition(_END)
        safe = len(body) if ended else open_prefix(body, _END)
        parts[not self._thinking] += body[:safe]
        self._pending = rest if ended else body[safe:]
        if ended:
            self._in_header, self._thinking = True, False
        return bool(ended)


class HarmonyThinkingFormat(ThinkingFormat):
    name = "harmony"
    opener, closer = f"{_CHANNEL}analysis{_MESSAGE}", f"{_END}{_START}assistant"
    markers = _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END
    turn_ends = "<|return|>", "<|call|>"
    reopener = f"{_CHANNEL}analysis"
    frames_answer = True

    def applies_to(self, added_tokens: Collection[str]) -> bool:
        """Other models end their turn with `<|end|>`."""
        return _is_harmony(added_tokens)

    def detect(self, template: str, added_tokens: Collection[str]) -> bool:
        return _is_harmony(template)

    def phase_after(self, header: str) -> Phase:
        return "inside" if header.endswith(self.opener) else "before"

    def variables(self, effort: str) -> dict[str, Any]:
        return {"reasoning_effort": _LEVELS.get(effort, "high")}

    def answer_header(self, terms: LarkTerms) -> str:
        return _header("final", terms)

    def parser(self, phase: Phase, exact: bool = False) -> ReasoningParser:
        return _ChannelParser(self.opener, self.closer, phase, exact)


def _header(channel: str, terms: LarkTerms) -> str:
    return f'{terms.marker(_CHANNEL)} "{channel}" {terms.marker(_MESSAGE)}'


class _CallParser(JsonCallParser):
    def _lead(self, char: str) -> None:
        self._start_head(char, self._header)

    def _header(self, char: str) -> None:
        """Reads from the name to the brace that opens the arguments."""
        head = self._head
        self._held.append(char)
        if char == "{" and head.rstrip().endswith(_MESSAGE) and (name := _NAME.match(head)):
            self._nesting.feed(char)
            self._open_arguments(name[0])
        elif len(head) > _LONGEST_HEADER:
            self._give_up()


class HarmonyFormat(ToolFormat):
    name = "harmony"
    syntax = CallSyntax()
    parser_class = _CallParser
    name_slots = (NameSlot(re.compile(rb"\s*" + re.escape(_CALL.encode())), b" ", b"<"),)

    @property
    def call_sign(self) -> str:
        return _RECIPIENT

    def detect(self, template: str) -> bool:
        return _is_harmony(template)

    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        def call(name: str, arguments: str) -> str:
            kind = f'{terms.marker(_CONSTRAIN)} "json" {terms.marker(_MESSAGE)}'
            return f"{json.dumps(name + ' ')} {kind} {arguments}"

        opened = f'opened: {terms.marker(_CHANNEL)} "commentary {_RECIPIENT}" call'
        return [opened, *one_call_rules(use, terms, call)]

    def text_or_calls(self, terms: LarkTerms) -> list[str]:
        close = f'{terms.marker(_END)} {terms.marker(_START)} "assistant"'
        preamble = f"{_header('commentary', terms)} TEXT {close}"
        return [f"start: {_header('final', terms)} TEXT | ({preamble})? calls", ANY_TEXT]

    def parser(self, use: ToolUse, answer_id: str) -> ToolCallParser:
        return self.parser_class(CallSyntax(_CALL), use, answer_id)

    def adapt_message(self, message: Message) -> Message:
        """The template reads a past thought as `thinking`, and refuses one beside other text."""
        rest = {key: value for key, value in message.items() if not key.startswith("reasoning")}
        if message.get("reasoning") and not (message["content"] and "tool_calls" in message):
            return rest | {"thinking": message["reasoning"]}
        return rest
