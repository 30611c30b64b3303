"""Takes stray markers out of an answer's content."""

from collections.abc import Collection


class MarkerFilter:
    """Every marker starts with `<`, and has no other.

    Taking one out may join the halves of another, so the beginnings are kept on a stack.
    """

    def __init__(self, markers: Collection[str]) -> None:
        self._markers = markers
        self._begun: list[str] = []

    def feed(self, text: str) -> str:
        if not self._begun and "<" not in text:
            return text
        passed = []
        for char in text:
            if char == "<":
                self._begun.append(char)
                continue
            begun = (self._begun.pop() if self._begun else "") + char
            if not any(marker.startswith(begun) for marker in self._markers):
                passed.append(self.flush() + begun)
            elif begun not in self._markers:
                self._begun.append(begun)
        return "".join(passed)

    def flush(self) -> str:
        text = "".join(self._begun)
        self._begun = []
        return text
