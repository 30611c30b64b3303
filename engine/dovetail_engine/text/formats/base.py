"""What a tool-call format or a thinking format must say about itself."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from dovetail_engine.protocol.constraints import Phase, Tool, ToolUse
from dovetail_engine.text.messages import Message
from dovetail_engine.text.parsing.later_thoughts import AnswerParts, AnswerReader, LaterThoughts
from dovetail_engine.text.reasoning import ReasoningParser
from dovetail_engine.text.tool_calls import CallSyntax, ToolCallParser

ANY_TEXT = r"TEXT: /(?s:.*)/"
RESULT_OPENER = "<tool_response>"
RESULT_CLOSER = "</tool_response>"


class LarkTerms(Protocol):
    """The parts of a Lark grammar that depend on the tokenizer, which the compiler supplies."""

    def marker(self, text: str) -> str:
        """Returns the term for a marker: its special token if it has one, or else its text."""

    def arguments(self, tool: Tool) -> str:
        """Returns the body of a rule that matches the tool's arguments as JSON."""


class NameSlot(NamedTuple):
    """Where a call holds the name of its tool."""

    before: re.Pattern[bytes]
    """It matches a parser's `opening`, up to the name."""
    after: bytes
    or_after: bytes = b""


JSON_NAME = NameSlot(
    re.compile(rb'[^{]*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"'), b'"'
)


class MarkerFormat:
    """A format holds no state, so one instance serves every request."""

    name: str
    markers: tuple[str, ...] = ()
    """The parser must see these, so they are decoded even if they are special tokens."""
    turn_ends: tuple[str, ...] = ()
    """These end the model's turn, though its config may not say so."""
    stray_markers: tuple[str, ...] = ()
    """These are never content. Each starts with `<`."""

    def applies_to(self, added_tokens: Collection[str]) -> bool:
        """Whether its markers have that meaning in a tokenizer with these added tokens."""
        return True

    def reserves(self, spelling: str) -> bool:
        """Whether an added token is a control token, even if it is not flagged as special.

        A user or a tool that spells such a token gets plain text.
        """
        return spelling in self.markers


class ThinkingFormat(MarkerFormat):
    """A thought that stands between two markers, before the answer."""

    opener: str
    closer: str
    effort_levels: Mapping[str, str] = MappingProxyType({})
    """If the model always thinks, what its template calls each `reasoning_effort`."""
    reopener = ""
    """If the markers also serve other messages, only this is forbidden after a thought."""
    frames_answer = False
    """Whether the answer has an `answer_header`."""
    markers_are_words = True
    """Whether an answer may talk about the markers, and spell them as it does so."""

    def detect(self, template: str, added_tokens: Collection[str]) -> bool:
        """Whether a model with this chat template and these added tokens thinks in this format."""
        return self.opener in template or self.opener in added_tokens

    def phase_after(self, header: str) -> Phase:
        """Returns the phase in which the prompt leaves the model.

        `header` is only what the template wrote after the last message, because earlier text may
        quote the markers.
        """
        opened = header.rfind(self.opener)
        closed = header.rfind(self.closer)
        return "after" if closed > opened else "inside" if opened >= 0 else "before"

    def answer_header(self, terms: LarkTerms) -> str:
        """Returns the Lark term for what the model writes before an answer."""
        return ""

    def parser(self, phase: Phase, exact: bool = False) -> ReasoningParser:
        return ReasoningParser(self.opener, self.closer, phase, exact)

    def answer_reader(self, parts: AnswerParts, use: ToolUse | None) -> AnswerReader:
        """Returns the reader of what follows the first thought."""
        return LaterThoughts(parts, self.opener, self.closer, self.markers_are_words)


class ToolFormat(MarkerFormat, ABC):
    """How a model writes its tool calls.

    What a chat template would drop of tools, calls and results, the format writes as text itself.
    So the model is always shown the format in which its answer is read.
    """

    syntax: CallSyntax
    parser_class: type[ToolCallParser]
    name_slots: tuple[NameSlot, ...] = (JSON_NAME,)

    @property
    def call_sign(self) -> str:
        """What must not be written where a call is forbidden."""
        return self.syntax.opener

    @abstractmethod
    def detect(self, template: str) -> bool:
        """Whether a model with this chat template writes its calls in this format."""

    @abstractmethod
    def call_rules(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        """Returns the Lark rules that define `opened`, which is all that follows the first opener.

        It matches one call, or several if `use.parallel` is true.
        """

    def grammar(self, use: ToolUse, terms: LarkTerms) -> list[str]:
        """Returns the Lark rules that define `calls`, which is an answer that holds only calls."""
        opener = terms.marker(self.syntax.opener) if self.syntax.opener else ""
        return [f"calls: {opener} opened", *self.call_rules(use, terms)]

    def text_or_calls(self, terms: LarkTerms) -> list[str]:
        """Returns the start rule for an answer that is free text until it begins a call."""
        opener = terms.marker(self.syntax.opener)
        if opener.startswith("<"):  # This is a special token, which TEXT cannot match.
            return ["start: TEXT calls?", ANY_TEXT]
        return ["start: TEXT | preamble opened", f"preamble[lazy]: TEXT {opener}", ANY_TEXT]

    def parser(self, use: ToolUse, answer_id: str, exact: bool = False) -> ToolCallParser:
        return self.parser_class(self.syntax, use, answer_id, exact)

    def adapt_message(self, message: Message) -> Message:
        """Returns a past message in the form that this format's templates accept."""
        return message

    def text_before_call(self, before: str, text: str) -> str | None:
        """Puts the assistant's text before the call that a rendered prompt has just opened."""
        at = before.rfind(self.syntax.opener) if self.syntax.opener else -1
        if at < 0:
            return None
        gap = "\n" if before[:at].endswith("\n") else ""
        return before[:at] + text + gap + before[at:]

    def write_tools(self, tools: Sequence[Any]) -> str:
        """Returns the system text that lists the tools and says how to call one."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        how = self.how_to_call()
        return f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, {how}"

    def how_to_call(self) -> str:
        example = {"function": {"name": "its_name", "arguments": {"a_parameter": "its value"}}}
        return f"write:\n{self.write_call(example)}"

    @abstractmethod
    def write_call(self, call: Message) -> str:
        """Returns a past call as the model would have written it."""

    def write_result(self, content: str) -> str:
        """Returns a tool's result as the text of a user's message."""
        return f"{RESULT_OPENER}\n{content}\n{RESULT_CLOSER}"
