"""Finds the calls of a model that forgets to close its thought before it makes them."""

from dovetail_engine.text.tool_calls import ToolCallParser


class ThoughtCalls:
    """Holds a thought back from its first call on, until it is known what that call was.

    If the thought closes or is cut off, the call was a draft and stays reasoning. If the model ends
    its turn first, it was meant.
    """

    def __init__(self, parser: ToolCallParser) -> None:
        self.parser = parser
        self._held_back: list[str] = []

    def feed(self, reasoning: str) -> str:
        """Returns the reasoning that cannot be part of a call."""
        passed: list[str] = []
        for at, char in enumerate(reasoning):
            if self.parser.begun:
                self._held_back.append(reasoning[at:])
                self.parser.read(reasoning[at:])
                break
            self._held_back.append(char)
            settled = self.parser.settled
            self.parser.read(char)
            if not self.parser.begun and (count := self.parser.settled - settled):
                self.parser.take()
                passed += self._held_back[:count]
                del self._held_back[:count]
        return "".join(passed)

    def as_reasoning(self) -> str:
        return "".join(self._held_back)
