"""A request's state inside the engine."""

import functools
import operator
import time
from collections.abc import Iterable

import numpy as np

from dovetail_engine.cache.manager import PageHashes, PageTable
from dovetail_engine.cache.states import SequenceStates
from dovetail_engine.protocol.lora import AdapterWeights
from dovetail_engine.protocol.outputs import EngineOutput, FinishReason, TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.spec_decode.drafters import Drafter
from dovetail_kernels.draw import noise_counter, signed_seed

priority_of = operator.attrgetter("priority")

_plain_event = functools.cache(TokenEvent)
_new = tuple.__new__  # A named tuple's own constructor takes twice as long.


class Sequence:
    """`computed` tokens, whose keys and values are cached, catch up with the known `tokens`."""

    # Each step reads these for every sequence, and slots keep them in adjacent cache lines.
    __slots__ = (
        *("tokens", "table", "computed", "scheduled", "awaited", "in_flight", "finished", "plain"),
        *("prompt_length", "max_tokens", "prompt_scores", "grammar", "penalties", "tool_names"),
        *("events", "last_token_at", "counted", "cached_tokens", "_id", "_index", "_detokenizer"),
        "__dict__",
    )

    table: PageTable
    """Its request slot and its pages. It has them only while it is running."""
    states: SequenceStates
    """The same for a model with recurrent layers."""

    def __init__(
        self,
        request: Request,
        factory: RuleFactory,
        max_model_len: int,
        adapter: AdapterWeights | None = None,
    ) -> None:
        self.request = request
        self.adapter = adapter
        self.priority = request.params.priority
        self.params = params = request.params
        self.tokens = list(request.prompt)
        self.prompt_length = len(request.prompt)
        room = max_model_len - len(self.tokens)
        self.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        state = factory.create(request, self.max_tokens)
        self.parser, self.rules, self.grammar, self.tool_names = state[:4]
        self.thinking_budget = state.thinking_budget
        self.penalties = state.penalties
        plugins = params.logits_processor_args
        self.stateful = bool(plugins or self.penalties) or any(r.stateful for r in self.rules)
        self.plain = not (self.rules or plugins) and params.logprobs is None
        """Whether its slot holds all that the sampler needs to know."""
        self.expected = None if request.expected is None else list(request.expected)
        self.finished = False
        scored = params.prompt_logprobs is not None and request.delivered == 0
        self.prompt_scores: list[TokenEvent] | None = [] if scored else None

        self.computed = 0
        self.scheduled = 0
        """What `computed` will be if the steps in flight go as planned."""
        self.awaited = 0
        """1 while a step is planned with a token that only the device has seen."""
        self.counted = 0
        """How many of its tokens are in its slot's counts for penalties."""
        self.page_hashes = PageHashes(params.cache_salt or "", adapter.digest if adapter else "")
        self.long_rope = False
        """Whether it rotates with longrope's long factors."""
        self.cached_tokens = 0
        """How much of the prompt was in the prefix cache when it was first admitted."""
        self.in_flight = 0
        """How many unfinished steps it is in."""
        self.drafter: Drafter | None = None
        self.replay_key: bytes | None = None
        self.events: list[TokenEvent] | None = None
        """These are kept only for the replay cache."""

        self.arrived_at = time.monotonic()
        self.started = False
        self.last_token_at: float | None = None

        self._id = request.id
        self._index = request.index
        self._detokenizer = self.parser.detokenizer
        self._vocab_size = factory.vocabulary.size
        ends = factory.vocabulary.end_tokens | request.end_tokens
        self._end_tokens = frozenset() if params.ignore_eos else ends

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def behind(self) -> int:
        """How many known tokens are still to be scheduled. A decoding sequence is one behind."""
        return len(self.tokens) + self.awaited - self.scheduled

    @property
    def passes_text_through(self) -> bool:
        """Whether no rule or parser reads its tokens, so only an end token or the limit ends it."""
        own_ends = self.params.stop_token_ids or self.request.end_tokens
        watched = own_ends or self.tool_names or self.prompt_scores is not None
        return self.plain and self.parser.passes_through and not watched and self.expected is None

    def metadata(self, position: int) -> SamplingMetadata:
        """The request's sampling settings at an output position, before any rule's edits."""
        request = self.request
        params = self.params
        top_k = self.params.top_k or 0
        return SamplingMetadata(
            temperature=params.temperature or 0.0,
            top_p=params.top_p or 0.0,
            min_p=params.min_p or 0.0,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            seed=signed_seed(request.seed),
            counter=noise_counter(request.choice, position),
            request_id=request.id,
            logprobs=params.logprobs,
            processed=params.logprobs is not None and params.logprobs_mode == "processed_logprobs",
            penalties=self.penalties,
        )

    def fold(self, events: Iterable[TokenEvent]) -> list[EngineOutput]:
        """Take events that were drawn before, for as long as the answer goes on."""
        return [self.advance(event) for event in events if not self.finished]

    def advance(self, event: TokenEvent) -> EngineOutput:
        """Fold in one event, whether just drawn, replayed or given with the request."""
        token = event.token
        parser = self.parser
        self.tokens.append(token)
        if self.events is not None:
            self.events.append(event)
        if token in self.params.stop_token_ids or token in self._end_tokens:
            return self._stop_at(event)
        parser.feed(token, may_stop=self.generated > self.params.min_tokens)
        for rule in self.rules:
            rule.observe(event)
        if parser.done or (self.grammar and self.grammar.complete):
            return self._end(event, "stop")
        count = self.generated
        expected = self.expected
        if count >= self.max_tokens or (
            expected is not None and [token] != expected[count - 1 : count]
        ):
            return self._end(event, "length")
        return self._output(event)

    def pass_through(self, token: int) -> EngineOutput:
        """`advance`, for a sequence that `passes_text_through` and a token that does not end it."""
        event = _plain_event(token)
        text = self._detokenizer.feed(token)
        cached = self.cached_tokens
        self.tokens.append(token)
        if self.events is not None:
            self.events.append(event)
        own = self._id, self._index, event, text, "", (), 0, None, None, 0, None, cached, None, None
        return _new(EngineOutput, own)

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
        callers_own = token in self.params.stop_token_ids
        if self.params.include_stop_str_in_output:
            self.parser.feed(token, may_stop=not callers_own)
        elif not callers_own:
            self.parser.feed_special(token)
        return self._end(event, "stop", token if callers_own else None)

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
            self.request.id,
            self.request.index,
            event,
            text,
            reasoning if self.params.include_reasoning else "",
            calls,
            withheld=self.parser.stops.withheld,
            finish_reason=reason,
            stop_reason=cause,
            reasoning_tokens=self.parser.thought.tokens,
            thinking_closed_by=self.parser.thought.closed_by,
            cached_tokens=self.cached_tokens,
            prompt_scores=scores,
        )
