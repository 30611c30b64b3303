"""Turns a sequence's tokens into what its client reads: reasoning, content and tool calls."""

from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.outputs import FinishReason, ToolCallDelta
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.formats.registry import THINKING_FORMATS
from dovetail_engine.text.gathered_answer import GatheredAnswer
from dovetail_engine.text.parsing.later_thoughts import AnswerReader
from dovetail_engine.text.vocabulary import Detokenizer, Vocabulary


class OutputParser:
    """Thoughts are split off first, so stop strings are sought in the answer alone.

    `exact` says that a grammar holds the answer.
    """

    def __init__(self, request: Request, vocabulary: Vocabulary, exact: bool) -> None:
        turn = request.turn or Turn()
        params = request.params
        thinking = THINKING_FORMATS[turn.thinking_format]
        self.detokenizer = Detokenizer(vocabulary, request.continues_text)
        self.thought = thinking.parser(turn.thinking or "after", exact)
        self.last_text = ""
        """All the text that the last token added, including markers."""
        self._answer = GatheredAnswer(request, exact)
        self.stops = self._answer.stops
        self._reader: AnswerReader | None = None
        if turn.thinking and (thinking.frames_answer or not params.structured_outputs):
            self._reader = thinking.answer_reader(self._answer, turn.tool_use)
        self._vocabulary = vocabulary
        self._has_stops = bool(params.stop)
        self._in_first_thought = self.thought.phase != "after"
        if self._in_first_thought:
            self._answer.open_thought()
        self.passes_through = not (turn.thinking or self._has_stops or self._answer.reads_calls)
        """Whether there is nothing to look for, so that the answer is the detokenizer's text."""

    @property
    def done(self) -> bool:
        """Whether a stop string, or the only call that is allowed, has ended the answer."""
        return self._answer.done

    @property
    def in_call(self) -> bool:
        return self._answer.in_call

    @property
    def call_opening(self) -> str:
        """The text so far of a call whose name is not yet known, or else nothing."""
        return (self._reader and self._reader.call_opening) or self._answer.call_opening

    def feed(self, token: int, may_stop: bool) -> None:
        """Parses one more token. Stop strings are sought in it only if `may_stop` is true."""
        self.last_text = self.detokenizer.feed(token)
        self._answer.may_stop = may_stop
        was_thinking_again = self._reader and self._reader.thinking
        self._pass_on(*self.thought.feed(self.last_text))
        if was_thinking_again and self._reader and self._reader.thinking:
            self.thought.tokens += 1
        if may_stop and self._has_stops and not self._vocabulary.bytes_of(token):
            self.feed_special(token)

    def feed_special(self, token: int) -> None:
        """Seeks stop strings in the spelling of a token that adds no text, such as an end token."""
        thinking = self.thought.phase == "inside" or (self._reader and self._reader.thinking)
        if self._has_stops and not thinking:
            self._answer.add_special(self._vocabulary.spelling_of(token).decode(errors="replace"))
            if self.stops.matched:
                self._answer.past_stop = True
                self._release(cut_off=True)

    def finish(self, reason: FinishReason) -> FinishReason:
        """Releases the text that was held back, and returns the finish reason of the answer."""
        if not self.stops.matched:
            self._answer.may_stop = True
            self._release(cut_off=reason == "length", broken=self.detokenizer.flush())
        return self._answer.finish(reason)

    def take(self) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
        """Returns the text, the reasoning and the call deltas gathered since the last call."""
        return self._answer.take()

    def _release(self, cut_off: bool, broken: str = "") -> None:
        """`broken` stands for a character that the last token left unfinished."""
        reasoning, answer = self.thought.flush()
        if self.thought.phase == "inside":
            self._pass_on(reasoning + broken, answer)
        else:
            self._pass_on(reasoning, answer + broken)
        if self._reader:
            self._reader.finish(cut_off)

    def _pass_on(self, reasoning: str, answer: str) -> None:
        if reasoning:
            self._answer.add_reasoning(reasoning)
        if self._in_first_thought and self.thought.phase == "after":
            self._in_first_thought = False
            self._answer.close_thought()
        if answer and self._reader:
            self._reader.feed(answer)
        elif answer:
            self._answer.add_answer(answer)
