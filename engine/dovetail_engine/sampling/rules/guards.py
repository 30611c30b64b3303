"""Keeps markers out of places where they do not belong."""

from collections.abc import Callable

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule
from dovetail_engine.text.output_parser import OutputParser
from dovetail_engine.text.spelling import Speller


class MarkerGuard(Rule):
    """Masks only the tokens that would complete a marker, so its prefixes stay allowed.

    `forbidden` is given the character before the place where the marker would start.
    """

    def __init__(
        self, marker: str, forbidden: Callable[[str], bool], parser: OutputParser, speller: Speller
    ) -> None:
        self._marker = marker
        self._forbidden = forbidden
        self._parser = parser
        self._completers = speller.completers(marker)
        self._tail = ""

    def edit(self, metadata: SamplingMetadata) -> None:
        for written, ids in enumerate(self._completers):
            begun = len(ids) and self._tail.endswith(self._marker[:written])
            if begun and self._forbidden(self._tail[: len(self._tail) - written][-1:]):
                metadata.ban(ids)

    def observe(self, event: TokenEvent) -> None:
        self._tail = (self._tail + self._parser.last_text)[-len(self._marker) :]


def thinking_guards(call_opener: str, parser: OutputParser, speller: Speller) -> list[MarkerGuard]:
    """Forbids a close in mid-word, a call inside a thought, and either marker after it."""
    thought = parser.thought
    rules: dict[str, Callable[[str], bool]] = {
        thought.closer: lambda before: thought.phase == "after" or before.isalnum(),
        thought.opener: lambda _: thought.phase == "after",
        call_opener: lambda _: thought.phase == "inside",
    }
    return [MarkerGuard(marker, forbidden, parser, speller) for marker, forbidden in rules.items()]


def reopening_guard(marker: str, parser: OutputParser, speller: Speller) -> MarkerGuard:
    """Forbids a second thought, which no budget would count."""
    return MarkerGuard(marker, lambda _: parser.thought.phase == "after", parser, speller)
