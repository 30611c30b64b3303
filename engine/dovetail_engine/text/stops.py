"""Finds stop strings in text that arrives in pieces."""


class StopScanner:
    """Passes text on, holding back only what may turn out to begin a stop string.

    The stop string that is complete first wins, and the longest of those that end together, so the
    result does not depend on how the text was split.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.matched: str | None = None
        self.withheld = 0
        """How many of the last characters fed have not been passed on."""
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, start, self.matched = min(found)
            self.withheld = len(text) - start
            return text[:start]
        safe = min(open_prefix(text, stop) for stop in self._stops)
        self._held, self.withheld = text[safe:], len(text) - safe
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def open_prefix(text: str, stop: str) -> int:
    """Returns the start of the longest suffix of `text` that is a proper prefix of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
