"""Reads calls in XML. Values are not escaped, so only what follows a tag tells it from text."""

import json
from collections.abc import Callable

import regex

from dovetail_engine.text.formats.xml_values import ValueType, parameter_type
from dovetail_engine.text.parsing.cursor import END, GAP, WHITESPACE, Reading, run_without
from dovetail_engine.text.parsing.dialect import Dialect
from dovetail_engine.text.parsing.json_object import call_in
from dovetail_engine.text.parsing.json_repair import repaired
from dovetail_engine.text.tool_calls import ReadingCallParser

OPENER = "<tool_call>"
CLOSER = "</tool_call>"
FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"


def _tag(kind: str) -> str:
    """`<kind=name>`, also with quotes, with `name=`, or with a line's end in place of `>`."""
    return rf"<{kind}(?:=| name=)(?P<name>[^<>\n]{{1,256}})[>\n]"


_JSON_IN_TAGS = Dialect(FUNCTION_END, CLOSER, OPENER, rejoins=True)
_WRAPPED_JSON = Dialect(CLOSER, OPENER)

_TEXT = run_without("<")
_LINE = run_without("<\n")
_OPENER = regex.compile(OPENER)
_CLOSER = regex.compile(CLOSER)
_ANY_MARKER = regex.compile(f"{OPENER}|{CLOSER}")
_HEAD = regex.compile(f"(?:{OPENER}{GAP}){{1,2}}{_tag('function')}")
_HEAD_WITHOUT_TAG = regex.compile(
    rf"{OPENER}{GAP}<?(?:function=)?(?P<name>[\w.:/-]{{1,128}})>?{GAP}(?P<next>{PARAMETER})"
)
_BARE_HEAD = regex.compile(
    rf"{_tag('function')}{GAP}(?P<next><parameter[= ]|{FUNCTION_END}|{CLOSER}|\{{)"
)
_JSON_HEAD = regex.compile(
    rf'{OPENER}{GAP}\{{{GAP}"name"{GAP}:{GAP}"(?P<name>[^"\\\s]{{1,128}})"{GAP},'
    rf'{GAP}"(?:arguments|parameters)"{GAP}:{GAP}(?P<next>\{{)'
)
_JSON_START = regex.compile(rf"{OPENER}{GAP}\{{")
_PARAMETER = regex.compile(_tag("parameter"))
_UNCLOSED_TAG = regex.compile(rf"{PARAMETER}(?P<name>[\w.-]{{1,128}})[=:]")
_PLAIN_TAG = regex.compile(r"<(?P<name>[\w.-]{1,128})>")
_ANY_TAG = regex.compile(
    r"<(?:function|parameter)=[^<>\n]{0,256}[>\n]|</(?:function|parameter|tool_call)>"
)
_TAIL = regex.compile(rf"{FUNCTION_END}|{PARAMETER_END}|\}}")
_LATE_PARAMETER = regex.compile(f"{FUNCTION_END}{GAP}{PARAMETER}")
_FUNCTION_END = regex.compile(f"{FUNCTION_END}|{CLOSER}")
_NEXT_CALL = regex.compile(
    rf"{OPENER}{GAP}(?:{FUNCTION}|\{{)|{_tag('function')}{GAP}(?:{PARAMETER}|{FUNCTION_END})"
)
_NEWLINE = regex.compile(r"\r?\n")
_EXACT_END = regex.compile(f"\n{PARAMETER_END}")

_WHAT_FOLLOWS_A_VALUE = f"{GAP}(?:{PARAMETER}|(?:{FUNCTION_END}{GAP})?(?:{CLOSER}|{END}))"
_SURE_END = regex.compile(PARAMETER_END + _WHAT_FOLLOWS_A_VALUE)
_MISNAMED_END = regex.compile(
    rf"(?P<tag></(?P<name>[\w.-]{{1,128}})(?: ?>|\n)){_WHAT_FOLLOWS_A_VALUE}"
)
_DOUBLED_END = regex.compile(
    f"{PARAMETER_END}(?:{GAP}(?:{PARAMETER_END}|{FUNCTION_END})){{1,4}}{_WHAT_FOLLOWS_A_VALUE}"
)
_END_TAG = regex.compile(r"(?P<tag></(?P<name>[\w.-]{1,128})>)")
_PARAMETER_END = regex.compile(PARAMETER_END)
_POSSIBLE_END = regex.compile(f"{PARAMETER_END}|{FUNCTION_END}|{CLOSER}")
_QUOTED_CALL = regex.compile(f"{_tag('function')}{GAP}{PARAMETER}")
_QUOTED_CALL_END = regex.compile(FUNCTION_END)


def _name_in(tag: regex.Match | None) -> str:
    return tag["name"].strip().strip("\"'").strip() if tag else ""


def _length_before_next(head: regex.Match) -> int:
    return len(head[0]) - len(head.groupdict().get("next", ""))


class XmlCallParser(ReadingCallParser):
    """Streams a call's parameters as JSON. It also accepts a call that is written as JSON."""

    _seen_names: set[str]
    """The parameters that the call has had so far."""
    _in_plain_tag: bool
    """Whether the value was opened as `<name>`, in place of `<parameter=name>`."""

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        in_markup = False  # Until a call has been attempted, its tags are ordinary words.
        while not self.done and (yield from cursor.stream(_TEXT, self._pass_on)) != END:
            if (yield from self._read_call()):
                in_markup = True
            elif opener := (yield from cursor.skip(_OPENER)):
                in_markup = True
                self._pass_on(opener)
            elif in_markup and (tag := (yield from cursor.skip(_ANY_TAG))):
                self._drop(tag)
            else:
                self._pass_on(cursor.take(1))

    def _read_call(self) -> Reading[bool]:
        """Returns false, and takes nothing, if no call starts here."""
        cursor = self._cursor
        if head := (yield from self._find_head()):
            cursor.take(_length_before_next(head))
            self._begin(self._offered(_name_in(head)), "")
            yield from self._read_function()
        elif head := (yield from cursor.match(_JSON_HEAD)):
            cursor.take(_length_before_next(head))
            self._begin(head["name"], "")
            if (yield from self._read_arguments(_WRAPPED_JSON)):
                self._end()
        elif (yield from cursor.match(_JSON_START)):
            yield from self._read_whole_object()
        else:
            return False
        if not self.done:
            yield from self._skip_tail(_TAIL, _CLOSER)
        return True

    def _find_head(self) -> Reading[regex.Match | None]:
        """Without its opener or its tag, only the name of an offered tool tells a call."""
        cursor = self._cursor
        head = yield from cursor.match(_HEAD)
        if _name_in(head):
            return head
        head = yield from cursor.match(_HEAD_WITHOUT_TAG)
        if not head and not self._in_code:
            head = yield from cursor.match(_BARE_HEAD)
        return head if self._offered(_name_in(head)) in self._schemas else None

    def _read_whole_object(self) -> Reading[None]:
        opener = self._cursor.take(len(OPENER))
        parts: list[str] = []
        yield from self._cursor.stream_until(_ANY_MARKER, _TEXT, parts.append)
        text = "".join(parts)
        was_cut = self._cursor.cut_off and not self._cursor.unread
        if call := call_in(text if was_cut else repaired(text) or ""):
            self._begin(call.name, call.arguments)
            self._end()
        else:
            self._pass_on(opener + text)

    def _read_function(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.gather(WHITESPACE)
        if (yield from cursor.peek()) == "{":
            if (yield from self._read_arguments(_JSON_IN_TAGS)):
                self._end()
            return
        self._extend("{")
        self._seen_names = set()
        aside: list[str] = []  # Text between the tags, which becomes content.
        while (yield from cursor.stream(_TEXT, aside.append)) != END:
            if name := (yield from self._take_parameter_tag()):
                if not (yield from self._read_parameter(name)):
                    return
            elif (yield from cursor.match(_LATE_PARAMETER)):
                cursor.take(len(FUNCTION_END))
            elif (yield from cursor.match(_FUNCTION_END)) or (yield from cursor.match(_NEXT_CALL)):
                break
            elif not (yield from cursor.skip(_ANY_TAG)):
                aside.append(cursor.take(1))
        else:  # The turn has ended, which after a whole parameter only leaves out the end tags.
            if cursor.cut_off or not self._seen_names or "<" in "".join(aside):
                return
        self._extend("}")
        self._end()
        self._pass_on("".join(aside).strip())

    def _is_due(self, name: str) -> bool:
        return name not in self._seen_names and (name in self._parameters or not self._parameters)

    def _take_parameter_tag(self) -> Reading[str]:
        tag = yield from self._cursor.match(_UNCLOSED_TAG)
        if _name_in(tag) not in self._parameters or not tag:
            tag = yield from self._cursor.match(_PARAMETER)
        self._in_plain_tag = not tag
        if not tag:
            tag = yield from self._cursor.match(_PLAIN_TAG)
            tag = tag if _name_in(tag) in self._parameters else None
        if tag and (name := _name_in(tag)):
            self._cursor.take(len(tag[0].removesuffix("\n")))
            return name
        return ""

    def _read_parameter(self, name: str) -> Reading[bool]:
        """Only a value that is sure to be a string is streamed."""
        kind: ValueType = parameter_type(self._schemas.get(self._tool_name), name)
        comma = ", " if self._seen_names else ""
        self._extend(f"{comma}{json.dumps(name, ensure_ascii=False)}: ")
        self._seen_names.add(name)
        if kind.only_text:
            self._extend('"')
            ended = yield from self._read_value(name, self._extend_string)
            self._extend('"' if ended else "")
        else:
            parts: list[str] = []
            ended = yield from self._read_value(name, parts.append)
            self._extend(kind.as_json("".join(parts)) if ended else "")
        return ended

    def _extend_string(self, text: str) -> None:
        self._extend(json.dumps(text, ensure_ascii=False)[1:-1])

    def _read_value(self, name: str, add: Callable[[str], object]) -> Reading[bool]:
        """The newline after the start tag and the one before the end tag are no part of a value."""
        cursor = self._cursor
        if self._exact:
            yield from cursor.skip(_NEWLINE)
            yield from cursor.stream_until(_EXACT_END, _LINE, add)
            return bool((yield from cursor.skip(_EXACT_END)))
        on_own_lines = starts_line = bool((yield from cursor.skip(_NEWLINE)))
        newline = ""
        while (char := (yield from cursor.peek())) != END:
            if char == "\n":
                add(newline)
                newline = cursor.take(1)
                starts_line = True
                continue
            if char != "<":
                add(newline)
                yield from cursor.stream(_LINE, add)
            else:
                text = yield from self._read_tag(name, starts_line, on_own_lines)
                if text is None:
                    return True
                add(newline + text)
            newline = ""
            starts_line = False
        return False

    def _read_tag(self, name: str, starts_line: bool, on_own_lines: bool) -> Reading[str | None]:
        """Reads from a `<`. Returns the text that it took, or None if the value ends."""
        cursor = self._cursor
        stands_alone = starts_line or not on_own_lines
        if (yield from cursor.match(_SURE_END)):
            cursor.take(len(PARAMETER_END))
            return None
        if stands_alone and (yield from cursor.match(_DOUBLED_END)):
            return None
        tag = yield from cursor.match(_END_TAG if self._in_plain_tag else _MISNAMED_END)
        if tag and tag["name"] in (name, "parameter", "parameters", "param"):
            cursor.take(len(tag["tag"]))
            return None
        if stands_alone and (yield from self._is_at_due_parameter()):
            return None
        if (yield from cursor.match(_QUOTED_CALL)):
            parts: list[str] = []
            yield from cursor.stream_until(_QUOTED_CALL_END, _TEXT, parts.append)
            return "".join(parts) + cursor.take(len(FUNCTION_END))
        if tag := (yield from cursor.skip(_POSSIBLE_END)):
            return (yield from self._read_doubtful_end(tag))
        return cursor.take(1)

    def _is_at_due_parameter(self) -> Reading[bool]:
        name = _name_in((yield from self._cursor.match(_PARAMETER)))
        return bool(name) and self._is_due(name)

    def _read_doubtful_end(self, tag: str) -> Reading[str | None]:
        """An end tag is text if the value's own end tag comes before anything else begins."""
        cursor = self._cursor
        parts = [tag]
        while (yield from cursor.stream(_TEXT, parts.append)) != END:
            if (yield from cursor.match(_PARAMETER_END)):
                text = "".join(parts)
                cursor.put_back("\n" if text.endswith("\n") else "")
                return text.removesuffix("\n")
            stands_alone = parts[-1].endswith("\n") or len(parts) == 1
            if stands_alone and (yield from self._is_at_due_parameter()):
                break
            if (yield from cursor.match(_NEXT_CALL)):
                break
            parts.append(cursor.take(1))
        cursor.put_back("".join(parts))
        return None
