"""Reads Harmony's messages: it takes their headers off, and sorts them by channel and recipient."""

import json
from collections.abc import Callable, Collection

import regex

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.text.parsing.cursor import END, GAP, WHITESPACE, Reading, any_of, run_without
from dovetail_engine.text.parsing.dialect import Dialect
from dovetail_engine.text.parsing.json_repair import repaired
from dovetail_engine.text.parsing.later_thoughts import AnswerParts, AnswerReader
from dovetail_engine.text.reasoning import ReasoningParser
from dovetail_engine.text.stops import open_prefix
from dovetail_engine.text.tool_calls import ReadingCallParser, offered_name

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
MESSAGE_END = "<|end|>"
RECIPIENT = "to=functions."

_BOUNDARIES = MESSAGE_END, START, CHANNEL
_IN_HEADER = any_of([START, CHANNEL, CONSTRAIN])
_LONGEST_HEADER = 300
_NAME = r"[\w.:/-]"

_TEXT = run_without("<")
_BOUNDARY = regex.compile(any_of(_BOUNDARIES))
_MESSAGE = regex.compile(any_of([MESSAGE]))
_MESSAGE_END = regex.compile(any_of([MESSAGE_END]))
_HEADER_START = regex.compile(
    rf"{any_of([START, CHANNEL, CONSTRAIN, MESSAGE])}|(?:assistant)?{GAP}(?:to=\w|{_IN_HEADER})"
)
_HEADER_END = regex.compile(any_of([MESSAGE, MESSAGE_END, START, END]))
_HEADER_WORDS = regex.compile(
    rf"(?:{any_of([CHANNEL])}\w*\Z|{any_of([START])}\w*\Z|{any_of([CONSTRAIN])}\s*\w*"
    rf"|{_IN_HEADER}|\s|assistant|(?<=\>|assistant)(?:analysis|commentary|final)"
    rf"|(?:to=|functions\.){_NAME}*(?:\s+json\b)?|json(?=\s*\{{|\Z))*"
)
_CHANNEL_NAME = regex.compile("(?r)analysis|commentary|final")
_RECIPIENTS = regex.compile(rf"(?:to=\s*[\"']?|(?=functions\.))({_NAME}+)")
_NO_TOOLS = ("assistant", "user", "all")
_JOINED_WORD = regex.compile(r"\.?(?:json|commentary|analysis)\Z")

_ARGUMENTS = Dialect(*_BOUNDARIES, rejoins=True)
_CALL_HEAD = regex.compile(
    rf"{any_of([CHANNEL + RECIPIENT])}(?P<name>{_NAME}{{1,{_LONGEST_HEADER}}}){any_of([MESSAGE])}"
    rf"{GAP}(?:```\w{{0,16}}\s{{1,64}})?(?P<next>[^\s`])"
)
_CALL_TAIL = regex.compile(r"[}\]]|```")


class FirstThoughtParser(ReasoningParser):
    """A thought also ends where the model writes only a part of the way to its next message."""

    def flush(self) -> tuple[str, str]:
        """A close that was cut off is dropped."""
        reasoning, answer = super().flush()
        return reasoning.partition(MESSAGE_END)[0], answer

    def _partition(self, text: str) -> tuple[str, str, str]:
        # A grammar and a forced close both count on the whole closer.
        found = None if self._exact or self.forcing else _BOUNDARY.search(text, concurrent=False)
        if not found:
            return super()._partition(text)
        thought = text[: found.start()]
        rest = text[found.start() :]
        if rest.startswith(self.closer):
            return thought, self.closer, rest.removeprefix(self.closer)
        return (text, "", "") if self.closer.startswith(rest) else (thought, found[0], rest)

    def _closer_start(self, text: str) -> int:
        return min(open_prefix(text, marker) for marker in (self.closer, START, CHANNEL))


class HarmonyMessages(AnswerReader):
    """Passes a call on with its header in one form, wherever its recipient stood."""

    def __init__(self, parts: AnswerParts, use: ToolUse | None) -> None:
        super().__init__(parts)
        self._may_call = use is not None and use.choice != "none"
        self._names: Collection[str] = {tool.name for tool in use.tools} if use else ()
        self._header = ""

    @property
    def call_opening(self) -> str:
        return self._header and self._header + self._cursor.unread

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while (yield from cursor.peek()) != END:
            blank = yield from cursor.gather(WHITESPACE)
            if (yield from cursor.skip(_MESSAGE_END)):
                continue
            if (yield from cursor.match(_HEADER_START)):
                yield from self._read_message((yield from self._read_header()))
            else:  # What has no header is part of the answer.
                self._parts.add_answer(blank)
                yield from self._read_body(self._parts.add_answer)

    def _read_header(self) -> Reading[str]:
        """If a header lacks its last marker, its body starts after the words that headers have."""
        cursor = self._cursor
        self._header = "" if (yield from cursor.match(_MESSAGE)) else cursor.take(1)
        while len(self._header) < _LONGEST_HEADER and not (yield from cursor.match(_HEADER_END)):
            if (yield from cursor.peek()) == "{" and self._recipient(self._header):
                break
            self._header += cursor.take(1)
        header = self._header
        self._header = ""
        if (yield from cursor.skip(_MESSAGE)):
            return header
        words = _HEADER_WORDS.match(header)[0]
        cursor.put_back(header.removeprefix(words))
        return words

    @staticmethod
    def _recipient(header: str) -> str:
        return next((name for name in _RECIPIENTS.findall(header) if name not in _NO_TOOLS), "")

    def _tool_name(self, recipient: str) -> str:
        """The model also knows tools of its own, such as `python`, which are not on offer."""
        for written in (recipient, _JOINED_WORD.sub("", recipient)):
            if (name := offered_name(written, self._names)) in self._names:
                return name
        return recipient.removeprefix("functions.") if recipient.startswith("functions.") else ""

    def _read_message(self, header: str) -> Reading[None]:
        parts = self._parts
        recipient = self._recipient(header)
        channel = _CHANNEL_NAME.search(header)
        if self._may_call and (name := self._tool_name(recipient)):
            yield from self._read_call(name)
        elif recipient:
            body: list[str] = []
            yield from self._read_body(body.append)
            parts.add_unmade_call(recipient.removeprefix("functions."), "".join(body))
        elif channel and channel[0] == "analysis":
            self.thinking = True
            yield from self._read_body(parts.add_reasoning)
            self.thinking = False
        else:
            yield from self._read_body(parts.add_answer)

    def _read_body(self, sink: Callable[[str], object]) -> Reading[None]:
        yield from self._cursor.stream_until(_BOUNDARY, _TEXT, sink)

    def _read_call(self, name: str) -> Reading[None]:
        """The call's parser is shown each marker, to tell whether it is part of a string."""
        cursor = self._cursor
        parts = self._parts
        parts.add_answer(f"{CHANNEL}{RECIPIENT}{name}{MESSAGE}")
        while found := (yield from cursor.stream_until(_BOUNDARY, _TEXT, parts.add_answer)):
            parts.add_answer(found[0])
            if not parts.in_call:
                break
            cursor.take(len(found[0]))


def _arguments_in(body: str) -> str | None:
    """Returns the arguments in a body that is empty, null, or an object inside a JSON string."""
    try:
        value = json.loads(body.strip() or "null")
        text = "{}" if value is None else value
        text.encode()  # Only a string can be encoded, and only if it has no lone surrogate.
    except (ValueError, AttributeError, RecursionError):
        return None
    return repaired(text) if text.lstrip().startswith("{") else None


class HarmonyCallParser(ReadingCallParser):
    """Reads the calls that `HarmonyMessages` passes on."""

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while not self.done:
            head = yield from cursor.stream_until(_CALL_HEAD, _TEXT, self._pass_on)
            if not head:
                return
            cursor.take(len(head[0]) - len(head["next"]))
            yield from self._read_call(head["name"], head["next"])

    def _read_call(self, name: str, first_char: str) -> Reading[None]:
        """A body that stands for no object is content."""
        cursor = self._cursor
        if first_char == "{" or (first_char == END and cursor.cut_off):
            self._begin(name, "")
            if first_char == END or not (yield from self._read_arguments(_ARGUMENTS)):
                return
        else:
            body: list[str] = []
            yield from cursor.stream_until(_BOUNDARY, _TEXT, body.append)
            arguments = _arguments_in("".join(body))
            if not arguments:
                self._pass_on("".join(body))
                return
            self._begin(name, arguments)
        self._end()
        if not self.done:
            yield from self._skip_tail(_CALL_TAIL, _BOUNDARY)
