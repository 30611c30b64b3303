"""Reads Gemma 4's calls, whose arguments are like JSON but for their quotes."""

import regex

from dovetail_engine.text.parsing.cursor import END, GAP, Reading, run_without
from dovetail_engine.text.parsing.dialect import Dialect
from dovetail_engine.text.parsing.json_object import call_in
from dovetail_engine.text.parsing.json_repair import repaired
from dovetail_engine.text.tool_calls import ReadingCallParser

OPENER = "<|tool_call>"
CLOSER = "<tool_call|>"
QUOTE = '<|"|>'

_DIALECT = Dialect(CLOSER, OPENER, quote=QUOTE, opener=OPENER, rejoins=True)
_OPEN = regex.escape(OPENER)
_CLOSE = regex.escape(CLOSER)
_NAME = r"(?P<name>[\w.:/-]{1,128})"

_TEXT = run_without("<c")
_UNTIL_MARKER = run_without("<")
_CLOSER = regex.compile(_CLOSE)
_ANY_MARKER = regex.compile(f"{_OPEN}|{_CLOSE}")
_TAIL = regex.compile(r"[}\])]")
_HEAD = regex.compile(
    rf"(?:{_OPEN}{GAP}){{1,2}}(?P<call>call{GAP}:|call\s|:)?{GAP}{_NAME}{GAP}(?P<next>[{{(]|{_CLOSE})"
)
_SEPARATOR = regex.compile(f"[,;]{GAP}{_OPEN}")
_BARE_HEAD = regex.compile(rf"call:{_NAME}(?P<next>[{{(])")
_JSON_START = regex.compile(rf"{_OPEN}{GAP}\{{")


class Gemma4CallParser(ReadingCallParser):
    """Streams a call's arguments as JSON."""

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while not self.done and (yield from cursor.stream(_TEXT, self._pass_on)) != END:
            if head := (yield from self._find_head()):
                yield from self._read_call(head)
            elif (yield from cursor.match(_JSON_START)):
                yield from self._read_whole_object()
            else:
                self._pass_on(cursor.take(1))

    def _name_in(self, head: regex.Match) -> str:
        return self._offered(head["name"].removesuffix(":"))

    def _find_head(self) -> Reading[regex.Match | None]:
        """If a part of the head is missing, only the name of an offered tool tells a call."""
        head = yield from self._cursor.match(_HEAD)
        if head and head["call"] and head["next"] != CLOSER and self._name_in(head):
            return head
        if not head and not self._in_code:
            head = yield from self._cursor.match(_BARE_HEAD)
        return head if head and self._name_in(head) in self._schemas else None

    def _read_call(self, head: regex.Match) -> Reading[None]:
        self._cursor.take(len(head[0]) - len(head["next"]))
        has_arguments = head["next"] != CLOSER
        self._begin(self._name_in(head), "" if has_arguments else "{}")
        if not has_arguments or (yield from self._read_arguments(_DIALECT)):
            self._end()
        if not self.done:
            yield from self._skip_tail(_TAIL, _CLOSER)
            if (yield from self._cursor.match(_SEPARATOR)):
                self._cursor.take(1)

    def _read_whole_object(self) -> Reading[None]:
        opener = self._cursor.take(len(OPENER))
        parts: list[str] = []
        ended = yield from self._cursor.stream_until(_ANY_MARKER, _UNTIL_MARKER, parts.append)
        text = "".join(parts)
        if ended and (call := call_in(repaired(text, _DIALECT) or "")):
            self._begin(call.name, call.arguments)
            self._end()
        else:
            self._pass_on(opener + text)
