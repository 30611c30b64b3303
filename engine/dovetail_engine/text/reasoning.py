"""Telling a thought from the answer. One state serves the rules, the grammar and the parser."""

from dovetail_engine.protocol.constraints import Phase
from dovetail_engine.text.stops import open_prefix

OPEN, CLOSE = "<think>", "</think>"


def phase_after(header: str) -> Phase:
    """From what the template wrote after the last message: earlier text may quote the markers."""
    opened, closed = header.rfind(OPEN), header.rfind(CLOSE)
    return "after" if closed > opened else "inside" if opened >= 0 else "before"


class ReasoningParser:
    """The newlines around a thought, and the blank before the answer, belong to neither.

    If the answer is `exact`, as under a grammar, only one token of newlines is that blank.
    """

    def __init__(self, phase: Phase, exact: bool = False) -> None:
        self.phase = phase
        self.tokens = 0
        """Reasoning tokens: markers and a forced newline are not counted."""
        self.closed_by: str | None = None
        self.forcing: str | None = None
        """Why the close is being forced, while it is."""
        self.in_gap = False
        """Whether the thought has closed and the answer is yet to begin."""
        self.held = ""
        self._exact = exact
        self._begun = False
        self._marker_tokens = 0

    def feed(self, text: str) -> tuple[str, str]:
        """Split one token's text into reasoning and answer."""
        if self.phase == "after":
            return "", self._after_gap(text) if self.in_gap else text
        text, self.held = self.held + text, ""
        if self.phase == "inside":
            self.tokens += not self.forcing
            return self._think(text)
        if text.lstrip().startswith(OPEN):
            self.phase = "inside"
            return self._think(text.lstrip().removeprefix(OPEN))
        if OPEN.startswith(text.lstrip()):
            self.held = text
            return "", ""
        self.phase = "after"
        return "", text

    def flush(self) -> tuple[str, str]:
        """A thought that is cut off stays reasoning."""
        text, self.held = self.held, ""
        if self.phase == "inside":
            return "" if self.forcing else text.rstrip("\n"), ""
        return "", text

    def _think(self, text: str) -> tuple[str, str]:
        text = text if self._begun else text.lstrip("\n")
        thought, closed, rest = text.partition(CLOSE)
        if closed:
            if not self.forcing:
                self.tokens = max(0, self.tokens - self._marker_tokens - 1)
            self.phase, self.in_gap = "after", True
            self.closed_by, self.forcing = self.forcing or "model", None
            return thought.rstrip("\n"), "" if self._exact else self._after_gap(rest)
        marker = open_prefix(text, CLOSE)
        self._marker_tokens = self._marker_tokens + 1 if marker < len(text) else 0
        thought = text[:marker].rstrip("\n")
        self.held, self._begun = text[len(thought) :], self._begun or bool(thought)
        return thought, ""

    def _after_gap(self, text: str) -> str:
        if self._exact:
            self.in_gap = False
            return text if text.strip("\n") else ""
        self.in_gap = not text.strip()
        return text.lstrip()
