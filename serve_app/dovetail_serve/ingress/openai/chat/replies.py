"""What `/v1/chat/completions` and `/v1/completions` send."""

from typing import Literal

from dovetail_serve.ingress.openai.replies import Error, Sent


class CachedTokens(Sent):
    cached_tokens: int


class ReasoningTokens(Sent):
    reasoning_tokens: int


class Usage(Sent):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class Envelope(Sent):
    id: str
    created: int
    model: str
    usage: Usage | None = None
    """In a stream, only in a last chunk with no choices, and only if asked for."""


class Choice(Sent):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None = None
    """The stop string or stop token that matched."""
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []


class TextLogprobs(Sent):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class TokenLogprob(Sent):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(Sent):
    content: list[ChosenToken]
    refusal: None


class CalledFunction(Sent):
    name: str
    arguments: str


class Call(Sent):
    id: str
    type: Literal["function"]
    function: CalledFunction


class FunctionDelta(Sent):
    name: str | None = None
    arguments: str


class CallDelta(Sent):
    """The first delta of a call has its id, type and name."""

    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionDelta


class Reasoned(Sent):
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The same as reasoning."""


class ChatAnswer(Reasoned):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[Call] = []


class ChatDelta(Reasoned):
    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[CallDelta] = []


class ChatChoice(Choice):
    logprobs: ChatLogprobs | None
    thinking_closed_by: Literal["model", "budget", "confidence", "loop"] | None = None


class WholeChatChoice(ChatChoice):
    message: ChatAnswer


class StreamedChatChoice(ChatChoice):
    delta: ChatDelta


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[WholeChatChoice]


class ChatCompletionChunk(Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[StreamedChatChoice]


ChatEvent = ChatCompletionChunk | Error
CompletionEvent = Completion | Error
