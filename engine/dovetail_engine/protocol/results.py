"""What `LLM` returns, shaped like vLLM's results."""

from dataclasses import dataclass, field

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent, ToolCallDelta, unpack_ids


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    """From 1."""


@dataclass
class SamplingMask:
    token_ids: list[list[int]] = field(default_factory=list)
    """For each token of a choice, the ids that it was drawn from, in ascending order."""


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text, which is cut off if the choice was."""


@dataclass
class CompletionOutput:
    """One choice. If `finish_reason` is "error", `stop_reason` says what went wrong."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""
    reasoning_tokens: int = 0
    thinking_closed_by: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    # One entry for each token if `logprobs` was asked for, and else none.
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    top1_probabilities: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    sampling_mask: SamplingMask | None = None


@dataclass
class RequestOutput:
    """The choices for one prompt, and the seed that gives them again."""

    prompt: str | None
    prompt_token_ids: list[int]
    seed: int
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    index: int = field(default=0, compare=False)
    """The prompt's place in its call."""
    system_fingerprint: str = field(default="", compare=False)


@dataclass(frozen=True)
class Delta:
    """What one token adds to the choice `choice` of the prompt `index`."""

    index: int
    choice: int
    token_id: int | None
    text: str
    reasoning: str
    tool_calls: tuple[ToolCallDelta, ...]
    logprobs: dict[int, Logprob] | None
    finish_reason: str | None
    stop_reason: str | int | None
    sampling_mask: list[int] | None = None

    @classmethod
    def of(cls, index: int, output: EngineOutput) -> "Delta":
        event = output.event
        return cls(
            index=index,
            choice=output.sequence,
            token_id=event.token if event else None,
            text=output.text,
            reasoning=output.reasoning,
            tool_calls=output.calls,
            logprobs=_logprobs(event) if event and event.logprob is not None else None,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            sampling_mask=unpack_ids(mask) if event and (mask := event.sampling_mask) else None,
        )


@dataclass
class PoolingOutput:
    embedding: list[float] | None = None
    score: float | None = None


@dataclass
class PoolingRequestOutput:
    """The result of `embed` or `score` for one input."""

    prompt_token_ids: list[int]
    outputs: PoolingOutput


def _logprobs(event: TokenEvent) -> dict[int, Logprob]:
    return {token: Logprob(logprob, rank) for token, logprob, rank in event.ranked()}


def fold_output(result: RequestOutput, output: EngineOutput) -> None:
    choice = result.outputs[output.sequence]
    event = output.event
    choice.text += output.text
    if output.reasoning:
        choice.reasoning += output.reasoning
    for delta in output.calls:
        if delta.call == len(choice.tool_calls):
            choice.tool_calls.append(ToolCall(delta.id or "", delta.name or "", ""))
        choice.tool_calls[-1].arguments += delta.arguments
    if output.finish_reason:
        choice.finish_reason = output.finish_reason
        choice.stop_reason = output.stop_reason
        choice.reasoning_tokens = output.reasoning_tokens
        choice.thinking_closed_by = output.thinking_closed_by
    if output.prompt_scores is not None:
        result.prompt_logprobs = [None, *map(_logprobs, output.prompt_scores)]
    if event is None:
        return
    choice.token_ids.append(event.token)
    if event.logprob is not None:
        choice.logprobs.append(_logprobs(event))
        choice.top1_probabilities.append(event.top1_probability or 0.0)
        choice.entropies.append(event.entropy or 0.0)
    if event.sampling_mask:
        choice.sampling_mask = choice.sampling_mask or SamplingMask()
        choice.sampling_mask.token_ids.append(unpack_ids(event.sampling_mask))
