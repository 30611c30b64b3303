"""What `/inference/v1/generate` sends."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field

from dovetail_serve.ingress.openai.logprobs import PromptLogprobs
from dovetail_serve.ingress.openai.replies import Usage
from dovetail_serve.ingress.schema import ReplyObject
from dovetail_serve.ingress.weight_history import VersionSpan


class RankedLogprob(ReplyObject):
    token_id: int
    token: Annotated[str, Field(description="The id again, spelled token_id:123.")]
    logprob: float
    rank: int


class GeneratedLogprob(RankedLogprob):
    top_logprobs: list[RankedLogprob]
    """The token itself, and then its other alternatives, best first."""


class GenerateLogprobs(ReplyObject):
    content: list[GeneratedLogprob]


class GenerateChoice(ReplyObject):
    index: int
    token_ids: list[int]
    logprobs: GenerateLogprobs | None
    sampling_mask: list[list[int]] | None
    """For each token, the ids that it was drawn from, in ascending order."""
    finish_reason: Literal["stop", "length", "abort"] | None
    stop_reason: str | int | None
    """The stop string or stop token that matched."""
    weight_versions: NotRequired[list[VersionSpan]]
    """Which weights gave its tokens. It comes with the finish reason."""


class GenerateReply(ReplyObject):
    """A whole reply, or a chunk of a stream, which has the next part of each list."""

    request_id: str
    model: str
    system_fingerprint: str
    seed: int
    """The seed that gives these choices again."""
    choices: list[GenerateChoice]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]
    usage: NotRequired[Usage]
    """A stream has this only where stream_options asks for it."""
