"""From a sequence's tokens to what its client reads: reasoning, content and tool calls."""

from typing import NamedTuple

from dovetail_engine.protocol.outputs import ToolCallDelta
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.reasoning import ReasoningParser
from dovetail_engine.text.stops import StopScanner
from dovetail_engine.text.tool_calls import ToolCallParser
from dovetail_engine.text.vocabulary import Detokenizer, Vocabulary


class Reading(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()

    def then(self, more: "Reading") -> "Reading":
        return Reading(
            self.text + more.text, self.reasoning + more.reasoning, self.calls + more.calls
        )


class OutputParser:
    """The thought is split off first, so stop strings and calls are sought in the answer alone."""

    def __init__(self, request: Request, vocabulary: Vocabulary, exact: bool) -> None:
        turn = request.turn
        use = turn.tool_use if turn else None
        self.thought = ReasoningParser((turn and turn.thinking) or "after", exact)
        self.stops = StopScanner(tuple(request.params.stop))
        self.calls = None
        if use and use.choice != "none":
            self.calls = ToolCallParser(use, f"{request.id}/{request.index}")
        self.last_text = ""
        """All that the last token added, markers included."""
        self._detokenizer = Detokenizer(vocabulary, continues_text=turn is None)

    def feed(self, token: int, may_stop: bool) -> Reading:
        self.last_text = self._detokenizer.feed(token)
        reasoning, answer = self.thought.feed(self.last_text)
        return self._parse(reasoning, self.stops.feed(answer) if may_stop else answer)

    def flush(self) -> Reading:
        reasoning = answer = ""
        if not self.stops.matched:
            broken = self._detokenizer.flush()
            reasoning, answer = self.thought.flush()
            if self.thought.phase == "inside":
                reasoning += broken
            else:
                answer = self.stops.feed(answer + broken) + self.stops.flush()
        reading = self._parse(reasoning, answer)
        return reading.then(Reading(self.calls.flush())) if self.calls else reading

    def _parse(self, reasoning: str, answer: str) -> Reading:
        text, calls = self.calls.feed(answer) if self.calls else (answer, ())
        return Reading(text, reasoning, calls)
