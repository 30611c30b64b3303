"""A request's state inside the engine."""

import time
from array import array

from dovetail_engine.decoding.rulebook import rules_for
from dovetail_engine.request import FinishReason, Output, Request, TokenEvent
from dovetail_engine.text.stops import StopScanner
from dovetail_engine.text.vocabulary import Detokenizer, Vocabulary


class Sequence:
    """`computed` tokens, whose keys and values are in `pages`, catch up with the known `tokens`."""

    def __init__(self, request: Request, vocabulary: Vocabulary, max_model_len: int) -> None:
        self.request = request
        self.params = params = request.params
        self.tokens = list(request.prompt)
        room = max_model_len - len(self.tokens)
        self.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        self.rules = rules_for(request, vocabulary)
        self.finished = False
        self.aborted = False
        """Any thread may set this, to spare the step in flight this sequence's draw."""
        scored = params.prompt_logprobs is not None and request.delivered == 0
        self.prompt_scores: list[TokenEvent] | None = [] if scored else None

        self.computed = 0
        self.pages = array("i")
        self.in_flight = False

        self.arrived_at = time.monotonic()
        self.started = False
        self.last_token_at: float | None = None

        self._end_tokens = frozenset() if params.ignore_eos else vocabulary.end_tokens
        self._detokenizer = Detokenizer(vocabulary, request.continues_text)
        self._stops = StopScanner(tuple(params.stop))

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def advance(self, event: TokenEvent) -> Output:
        """Fold in one event, whether just drawn or given with the request."""
        token = event.token
        self.tokens.append(token)
        for rule in self.rules:
            rule.observe(event)
        if token in self.params.stop_token_ids:
            return self._end(event, "", "stop", token)
        if token in self._end_tokens:
            return self._end(event, "", "stop")
        text = self._detokenizer.feed(token)
        if self.generated > self.params.min_tokens:
            text = self._stops.feed(text)
        if self._stops.matched or self.generated >= self.max_tokens:
            return self._end(event, text, "length")
        return self._output(event, text)

    def end_without_token(self, reason: FinishReason, detail: str | None = None) -> Output:
        self.finished = True
        return self._output(None, "", reason, detail)

    def _end(
        self, event: TokenEvent, text: str, reason: FinishReason, cause: str | int | None = None
    ) -> Output:
        self.finished = True
        if not self._stops.matched:
            text += self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
        if self._stops.matched:
            reason, cause = "stop", self._stops.matched
        return self._output(event, text, reason, cause)

    def _output(
        self,
        event: TokenEvent | None,
        text: str,
        reason: FinishReason | None = None,
        cause: str | int | None = None,
    ) -> Output:
        scores, self.prompt_scores = self.prompt_scores, None
        return Output(self.request.id, self.request.index, event, text, reason, cause, scores)
