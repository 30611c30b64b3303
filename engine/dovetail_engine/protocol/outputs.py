"""What the engine gives out: token events, and the text and tool calls that they add."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "tool_calls", "abort", "error"]


class TokenEvent(NamedTuple):
    """One chosen token. A sequence's state is a pure fold over its events."""

    token: int
    # If a rule or the caller asks, these describe the raw row: at temperature 1, before any edit.
    # With `processed_logprobs`, the logprobs describe what the token was drawn from instead.
    top1_probability: float | None = None
    entropy: float | None = None
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    forced: bool = False
    """A rule forced it. It then has figures only if the caller asked, so rules must ignore them."""


plain_event = functools.cache(TokenEvent)
"""The event of a token that has no figures. Sharing it gives the collector less to walk."""


class ToolCallDelta(NamedTuple):
    """More of a tool call's arguments. A call's first delta has its id and name."""

    call: int
    arguments: str
    id: str | None = None
    name: str | None = None


class EngineOutput(NamedTuple):
    """One step of one sequence's answer. Only a last output can lack an event."""

    request_id: str
    sequence: int
    """The request's `index`."""
    event: TokenEvent | None
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    withheld: int = 0
    """How many of the last characters decoded are, or may be, part of a stop string."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or the caller's stop token that ended it, or what the error was."""
    reasoning_tokens: int = 0
    """This and the next two fields describe the whole answer so far."""
    thinking_closed_by: str | None = None
    cached_tokens: int = 0
    prompt_scores: Sequence[TokenEvent] | None = None
    """On the first output, if asked for: the prompt's tokens from its second on."""
    pooled: bytes | None = None
    """The fp32 vector or logit of a request that is `pooled`."""
