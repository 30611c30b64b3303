"""Gathers an answer's reasoning, content and calls, once its thoughts have been split off.

The answer's text goes through the stop strings, then the parser of calls, and then a filter for
stray markers.
"""

import functools

from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.outputs import FinishReason, ToolCallDelta
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.formats.registry import THINKING_FORMATS, TOOL_FORMATS
from dovetail_engine.text.parsing.marker_filter import MarkerFilter
from dovetail_engine.text.stops import StopScanner
from dovetail_engine.text.thought_calls import ThoughtCalls
from dovetail_engine.text.tool_calls import ToolCallParser


def _stray_markers(request: Request) -> tuple[str, ...]:
    """A response format, or a request for special tokens, gets the text just as it was written."""
    turn = request.turn or Turn()
    params = request.params
    if params.structured_outputs or not params.skip_special_tokens:
        return ()
    thinking = THINKING_FORMATS[turn.thinking_format]
    of_calls = TOOL_FORMATS[turn.tool_use.format].stray_markers if turn.tool_use else ()
    if not turn.thinking:
        return of_calls
    return (*of_calls, *thinking.stray_markers, *(thinking.markers if of_calls else ()))


class GatheredAnswer:
    """The `AnswerParts` of one sequence."""

    def __init__(self, request: Request, exact: bool) -> None:
        params = request.params
        use = request.turn.tool_use if request.turn else None
        self.stops = StopScanner(tuple(params.stop), params.include_stop_str_in_output)
        self.may_stop = True
        """Whether stop strings are sought in the text that is added now."""
        self.past_stop = False
        """Whether the text that is added now was written before a stop that has matched."""
        markers = _stray_markers(request)
        self._filter = MarkerFilter(markers) if markers else None
        self._may_call = use is not None and use.choice != "none"
        self._calls: ToolCallParser | None = None
        self._thought_calls: ThoughtCalls | None = None
        self._finds_calls_in_thoughts = False
        if use and (self._may_call or TOOL_FORMATS[use.format].stray_markers):
            form = TOOL_FORMATS[use.format]
            use = use if self._may_call else use._replace(parallel=True)
            answer_id = f"{request.id}/{request.index}"
            self._new_parser = functools.partial(form.parser, use, answer_id, exact)
            self._calls = self._new_parser()
            # A grammar starts after the thought, so it would not hold for a call inside one.
            self._finds_calls_in_thoughts = (
                self._may_call and bool(form.syntax.opener) and not exact
            )
        self._text = ""
        self._reasoning = ""
        self._deltas: tuple[ToolCallDelta, ...] = ()
        self._unmade: list[tuple[str, list[str]]] = []  # Calls that the request does not allow.
        self._has_reasoned = False

    @property
    def reads_calls(self) -> bool:
        return self._calls is not None

    @property
    def in_call(self) -> bool:
        return self._calls is not None and self._calls.in_call

    @property
    def done(self) -> bool:
        return bool(self.stops.matched or (self._calls and self._calls.done))

    @property
    def call_opening(self) -> str:
        opening = self._calls.opening if self._calls else ""
        return opening and opening + self.stops.held_text

    def add_answer(self, text: str) -> None:
        if self.past_stop:
            self._read(text)
        elif not self.done:
            self._read(self.stops.feed(text) if self.may_stop else text)

    def add_special(self, spelling: str) -> None:
        if not self.done:
            self._read(self.stops.feed_special(spelling))

    def add_reasoning(self, text: str) -> None:
        if not self.done:
            self._reasoning += self._thought_calls.feed(text) if self._thought_calls else text
            self._has_reasoned = True

    def open_thought(self) -> None:
        if self._finds_calls_in_thoughts and self._calls and not self.done:
            parser = self._new_parser()
            parser.first_index = self._calls.begun
            self._thought_calls = ThoughtCalls(parser)

    def close_thought(self) -> None:
        if self._thought_calls:
            self._reasoning += self._thought_calls.as_reasoning()
            self._thought_calls = None

    def add_unmade_call(self, name: str, arguments: str) -> None:
        if not self.done:
            self._unmade.append((name, [arguments]))

    def finish(self, reason: FinishReason) -> FinishReason:
        """A call that is left open was cut off, whatever ended the answer."""
        if not self.done:
            self._read(self.stops.flush())
        cut_off = reason == "length" or bool(self.stops.matched)
        if self._calls:
            self._calls.finish(cut_off)
            self._read("")
        self._finish_thought(cut_off)
        for name, arguments in self._unmade:  # The model meant to make them, which is reasoning.
            self._reasoning += "\n" * self._has_reasoned + f"{name}({''.join(arguments)})"
            self._has_reasoned = True
        if self._filter:
            self._text += self._filter.flush()
        reason = "stop" if self.stops.matched else reason
        if reason == "stop" and self._may_call and self._calls and self._calls.begun:
            return "tool_calls" if self._calls.complete == self._calls.begun else "length"
        return reason

    def take(self) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
        gathered = self._text, self._reasoning, self._deltas
        self._text = ""
        self._reasoning = ""
        self._deltas = ()
        return gathered

    def _finish_thought(self, cut_off: bool) -> None:
        """The calls in a thought that the model has left open were meant."""
        if self._thought_calls and self._calls and not cut_off:
            parser = self._thought_calls.parser
            parser.finish(cut_off)
            if parser.complete and parser.first_index == self._calls.begun == self._calls.complete:
                reasoning, deltas = parser.take()
                self._reasoning += reasoning
                self._deltas += deltas
                self._calls = parser
                self._thought_calls = None
        self.close_thought()

    def _read(self, text: str) -> None:
        if self._calls:
            self._calls.read(text)
            text, deltas = self._calls.take()
            if self._may_call:
                self._deltas += deltas
            else:
                self._keep_unmade(deltas)
        self._text += self._filter.feed(text) if self._filter else text

    def _keep_unmade(self, deltas: tuple[ToolCallDelta, ...]) -> None:
        for delta in deltas:
            if delta.name:
                self._unmade.append((delta.name, []))
            self._unmade[-1][1].append(delta.arguments)
