"""What `/v1/chat/completions` sends."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field

from dovetail_serve.ingress.images import PromptIds
from dovetail_serve.ingress.openai.choices import Choice, Envelope
from dovetail_serve.ingress.openai.logprobs import ChatLogprobs, PromptLogprobs
from dovetail_serve.ingress.schema import ReplyObject

ThinkingClosedBy = Literal["model", "budget", "confidence", "loop"]


class CalledFunction(ReplyObject):
    name: str
    arguments: str


class ChatToolCall(ReplyObject):
    id: str
    type: Literal["function"]
    function: CalledFunction


class FunctionDelta(ReplyObject):
    name: NotRequired[str]
    arguments: str


class CallDelta(ReplyObject):
    """The first delta of a call has its id, type and name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class ReasoningFields(ReplyObject):
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[Annotated[str, Field(description="The same as reasoning.")]]


class ChatAnswer(ReasoningFields):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: NotRequired[list[ChatToolCall]]


class ChatDelta(ReasoningFields):
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[str]
    tool_calls: NotRequired[list[CallDelta]]


class ChatChoice(Choice):
    logprobs: ChatLogprobs | None
    thinking_closed_by: NotRequired[ThinkingClosedBy | None]


class WholeChatChoice(ChatChoice):
    message: ChatAnswer


class StreamedChatChoice(ChatChoice):
    delta: ChatDelta


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[WholeChatChoice]
    prompt_token_ids: NotRequired[PromptIds]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatCompletionChunk(Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[StreamedChatChoice]
