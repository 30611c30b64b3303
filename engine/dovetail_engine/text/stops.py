"""Finds stop strings in text that arrives in pieces."""

from collections import deque


class _StopMatcher:
    """Knuth-Morris-Pratt search for one stop string.

    The table grows only as far as the text has matched, so a long stop string costs nothing, and
    a character takes at most a logarithmic number of steps.
    """

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.length = 0
        """How many of the stop string's first characters the text ends with."""
        self._fallbacks = [-1]
        self._border = -1

    def scan(self, text: str) -> tuple[int, int]:
        """Returns the new `length`, and how much was read, which is less than all after a match."""
        stop = self.stop
        length = self.length
        fallbacks = self._fallbacks
        if length or stop[0] in text:
            for read, char in enumerate(text, 1):
                while length >= 0 and stop[length] != char:
                    length = fallbacks[length]
                length += 1
                if length == len(stop):
                    return length, read
                if length == len(fallbacks):
                    self._grow()
        return length, len(text)

    def _grow(self) -> None:
        stop = self.stop
        fallbacks = self._fallbacks
        border = self._border
        at = len(fallbacks)
        while border >= 0 and stop[border] != stop[at - 1]:
            border = fallbacks[border]
        self._border = border = border + 1
        fallbacks.append(fallbacks[border] if stop[border] == stop[at] else border)


class StopScanner:
    """Passes text on, holding back only what may turn out to begin a stop string.

    The stop string that is complete first wins, and the longest of those that end together, so the
    result does not depend on how the text was split.
    """

    def __init__(self, stops: tuple[str, ...], include_stop: bool = False) -> None:
        """With `include_stop`, the text ends after the stop string, and nothing is held back."""
        self._include_stop = include_stop
        self.matched: str | None = None
        self.withheld = 0
        """How many of the last characters of the text have not been passed on."""
        self._matchers = [_StopMatcher(stop) for stop in stops]
        self._held_back: deque[str] = (
            deque()
        )  # Each character of a special token is an empty string.

    @property
    def held_text(self) -> str:
        return "".join(self._held_back)

    def feed(self, text: str) -> str:
        if not self._matchers:
            return text
        self._held_back.extend(text)
        self.withheld += len(text)
        return self._advance([matcher.scan(text) for matcher in self._matchers], len(text))

    def feed_special(self, spelling: str) -> str:
        """Reads a token that adds no text. Only a stop string that spells all of it can see it."""
        size = len(spelling)
        scans = [matcher.scan(spelling) for matcher in self._matchers]
        scans = [(length, read) if length >= read == size else (0, size) for length, read in scans]
        if not any(length for length, _ in scans):
            return ""
        self._held_back.extend([""] * size)
        return self._advance(scans, size)

    def flush(self) -> str:
        text = "".join(self._held_back)
        self._held_back.clear()
        return text

    def _advance(self, scans: list[tuple[int, int]], size: int) -> str:
        keep = 0
        found = []
        for matcher, (length, read) in zip(self._matchers, scans, strict=True):
            if length == len(matcher.stop):
                found.append((read, -length, matcher.stop))
            else:
                matcher.length = length
                keep = max(keep, length)
        surplus = 0  # What follows the stop string in the same piece.
        if found:
            read, _, self.matched = min(found)
            keep = len(self.matched)
            surplus = size - read
        keep = surplus if self._include_stop else keep + surplus
        text = "".join([self._held_back.popleft() for _ in range(len(self._held_back) - keep)])
        self.withheld -= len(text)
        return text


def open_prefix(text: str, marker: str) -> int:
    """Returns the start of the longest suffix of `text` that is a proper prefix of `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
