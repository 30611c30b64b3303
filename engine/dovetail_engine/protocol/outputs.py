"""What the engine gives out: token events, and the text and tool calls that they add."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length", "tool_calls", "abort", "error"]

MASK_ID_BYTES = 4


def pack_ids(ids: Sequence[int] | np.ndarray) -> bytes:
    """As bytes, a mask is quick to pickle, and the garbage collector does not walk it."""
    return np.asarray(ids, np.int32).tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    return np.frombuffer(packed, np.int32).tolist()


class RankedToken(NamedTuple):
    token: int
    logprob: float
    rank: int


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
    rank: int | None = None
    """With a logprob: the token's place in the same distribution, from 1."""
    sampling_mask: bytes | None = None
    """If asked for: the ids that could have been drawn, in ascending order, from `pack_ids`."""

    def ranked(self) -> list[RankedToken]:
        """The token, and then its other alternatives, best first. It must have a logprob."""
        assert self.logprob is not None and self.rank is not None
        others = [
            RankedToken(token, logprob, rank)
            for rank, (token, logprob) in enumerate(self.top_logprobs, 1)
            if token != self.token
        ]
        return [RankedToken(self.token, self.logprob, self.rank), *others]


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
