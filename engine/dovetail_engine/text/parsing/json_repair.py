"""Mends JSON for a caller that has the text, and no cursor."""

from collections.abc import Callable, Mapping

from dovetail_engine.text.parsing.cursor import WHITESPACE, Cursor, Reading
from dovetail_engine.text.parsing.dialect import JSON, Dialect
from dovetail_engine.text.parsing.loose_json import CLOSERS, LooseJsonReader


class JsonRepair:
    """Drives a `LooseJsonReader` for a caller that pushes text at it."""

    def __init__(
        self, emit: Callable[[str], object], dialect: Dialect, parameters: Mapping[str, bool]
    ) -> None:
        self.whole = False
        """Whether the value has ended, and all that was emitted is JSON."""
        self._cursor = Cursor()
        self._reading = self._read(LooseJsonReader(self._cursor, emit, dialect, parameters))
        self._rest: list[str] = []

    @property
    def rest(self) -> str:
        """The text after the value."""
        return "".join(self._rest)

    def feed(self, text: str) -> None:
        if self.whole:
            self._rest.append(text)
        else:
            self._cursor.add(text)
            next(self._reading, None)

    def finish(self, cut_off: bool) -> None:
        self._cursor.end(cut_off)
        next(self._reading, None)

    def _read(self, reader: LooseJsonReader) -> Reading[None]:
        yield from self._cursor.gather(WHITESPACE)
        char = yield from self._cursor.peek()
        if char in CLOSERS:
            self.whole = (
                yield from reader.read_arguments() if char == "{" else reader.read_container()
            )
            self._rest.append(self._cursor.unread)


def repaired(text: str, dialect: Dialect = JSON) -> str | None:
    """Returns the JSON for a text that is one object, list or tuple, however roughly."""
    parts: list[str] = []
    repair = JsonRepair(parts.append, dialect, {})
    repair.feed(text)
    repair.finish(cut_off=False)
    return "".join(parts) if repair.whole and not repair.rest.strip(" \t\r\n}]") else None
