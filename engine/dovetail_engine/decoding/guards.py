"""Keeping markers out of places where they do not belong."""

from collections.abc import Callable

from dovetail_engine.decoding.plan import RowPlan
from dovetail_engine.decoding.rules import Rule
from dovetail_engine.request import TokenEvent
from dovetail_engine.text.reader import Reader
from dovetail_engine.text.spelling import Speller
from dovetail_engine.text.thought import CLOSE, OPEN


class Guard(Rule):
    """Masks only the tokens that would complete a marker, so that its beginnings stay free.

    `forbidden` is given the character before the place where the marker would start.
    """

    def __init__(
        self, marker: str, forbidden: Callable[[str], bool], reader: Reader, speller: Speller
    ) -> None:
        self._marker, self._forbidden, self._reader = marker, forbidden, reader
        self._completers = speller.completers(marker)
        self._tail = ""

    def edit(self, plan: RowPlan) -> None:
        for written, ids in enumerate(self._completers):
            begun = len(ids) and self._tail.endswith(self._marker[:written])
            if begun and self._forbidden(self._tail[: len(self._tail) - written][-1:]):
                plan.ban(ids)

    def observe(self, event: TokenEvent) -> None:
        self._tail = (self._tail + self._reader.last_text)[-len(self._marker) :]


def thinking_guards(call_opener: str, reader: Reader, speller: Speller) -> list[Guard]:
    thought = reader.thought
    rules: dict[str, Callable[[str], bool]] = {
        CLOSE: lambda before: thought.phase == "after" or before.isalnum(),
        OPEN: lambda _: thought.phase == "after",
        call_opener: lambda _: thought.phase == "inside",
    }
    return [Guard(marker, forbidden, reader, speller) for marker, forbidden in rules.items()]
