"""Separates a thought from the answer. The rules and the grammar read the same state."""

from dovetail_engine.protocol.constraints import Phase
from dovetail_engine.text.stops import open_prefix


class ReasoningParser:
    """Splits text at the markers of a thinking format.

    The newlines around a thought and the whitespace before the answer belong to neither of them.
    If the answer is `exact`, as it is under a grammar, only one token of newlines is dropped there.
    """

    def __init__(self, opener: str, closer: str, phase: Phase, exact: bool = False) -> None:
        self.opener = opener
        self.closer = closer
        self.phase = phase
        self.tokens = 0
        """The number of reasoning tokens, without the markers and a forced newline."""
        self.closed_by: str | None = None
        self.forcing: str | None = None
        """The reason for the close, while its tokens are being forced."""
        self.in_gap = False
        """Whether the thought has closed and the answer has not yet begun."""
        self._blank: list[str] = []  # Whitespace that is dropped if a marker follows it.
        self._held_back = ""  # What follows that whitespace, and may be the start of a marker.
        self._exact = exact
        self._begun = False
        self._marker_tokens = 0

    def feed(self, text: str) -> tuple[str, str]:
        """Splits one token's text into reasoning and answer."""
        if self.phase == "after":
            return "", self._after_gap(text) if self.in_gap else text
        text = self._held_back + text
        self._held_back = ""
        if self.phase == "inside":
            self.tokens += not self.forcing
            return self._think(text)
        start = text.lstrip()
        if start.startswith(self.opener):
            self.phase = "inside"
            self._blank = []
            return self._think(start.removeprefix(self.opener))
        if self.opener.startswith(start):
            self._blank.append(text.removesuffix(start))
            self._held_back = start
            return "", ""
        self.phase = "after"
        return "", self._after_blank(text)

    def flush(self) -> tuple[str, str]:
        """Returns the text that was held back. A thought that is cut off stays reasoning."""
        text = self._after_blank(self._held_back)
        self._held_back = ""
        if self.phase == "inside":
            return "" if self.forcing else text.rstrip("\n"), ""
        return "", text

    def _after_blank(self, text: str) -> str:
        blank = self._blank
        self._blank = []
        return "".join(blank) + text

    def _think(self, text: str) -> tuple[str, str]:
        text = text if self._begun else text.lstrip("\n")
        thought, closed, rest = self._partition(text)
        if closed:
            if not self.forcing:
                self.tokens = max(0, self.tokens - self._marker_tokens - 1)
            self.phase = "after"
            self.in_gap = True
            self.closed_by = self.forcing or "model"
            self.forcing = None
            thought = self._after_blank(thought).rstrip("\n")
            return thought, "" if self._exact else self._after_gap(rest)
        marker = self._closer_start(text)
        self._marker_tokens = self._marker_tokens + 1 if marker < len(text) else 0
        thought = text[:marker].rstrip("\n")
        sent = self._after_blank(thought) if thought else ""
        self._blank.append(text[len(thought) : marker])
        self._held_back = text[marker:]
        self._begun = self._begun or bool(thought)
        return sent, ""

    def _partition(self, text: str) -> tuple[str, str, str]:
        """Returns the thought, what closes it, and the rest, as `str.partition` does."""
        return text.partition(self.closer)

    def _closer_start(self, text: str) -> int:
        """Returns where the text may be beginning to close the thought."""
        return open_prefix(text, self.closer)

    def _after_gap(self, text: str) -> str:
        if self._exact:
            self.in_gap = False
            return text if text.strip("\n") else ""
        self.in_gap = not text.strip()
        return text.lstrip()
