"""Turns a sequence's tokens into what its client reads: reasoning, content and tool calls."""

from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.outputs import ToolCallDelta
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.formats.registry import THINKING_FORMATS, TOOL_FORMATS
from dovetail_engine.text.stops import StopScanner
from dovetail_engine.text.tool_calls import ToolCallParser
from dovetail_engine.text.vocabulary import Detokenizer, Vocabulary


class OutputParser:
    """The thought is split off first, so stop strings and calls are sought in the answer alone."""

    def __init__(self, request: Request, vocabulary: Vocabulary, exact: bool) -> None:
        turn = request.turn or Turn()
        use = turn.tool_use
        self.thought = THINKING_FORMATS[turn.thinking_format].parser(
            turn.thinking or "after", exact
        )
        self.stops = StopScanner(tuple(request.params.stop))
        self.calls: ToolCallParser | None = None
        if use and use.choice != "none":
            self.calls = TOOL_FORMATS[use.format].parser(use, f"{request.id}/{request.index}")
        self.last_text = ""
        """All the text that the last token added, including markers."""
        self._detokenizer = Detokenizer(vocabulary, continues_text=request.turn is None)
        self._text = self._reasoning = ""
        self._deltas: tuple[ToolCallDelta, ...] = ()

    def feed(self, token: int, may_stop: bool) -> None:
        """Parses one more token. Stop strings are sought in it only if `may_stop` is true."""
        self.last_text = self._detokenizer.feed(token)
        reasoning, answer = self.thought.feed(self.last_text)
        self._gather(reasoning, self.stops.feed(answer) if may_stop else answer)

    def flush(self) -> None:
        """Releases the text that was held back, once the sequence has ended."""
        if not self.stops.matched:
            broken = self._detokenizer.flush()
            reasoning, answer = self.thought.flush()
            if self.thought.phase == "inside":
                reasoning += broken
            else:
                answer = self.stops.feed(answer + broken) + self.stops.flush()
            self._gather(reasoning, answer)
        if self.calls:
            self._text += self.calls.flush()

    def take(self) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
        """Returns the text, the reasoning and the call deltas gathered since the last call."""
        gathered = self._text, self._reasoning, self._deltas
        self._text = self._reasoning = ""
        self._deltas = ()
        return gathered

    def _gather(self, reasoning: str, answer: str) -> None:
        if self.calls:
            answer, deltas = self.calls.feed(answer)
            self._deltas += deltas
        self._text += answer
        self._reasoning += reasoning
