"""What goes into the engine and what comes out: plain data, fit to cross a process boundary."""

import numbers
import secrets
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, Self

from dovetail_engine.constraints import Structure, Turn
from dovetail_engine.errors import RequestError, context_too_long

MAX_SEQUENCES = 1024
MAX_STOP_STRINGS = 64
MAX_TOP_LOGPROBS = 20

SAMPLING_DEFAULTS: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
"""The fields that `generation_config.json` can set, and their values if it does not."""

EFFORTS = {"none": 0, "minimal": 0.25, "low": 0.5, "medium": 1, "high": 2, "xhigh": 4}
"""Each `reasoning_effort`, as a multiple of the `thinking_budget` setting."""

_ANY = sys.float_info.max
RANGES: dict[str, tuple[type, float, float]] = {
    "n": (int, 1, MAX_SEQUENCES),
    "max_tokens": (int, 0, _ANY),
    "temperature": (float, 0, _ANY),
    "top_k": (int, -1, _ANY),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "min_tokens": (int, 0, _ANY),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0, _ANY),
    "thinking_token_budget": (int, 0, _ANY),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_TOP_LOGPROBS),
}


def _check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    numeric = isinstance(value, int | kind)
    if not (numeric and low <= value <= high):
        noun = "an integer" if kind is int else "a finite number"
        span = f"of at least {low}" if high == _ANY else f"from {low} to {high}"
        raise RequestError(f"{name} must be {noun} {span}, not {value!r:.40}.", name)


@dataclass(frozen=True)
class ConfidenceStop:
    min_thinking_tokens: int = 400
    threshold: float = 0.95
    run_length: int = 30

    def __post_init__(self) -> None:
        _check_number("confidence_stop.min_thinking_tokens", self.min_thinking_tokens, int, 0, _ANY)
        _check_number("confidence_stop.threshold", self.threshold, float, 0, 1)
        _check_number("confidence_stop.run_length", self.run_length, int, 1, _ANY)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if given.keys() - known:
            raise RequestError(f"confidence_stop takes only {', '.join(known)}.", "confidence_stop")
        return cls(**{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop.

    A sampling field left as None takes the model's value from `generation_config.json`.
    `max_tokens=None` runs to the end of the context window.
    """

    n: int = 1
    max_tokens: int | None = 16
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Collection[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Collection[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits_processor_args: Mapping[str, Any] | None = None
    structured_outputs: Mapping[str, Any] | Structure | None = None
    thinking_token_budget: int | None = None
    reasoning_effort: str | None = None
    confidence_stop: bool | Mapping[str, Any] | ConfidenceStop | None = None
    loop_stop: bool = False
    adaptive_sampling: bool | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name, bounds in RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check_number(name, value, *bounds)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if len(stop) > MAX_STOP_STRINGS:
            raise RequestError(f"stop can hold at most {MAX_STOP_STRINGS} strings.", "stop")
        object.__setattr__(self, "stop", tuple(text for text in stop if text))
        object.__setattr__(self, "stop_token_ids", frozenset(self.stop_token_ids or ()))
        if isinstance(self.structured_outputs, Mapping):
            object.__setattr__(self, "structured_outputs", Structure.parse(self.structured_outputs))
        if isinstance(self.confidence_stop, Mapping):
            object.__setattr__(self, "confidence_stop", ConfidenceStop.parse(self.confidence_stop))
        for name, kind in [
            ("structured_outputs", Structure),
            ("confidence_stop", bool | ConfidenceStop),
        ]:
            if not isinstance(getattr(self, name), kind | None):
                raise RequestError(f"{name} must be an object.", name)
        if self.reasoning_effort not in (None, *EFFORTS):
            message = f"reasoning_effort must be one of {', '.join(EFFORTS)}."
            raise RequestError(message, "reasoning_effort")
        if self.repetition_penalty == 0:
            raise RequestError("repetition_penalty must be above 0.", "repetition_penalty")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is over max_tokens, {self.max_tokens}.", "min_tokens")
        for bias in (self.logit_bias or {}).values():
            _check_number("logit_bias", bias, float, -100, 100)
        if self.allowed_token_ids is not None:
            if len(self.allowed_token_ids) == 0:
                raise RequestError("allowed_token_ids is empty.", "allowed_token_ids")
            object.__setattr__(self, "allowed_token_ids", frozenset(self.allowed_token_ids))


class TokenEvent(NamedTuple):
    """One chosen token. A sequence's state is a pure fold over its events."""

    token: int
    # If a rule or the caller asks, these describe the raw row: at temperature 1, before any edit.
    top1_probability: float | None = None
    entropy: float | None = None
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Request:
    """One sequence to generate: one choice of one prompt."""

    id: str
    """Shared by the sequences of one answer, which are aborted together."""
    index: int
    """The sequence's place in the answer: `prompt * n + choice`."""
    prompt: Sequence[int]
    params: SamplingParams
    seed: int
    turn: Turn | None = None
    events: Sequence[TokenEvent] = ()
    """Events already produced. The engine folds them and decodes on."""
    delivered: int = 0
    """How many of `events` the client has had."""

    @property
    def choice(self) -> int:
        return self.index % self.params.n

    def check(self, vocab_size: int, max_model_len: int) -> None:
        """Refuse what a model of this size cannot run."""
        if not self.prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if len(self.prompt) + (self.params.max_tokens != 0) > max_model_len:
            raise context_too_long(max_model_len, len(self.prompt))
        for name in ("prompt", "stop_token_ids", "allowed_token_ids", "logit_bias"):
            ids = getattr(self if name == "prompt" else self.params, name) or ()
            for token in (min(ids, default=0), max(ids, default=0)):
                if not (isinstance(token, numbers.Integral) and 0 <= int(token) < vocab_size):
                    raise RequestError(
                        f"{name} holds the token id {token!r:.40}, but this model's ids run from "
                        f"0 to {vocab_size - 1}.",
                        name,
                    )


def check_sequence_count(prompts: int, n: int) -> None:
    if prompts * n > MAX_SEQUENCES:
        raise RequestError(
            f"A request can hold at most {MAX_SEQUENCES} sequences (prompts × n), "
            f"not {prompts * n}.",
            "n" if n > 1 else "prompt",
        )


def fan_out(
    request_id: str,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams,
    turn: Turn | None = None,
) -> list[Request]:
    """A request for each choice of each prompt, all under one seed."""
    # Below 2⁵³, so that JavaScript can hand it back.
    seed = secrets.randbits(53) if params.seed is None else params.seed
    return [
        Request(request_id, number * params.n + choice, prompt, params, seed, turn)
        for number, prompt in enumerate(prompts)
        for choice in range(params.n)
    ]


FinishReason = Literal["stop", "length", "tool_calls", "error"]


class CallDelta(NamedTuple):
    """More of a tool call's arguments. A call's first delta has its id and name."""

    call: int
    arguments: str
    id: str | None = None
    name: str | None = None


class Output(NamedTuple):
    """One step of one sequence's answer. Only a last output can lack an event."""

    request_id: str
    sequence: int
    """The request's `index`."""
    event: TokenEvent | None
    text: str = ""
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    withheld: int = 0
    """How many of the last characters decoded are, or may be, part of a stop string."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or the caller's stop token that ended it, or what the error was."""
    reasoning_tokens: int = 0
    """So far, like the next two."""
    thinking_closed_by: str | None = None
    cached_tokens: int = 0
    prompt_scores: Sequence[TokenEvent] | None = None
    """On the first output, if asked for: the prompt's tokens from its second on."""
