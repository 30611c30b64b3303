"""Streams JSON for a value that is only roughly JSON. Valid JSON comes out byte for byte.

It reads Python's spelling, bare keys and strings, `=` for `:`, commas that are missing or left
over, quotes and control characters that are not escaped, and brackets that do not match.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import regex

from dovetail_engine.text.parsing.cursor import (
    END,
    GAP,
    Cursor,
    Reading,
    run_without,
)
from dovetail_engine.text.parsing.dialect import KEY, Dialect

CLOSERS = {"{": "}", "[": "]", "(": ")"}
_JSON_SPACE = " \t\r\n"
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}

_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_LOOSE_NUMBER = regex.compile(r"[-+]?(?:[0-9]{1,15}\.[0-9]{0,15}|\.[0-9]{1,15})")
_WORD = regex.compile(r"[\w.+-]*")
_SEPARATORS = regex.compile(r"[\s,;]*")
_COMMENT = regex.compile(r"//\s")
_REST_OF_LINE = run_without("\n<")
_COLON = regex.compile(r"[\s:=]*")
_ESCAPE = regex.compile(r"""\\(?:["'\\/bfnrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})""")
_STRING_TEXT = run_without("\"'\\<")
_MARKED_STRING_TEXT = run_without("\"'\\<,}])")
_BARE_KEY_TEXT = run_without(":=,{}[])<")
_BARE_TEXT = run_without(",{}[]()<")
_COMMA = regex.compile(rf"{GAP},")
_FALSE_KEY = regex.compile(rf'{GAP},{GAP}"[^"\\]{{0,128}}"{GAP}[^:=\s{END}]')
_CLOSER_OR_COMMENT = regex.compile(rf"{GAP}[}}\]]|\s{{64}}|\s{{1,64}}//\s")
_PARENTHESIS = regex.compile(rf"{GAP}\)")
_TRAILING_COMMA = regex.compile(rf",{GAP}[}}\]]")
_KEY_AFTER_CLOSER = regex.compile(rf"[}}\]],{GAP}\"?({KEY})\"?{GAP}[:=]")
_KEY_AFTER_LITERAL = regex.compile(
    rf"(true|false|null|-?[0-9]{{1,20}}(?:\.[0-9]{{1,20}})?)({KEY}):"
)
_TRIPLE_QUOTES = {quote: regex.compile(quote * 3) for quote in "\"'"}
_SINGLE_QUOTES = {quote: regex.compile(quote) for quote in "\"'"}


@dataclass
class _Container:
    closer: str
    is_object: bool
    empty: bool = True


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def literal_in(word: str) -> str | None:
    """Returns the JSON for a number, a boolean or null."""
    if _NUMBER.fullmatch(word):
        return word
    return repr(float(word)) if _LOOSE_NUMBER.fullmatch(word) else _WORDS.get(word.lower())


class LooseJsonReader:
    """Reads one object or list.

    `parameters` names the keys that the outermost object may have, and says of each whether it
    takes only text. Where a slip has two readings, the one that leads to such a key is taken.
    """

    def __init__(
        self,
        cursor: Cursor,
        emit: Callable[[str], object],
        dialect: Dialect,
        parameters: Mapping[str, bool],
    ) -> None:
        self._cursor = cursor
        self._emit = emit
        self._dialect = dialect
        self._parameters = parameters
        self._seen_names: set[str] = set()
        self._open: list[_Container] = []

    def read_arguments(self) -> Reading[bool]:
        """Starts at `{` or `(`. Returns false if the text ends too early to be made whole."""
        opener = self._cursor.take(1)
        self._open.append(_Container(CLOSERS[opener], is_object=True))
        self._emit("{")
        if (yield from self._cursor.peek()) == "{":  # The object is wrapped once more.
            self._open[0].closer = CLOSERS[self._cursor.take(1)]
        return (yield from self._read_items())

    def read_container(self) -> Reading[bool]:
        """Starts at any opening bracket, and reads a tuple as a list."""
        self._open_container()
        return (yield from self._read_items())

    def _read_items(self) -> Reading[bool]:
        cursor = self._cursor
        while self._open:
            gap = yield from cursor.gather(_SEPARATORS)
            while (yield from cursor.match(_COMMENT)):
                yield from cursor.gather(_REST_OF_LINE)
                gap += yield from cursor.gather(_SEPARATORS)
            char = yield from cursor.peek()
            if char == END:
                return self._end_early(gap)
            if char in "}])":
                yield from self._read_closer(gap)
            elif (yield from cursor.match(self._dialect.stop)):
                while self._open:
                    self._close_container()
            elif not (yield from self._read_item(gap)):
                return False
        return True

    def _end_early(self, gap: str) -> bool:
        """A model that ends its turn after a whole value has only left out the last bracket."""
        root, *inner = self._open
        if self._cursor.cut_off or inner or root.empty or gap.strip():
            self._emit(gap)
            return False
        self._close_container()
        return True

    def _open_container(self) -> None:
        opener = self._cursor.take(1)
        self._open.append(_Container(CLOSERS[opener], is_object=opener == "{"))
        self._emit("{" if opener == "{" else "[")

    def _close_container(self) -> None:
        self._emit("}" if self._open.pop().is_object else "]")

    def _read_closer(self, gap: str) -> Reading[None]:
        too_early = False
        if len(self._open) == 1 and self._dialect.rejoins:
            found = yield from self._cursor.match(_KEY_AFTER_CLOSER)
            too_early = bool(found and self._is_due(found[1]))
        self._cursor.take(1)
        if not too_early:
            self._emit(self._laid_out(gap, ""))
            self._close_container()

    def _laid_out(self, written: str, sign: str) -> str:
        """Returns what stands between two parts: a comma, a colon or nothing, and whitespace."""
        if not self._dialect.quote and written.strip(_JSON_SPACE) == sign:
            return written
        return f"{sign} " if sign else ""

    def _is_due(self, key: str) -> bool:
        return len(self._open) == 1 and key in self._parameters and key not in self._seen_names

    @property
    def _knows_keys(self) -> bool:
        return len(self._open) == 1 and bool(self._parameters)

    def _read_item(self, gap: str) -> Reading[bool]:
        cursor = self._cursor
        container = self._open[-1]
        self._emit(self._laid_out(gap, "" if container.empty else ","))
        container.empty = False
        if not container.is_object:
            return (yield from self._read_value(only_text=False))
        key = yield from self._read_key()
        colon = yield from cursor.gather(_COLON)
        if (yield from cursor.peek()) == END:
            self._emit(colon)
            return False
        self._emit(self._laid_out(colon, ":"))
        only_text = self._is_due(key) and self._parameters[key]
        if len(self._open) == 1:
            self._seen_names.add(key)
        return (yield from self._read_value(only_text))

    def _opening_quote(self) -> Reading[regex.Pattern | None]:
        """Takes the quote that stands here, and returns the pattern of its closing one."""
        char = yield from self._cursor.peek()
        if char in _SINGLE_QUOTES:
            quotes = [_TRIPLE_QUOTES[char], _SINGLE_QUOTES[char]]
        else:
            quotes = [self._dialect.marked_quote]
        for quote in quotes:
            if (yield from self._cursor.skip(quote)):
                return quote
        return None

    def _read_key(self) -> Reading[str]:
        cursor = self._cursor
        dialect = self._dialect
        parts: list[str] = []
        if quote := (yield from self._opening_quote()):

            def add(escaped: str) -> None:
                parts.append(escaped)
                self._emit(escaped)

            yield from self._read_string(quote, add, is_key=True)
            return "".join(parts)
        while (yield from cursor.stream(_BARE_KEY_TEXT, parts.append)) == "<":
            if (yield from cursor.match(dialect.quote_before_colon)):
                cursor.take(len(dialect.quote))
                break
            if (yield from cursor.match(dialect.marked_quote)):
                break
            if (yield from cursor.match(dialect.stop)):
                break
            parts.append(cursor.take(1))
        key = "".join(parts).strip()
        if key.count('"') == 1:  # Its opening quote is missing.
            key = key.removesuffix('"')
        self._emit(f'"{_escaped(key)}"')
        return key

    def _read_value(self, only_text: bool) -> Reading[bool]:
        if quote := (yield from self._opening_quote()):
            return (yield from self._read_string(quote, self._emit, is_key=False))
        char = yield from self._cursor.peek()
        if char in "{[" or (char == "(" and not only_text):
            self._open_container()
            return True
        return (yield from self._read_bare_value(only_text))

    def _read_string(
        self, quote: regex.Pattern, add: Callable[[str], object], is_key: bool
    ) -> Reading[bool]:
        """Reads on from the opening quote. A quote after which nothing can go on is text."""
        cursor = self._cursor
        dialect = self._dialect
        has_escapes = quote is not dialect.marked_quote
        plain = _MARKED_STRING_TEXT if dialect.quote else _STRING_TEXT
        in_quotation = False  # Whether an odd number of quotes have been taken as text.
        has_odd_quotes = False  # The same for plain quotes in a string between markers.
        self._emit('"')
        while (char := (yield from cursor.stream(plain, lambda text: add(_escaped(text))))) != END:
            if char == "\\" and has_escapes:
                add((yield from self._read_escape()))
            elif dialect.quote and (yield from self._lacks_closing_quote()):
                break
            elif char == '"' and not has_escapes:
                cursor.take(1)
                has_odd_quotes = not has_odd_quotes
                if has_odd_quotes and (yield from self._lacks_closing_quote()):
                    break  # It stands for the closing marker.
                add(_escaped(char))
            elif found := (yield from self._any_closing_quote(quote)):
                if is_key or (yield from self._ends_string(in_quotation)):
                    break
                add(_escaped('"' if found == dialect.quote else found))
                in_quotation ^= found != "'"
            else:
                add(_escaped(cursor.take(1)))
        else:
            return False
        self._emit('"')
        return True

    def _any_closing_quote(self, quote: regex.Pattern) -> Reading[str]:
        found = yield from self._cursor.skip(quote)
        return found or (yield from self._cursor.skip(self._dialect.marked_quote))

    def _read_escape(self) -> Reading[str]:
        cursor = self._cursor
        escape = yield from cursor.skip(_ESCAPE)
        if escape:
            return "'" if escape == "\\'" else escape.replace("\\x", "\\u00")
        if cursor.cut_off and _ESCAPE.match(cursor.unread, partial=True):
            return cursor.take(len(cursor.unread))
        return _escaped(cursor.take(1))

    def _lacks_closing_quote(self) -> Reading[bool]:
        """Whether what follows can only be the next parameter, or the end of the call."""
        if (yield from self._cursor.peek()) == ",":
            found = yield from self._cursor.match(self._dialect.key_in_unclosed)
            return bool(found and self._is_due(found[1]))
        found = yield from self._cursor.match(self._dialect.unclosed)
        if not found:
            return False
        closers = "".join(container.closer for container in reversed(self._open))
        return closers.endswith(found[1])

    def _ends_string(self, in_quotation: bool) -> Reading[bool]:
        """Whether the quote that was just taken closes its string."""
        cursor = self._cursor
        dialect = self._dialect
        if in_quotation:  # It closes the quotation, unless nothing speaks for that.
            if (yield from cursor.match(dialect.last)):
                return True
            found = yield from cursor.match(dialect.next_key)
            if not (found and self._open[-1].is_object):
                return False
            return self._is_due(found["key"]) or ("," in found[0] and not self._knows_keys)
        if (yield from cursor.match(dialect.doubled_quote)):
            cursor.take(len(dialect.quote))
            return True
        return (yield from self._is_after_value())

    def _is_after_value(self) -> Reading[bool]:
        """Whether what stands here can follow a value. In valid JSON that is always so."""
        cursor = self._cursor
        dialect = self._dialect
        container = self._open[-1]
        if (yield from cursor.match(_COMMA)):
            return not (container.is_object and (yield from cursor.match(_FALSE_KEY)))
        if (yield from cursor.match(_CLOSER_OR_COMMENT)) or (yield from cursor.match(dialect.last)):
            return True
        if container.closer == ")" and (yield from cursor.match(_PARENTHESIS)):
            return True
        if not container.is_object:
            return bool((yield from cursor.match(dialect.next_item)))
        return (yield from self._is_at_key(bare_keys=bool(dialect.quote)))

    def _is_at_key(self, bare_keys: bool) -> Reading[bool]:
        found = yield from self._cursor.match(self._dialect.next_key)
        if not found:
            return False
        if self._is_due(found["key"]) or found["quoted"]:
            return True
        return bare_keys and not self._knows_keys

    def _read_bare_value(self, only_text: bool) -> Reading[bool]:
        cursor = self._cursor
        joined = yield from cursor.match(_KEY_AFTER_LITERAL)
        if joined and self._is_due(joined[2]):
            word = cursor.take(len(joined[1]))
        else:
            word = yield from cursor.gather(_WORD)
        if cursor.cut_off and not cursor.unread:
            self._emit(word)
            return False
        literal = literal_in(word)
        as_text = only_text and self._dialect.quote and literal != "null"
        if literal and not as_text and (yield from self._is_after_value()):
            self._emit(literal)
            return True
        parts = [word]
        if not (yield from self._read_bare_text(parts)):
            self._emit('"' + _escaped("".join(parts)))
            return False
        text = "".join(parts).strip()
        if text.count('"') == 1 and not self._dialect.quote:  # Its opening quote is missing.
            text = text.removesuffix('"')
        self._emit(f'"{_escaped(text)}"' if text else "null")
        return True

    def _read_bare_text(self, parts: list[str]) -> Reading[bool]:
        """Reads a string that has no opening quote. Brackets that it opens itself are text."""
        cursor = self._cursor
        dialect = self._dialect
        container = self._open[-1]
        depth = 0
        while (char := (yield from cursor.stream(_BARE_TEXT, parts.append))) != END:
            if char == "<":
                if (yield from cursor.match(dialect.stop)):
                    return True
                if (yield from cursor.skip(dialect.marked_quote)):
                    if (yield from self._is_after_value()):
                        return True
                    parts.append('"')
                    continue
            elif char == ",":
                ends = depth == 0 and (
                    not container.is_object
                    or (yield from cursor.match(_TRAILING_COMMA))
                    or (yield from self._is_at_key(bare_keys=True))
                )
                if ends:
                    return True
            elif char in CLOSERS:
                depth += 1
            elif depth:
                depth -= 1
            elif char == container.closer or (yield from cursor.match(dialect.last)):
                return True
            parts.append(cursor.take(1))
        return False
