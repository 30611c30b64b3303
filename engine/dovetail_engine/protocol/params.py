"""Sampling parameters, and the limits that they are checked against."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.options import LogprobsMode

MAX_SEQUENCES = 1024
MAX_STOP_STRINGS = 64
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 128
MAX_TOP_LOGPROBS = 128
MAX_MASK_IDS = 1 << 25
"""The ids in all the sampling masks of one prompt. Each of its choices has an equal share."""

SAMPLING_DEFAULTS: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
"""The fields that `generation_config.json` can set, and their values if it does not."""

EFFORTS = {"none": 0, "minimal": 0.25, "low": 0.5, "medium": 1, "high": 2, "xhigh": 4, "max": 4}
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
    "truncate_prompt_tokens": (int, -1, _ANY),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0, _ANY),
    "thinking_token_budget": (int, 0, _ANY),
    "priority": (int, -(2**31), 2**31 - 1),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_TOP_LOGPROBS),
}


def _check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    numeric = isinstance(value, int | kind)
    if not (numeric and low <= value <= high):
        noun = "an integer" if kind is int else "a finite number"
        span = f"of at least {low}" if high == _ANY else f"from {low} to {high}"
        raise RequestError.for_field(name, f"must be {noun} {span}, not {value!r:.40}.")


def _checked_words(bad_words: str | Sequence[str] | None) -> tuple[str, ...]:
    words = (bad_words,) if isinstance(bad_words, str) else tuple(bad_words or ())
    if len(words) > MAX_BAD_WORDS:
        raise RequestError.for_field("bad_words", f"can hold at most {MAX_BAD_WORDS} words.")
    for word in words:
        if not (isinstance(word, str) and word.strip() and len(word) <= MAX_BAD_WORD_CHARACTERS):
            problem = f"must hold words of 1 to {MAX_BAD_WORD_CHARACTERS} characters"
            raise RequestError.for_field("bad_words", f"{problem}, not {word!r:.40}.")
    return words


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
    def parse(cls, spec: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if spec.keys() - known:
            raise RequestError.for_field("confidence_stop", f"takes only {', '.join(known)}.")
        return cls(**{name: value for name, value in spec.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop.

    A sampling field left as None takes the model's value from `generation_config.json`.
    `max_tokens=None` runs to the end of the context window. `seed=-1` means no seed.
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
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    include_reasoning: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    ignore_eos: bool = False
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Collection[int] | None = None
    bad_words: Sequence[str] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits_processor_args: Mapping[str, Any] | None = None
    structured_outputs: Mapping[str, Any] | StructuredOutput | None = None
    thinking_token_budget: int | None = None
    reasoning_effort: str | None = None
    confidence_stop: bool | Mapping[str, Any] | ConfidenceStop | None = None
    loop_stop: bool = False
    adaptive_sampling: bool | None = None
    cache_salt: str | None = None
    priority: int = 0
    logprobs_mode: LogprobsMode | None = None
    return_sampling_mask: bool | None = None

    def __post_init__(self) -> None:
        for name, (number_type, low, high) in RANGES.items():
            if (value := getattr(self, name)) is not None or name == "priority":
                _check_number(name, value, number_type, low, high)
        if self.seed == -1:
            object.__setattr__(self, "seed", None)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if len(stop) > MAX_STOP_STRINGS:
            raise RequestError.for_field("stop", f"can hold at most {MAX_STOP_STRINGS} strings.")
        object.__setattr__(self, "stop", tuple(text for text in stop if text))
        object.__setattr__(self, "stop_token_ids", frozenset(self.stop_token_ids or ()))
        object.__setattr__(self, "bad_words", _checked_words(self.bad_words))
        if self.truncate_prompt_tokens == 0:
            raise RequestError.for_field("truncate_prompt_tokens", "must be -1 or at least 1.")
        if self.truncation_side not in ("left", "right"):
            raise RequestError.for_field("truncation_side", "must be left or right.")
        if isinstance(self.structured_outputs, Mapping):
            object.__setattr__(
                self, "structured_outputs", StructuredOutput.parse(self.structured_outputs)
            )
        if isinstance(self.confidence_stop, Mapping):
            object.__setattr__(self, "confidence_stop", ConfidenceStop.parse(self.confidence_stop))
        for name, kind in [
            ("structured_outputs", StructuredOutput),
            ("confidence_stop", bool | ConfidenceStop),
        ]:
            if not isinstance(getattr(self, name), kind | None):
                raise RequestError.for_field(name, "must be an object.")
        if self.reasoning_effort not in (None, *EFFORTS):
            problem = f"must be one of {', '.join(EFFORTS)}."
            raise RequestError.for_field("reasoning_effort", problem)
        if self.logprobs_mode not in (None, *get_args(LogprobsMode)):
            problem = f"must be one of {', '.join(get_args(LogprobsMode))}."
            raise RequestError.for_field("logprobs_mode", problem)
        if self.repetition_penalty == 0:
            raise RequestError.for_field("repetition_penalty", "must be above 0.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError.for_field("min_tokens", f"is over max_tokens, {self.max_tokens}.")
        for bias in (self.logit_bias or {}).values():
            _check_number("logit_bias", bias, float, -100, 100)
        if self.allowed_token_ids is not None:
            if len(self.allowed_token_ids) == 0:
                raise RequestError.for_field("allowed_token_ids", "is empty.")
            object.__setattr__(self, "allowed_token_ids", frozenset(self.allowed_token_ids))

    def truncated(self, prompt: list[int], max_model_len: int) -> list[int]:
        """The part of a prompt that `truncate_prompt_tokens` keeps. -1 leaves room to answer."""
        if (size := self.truncate_prompt_tokens) is None:
            return prompt
        if size == -1:
            size = max_model_len - (1 if self.max_tokens is None else self.max_tokens)
        if size < 1:
            problem = f"leaves no room for a prompt in the window of {max_model_len} tokens."
            raise RequestError.for_field("max_tokens", problem)
        return prompt[-size:] if self.truncation_side == "left" else prompt[:size]
