"""Turns a sequence's tokens into what its client reads: reasoning, content and tool calls."""

from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.outputs import ToolCallDelta
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.formats.registry import THINKING_FORMATS, TOOL_FORMATS
from dovetail_engine.text.stops import StopScanner
from dovetail_engine.text.thought_calls import ThoughtCalls
from dovetail_engine.text.tool_calls import ToolCallParser
from dovetail_engine.text.vocabulary import Detokenizer, Vocabulary


class OutputParser:
    """The thought is split off first, so stop strings are sought in the answer alone."""

    def __init__(self, request: Request, vocabulary: Vocabulary, exact: bool) -> None:
        turn = request.turn or Turn()
        use = turn.tool_use
        self.thought = THINKING_FORMATS[turn.thinking_format].parser(
            turn.thinking or "after", exact
        )
        self.stops = StopScanner(tuple(request.params.stop))
        self.calls: ToolCallParser | None = None
        self._thought_calls: ThoughtCalls | None = None
        if use and use.choice != "none":
            form, answer_id = TOOL_FORMATS[use.format], f"{request.id}/{request.index}"
            self.calls = form.parser(use, answer_id)
            # A grammar starts after the thought, so it would not hold for a call inside one.
            if self.thought.phase != "after" and form.syntax.opener and not exact:
                self._thought_calls = ThoughtCalls(form.parser(use, answer_id))
        self.last_text = ""
        """All the text that the last token added, including markers."""
        self._vocabulary, self._has_stops = vocabulary, bool(request.params.stop)
        self.detokenizer = Detokenizer(vocabulary, request.continues_text)
        self._text = self._reasoning = ""
        self._deltas: tuple[ToolCallDelta, ...] = ()
        self.passes_through = self.thought.phase == "after" and not (
            self.calls or self._has_stops or self.thought.filters_answer
        )
        """Whether there is nothing to look for, so that the answer is the detokenizer's text."""

    @property
    def call_opening(self) -> str:
        """The text so far of a call whose name is not yet known, or else nothing."""
        opening = self.calls.opening if self.calls else ""
        return opening and opening + self.stops.held_text

    def feed(self, token: int, may_stop: bool) -> None:
        """Parses one more token. Stop strings are sought in it only if `may_stop` is true."""
        self.last_text = self.detokenizer.feed(token)
        reasoning, answer = self.thought.feed(self.last_text)
        self._gather(reasoning, self.stops.feed(answer) if may_stop else answer)
        if may_stop and self._has_stops and not self._vocabulary.bytes_of(token):
            self.feed_special(token)

    def feed_special(self, token: int) -> None:
        """Seeks stop strings in the spelling of a token that adds no text, such as an end token."""
        if self._has_stops and self.thought.phase != "inside":
            spelling = self._vocabulary.spelling_of(token).decode(errors="replace")
            self._gather("", self.stops.feed_special(spelling))
            if self.stops.matched:
                self._gather(*self.thought.flush())

    def flush(self, cut_off: bool = False) -> None:
        """Releases the text that was held back, once the sequence has ended."""
        if not self.stops.matched:
            broken = self.detokenizer.flush()
            reasoning, answer = self.thought.flush()
            if self.thought.phase == "inside":
                reasoning += broken
            else:
                answer = self.stops.feed(answer + broken) + self.stops.flush()
            self._gather(reasoning, answer)
        if (found := self._thought_calls) and found.parser.complete and not cut_off:
            reasoning, deltas = found.as_calls()
            self._reasoning += reasoning
            self.calls, self._deltas = found.parser, self._deltas + deltas
        elif found:
            self._reasoning += found.as_reasoning()
        if self.calls:
            self._text += self.calls.flush()

    def take(self) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
        """Returns the text, the reasoning and the call deltas gathered since the last call."""
        gathered = self._text, self._reasoning, self._deltas
        self._text = self._reasoning = ""
        self._deltas = ()
        return gathered

    def _gather(self, reasoning: str, answer: str) -> None:
        if self._thought_calls:
            reasoning = self._thought_calls.feed(reasoning)
            if self.thought.phase == "after":
                reasoning += self._thought_calls.as_reasoning()
                self._thought_calls = None
        if self.calls:
            answer, deltas = self.calls.feed(answer)
            self._deltas += deltas
        self._text += answer
        self._reasoning += reasoning
