"""A sequence's tokens, rules and text, which are a pure fold over its token events."""

from collections.abc import Iterable

import numpy as np

from dovetail_engine.protocol.outputs import (
    MASK_ID_BYTES,
    EngineOutput,
    FinishReason,
    TokenEvent,
    plain_event,
)
from dovetail_engine.protocol.params import MAX_MASK_IDS
from dovetail_engine.protocol.request import Request
from dovetail_engine.sampling.rules.factory import RuleSet
from dovetail_engine.text.vocabulary import Vocabulary

_new_tuple = tuple.__new__
_MASKS_TOO_LARGE = (
    "The sampling masks of a choice are over the limit of {limit} ids. Lower top_k, max_tokens or "
    "n, or set return_sampling_mask to false."
)


class AnswerState:
    """Only its own methods change it."""

    # Each step reads the first of these for every sequence, and slots keep them close together.
    __slots__ = (  # noqa: RUF023
        "finished",
        "prompt_scores",
        "tokens",
        "events",
        "cached_tokens",
        "_request_id",
        "_index",
        "_detokenizer",
        "parser",
        "rules",
        "grammar",
        "tool_names",
        "thinking_budget",
        "expected",
        "replay_key",
        "_params",
        "_prompt_length",
        "_max_tokens",
        "_end_tokens",
        "_has_more_ends",
        "_mask_ids",
    )

    def __init__(
        self, request: Request, rule_set: RuleSet, vocabulary: Vocabulary, max_tokens: int
    ) -> None:
        params = request.params
        self.tokens = list(request.prompt)
        self.finished = False
        self.parser = rule_set.parser
        self.rules = rule_set.rules
        self.grammar = rule_set.grammar
        self.tool_names = rule_set.tool_names
        self.thinking_budget = rule_set.thinking_budget
        self.expected = None if request.expected is None else list(request.expected)
        scored = params.prompt_logprobs is not None and request.delivered == 0
        self.prompt_scores: list[TokenEvent] | None = [] if scored else None
        """Those so far, if they are asked for. They leave with the first output."""
        self.cached_tokens = 0
        """How much of the prompt was in the prefix cache when it was first admitted."""
        self.replay_key: bytes | None = None
        self.events: list[TokenEvent] | None = None
        """These are kept only for the replay cache."""

        self._request_id = request.id
        self._index = request.index
        self._params = params
        self._prompt_length = len(request.prompt)
        self._max_tokens = max_tokens
        self._detokenizer = self.parser.detokenizer
        end_tokens = request.all_end_tokens(vocabulary.end_tokens)
        self._end_tokens = frozenset() if params.ignore_eos else end_tokens
        self._has_more_ends = bool(params.stop_token_ids or request.end_tokens)
        self._mask_ids = 0

    @property
    def passes_text_through(self) -> bool:
        """Whether nothing reads its tokens, so only the model's end token or the limit ends it."""
        watched = self.rules or self.tool_names or self._has_more_ends
        checked = self.prompt_scores is not None or self.expected is not None
        return self.parser.passes_through and not (watched or checked)

    def keep_events(self, replay_key: bytes, so_far: Iterable[TokenEvent]) -> None:
        """From now on, keep its events for the replay cache."""
        self.replay_key = replay_key
        self.events = list(so_far)

    def leave_weights(self) -> None:
        """The weights have changed, so it is not for replay. Its prompt's scores start again."""
        self.replay_key = None
        self.events = None
        if self.prompt_scores is not None:
            self.prompt_scores = []

    def set_cached_tokens(self, count: int) -> None:
        self.cached_tokens = min(count, self._prompt_length)

    def add_prompt_scores(self, scores: Iterable[TokenEvent]) -> None:
        assert self.prompt_scores is not None
        self.prompt_scores += scores

    def fold(self, events: Iterable[TokenEvent]) -> list[EngineOutput]:
        """Take events that were drawn before, for as long as the answer goes on."""
        return [self.advance(event) for event in events if not self.finished]

    def advance(self, event: TokenEvent) -> EngineOutput:
        """Fold in one event, whether just drawn, replayed or given with the request."""
        if event.sampling_mask:
            self._mask_ids += len(event.sampling_mask) // MASK_ID_BYTES
            if self._mask_ids > (limit := MAX_MASK_IDS // self._params.n):
                return self.end_without_token("error", _MASKS_TOO_LARGE.format(limit=limit))
        token = event.token
        parser = self.parser
        self.tokens.append(token)
        if self.events is not None:
            self.events.append(event)
        if token in self._params.stop_token_ids or token in self._end_tokens:
            return self._stop_at(event)
        generated = len(self.tokens) - self._prompt_length
        parser.feed(token, may_stop=generated > self._params.min_tokens)
        for rule in self.rules:
            rule.observe(event)
        if parser.done or (self.grammar and self.grammar.complete):
            return self._end(event, "stop")
        expected = self.expected
        unexpected = expected is not None and [token] != expected[generated - 1 : generated]
        if generated >= self._max_tokens or unexpected:
            return self._end(event, "length")
        return self._output(event)

    def pass_through(self, token: int) -> EngineOutput:
        """`advance`, for an answer that `passes_text_through` and a token that does not end it."""
        event = plain_event(token)
        text = self._detokenizer.feed(token)
        self.tokens.append(token)
        if self.events is not None:
            self.events.append(event)
        # This runs for most tokens, and `EngineOutput`'s own constructor takes twice as long.
        return _new_tuple(
            EngineOutput,
            (
                self._request_id,
                self._index,
                event,
                text,
                "",  # reasoning
                (),  # calls
                0,  # withheld
                None,  # finish_reason
                None,  # stop_reason
                0,  # reasoning_tokens
                None,  # thinking_closed_by
                self.cached_tokens,
                None,  # prompt_scores
                None,  # pooled
            ),
        )

    def abandon(self) -> None:
        """End it with no last output, because it was aborted or its step raised an error."""
        self.finished = True

    def cut_off(self) -> EngineOutput:
        """End it where it is, with any text that was held back."""
        self.prompt_scores = None
        self.parser.finish("length")
        return self.end_without_token("abort")

    def end_without_token(self, reason: FinishReason, detail: str | None = None) -> EngineOutput:
        self.finished = True
        return self._output(None, reason, detail)

    def end_pooled(self, pooled: bytes) -> EngineOutput:
        if not np.isfinite(np.frombuffer(pooled, np.float32)).all():
            return self.end_without_token("error", "The model gave a value that is not finite.")
        return self.end_without_token("stop")._replace(pooled=pooled)

    def _stop_at(self, event: TokenEvent) -> EngineOutput:
        """End at the caller's stop token or at the model's end token."""
        token = event.token
        is_stop_token = token in self._params.stop_token_ids
        if self._params.include_stop_str_in_output:
            self.parser.feed(token, may_stop=not is_stop_token)
        elif not is_stop_token:
            self.parser.feed_special(token)
        return self._end(event, "stop", token if is_stop_token else None)

    def _end(
        self, event: TokenEvent, reason: FinishReason, cause: int | None = None
    ) -> EngineOutput:
        self.finished = True
        reason = self.parser.finish(reason)
        return self._output(event, reason, self.parser.stops.matched or cause)

    def _output(
        self,
        event: TokenEvent | None,
        reason: FinishReason | None = None,
        cause: str | int | None = None,
    ) -> EngineOutput:
        scores = self.prompt_scores
        self.prompt_scores = None
        text, reasoning, calls = self.parser.take()
        return EngineOutput(
            self._request_id,
            self._index,
            event,
            text,
            reasoning if self._params.include_reasoning else "",
            calls,
            withheld=self.parser.stops.withheld,
            finish_reason=reason,
            stop_reason=cause,
            reasoning_tokens=self.parser.thought.tokens,
            thinking_closed_by=self.parser.thought.closed_by,
            cached_tokens=self.cached_tokens,
            prompt_scores=scores,
        )
