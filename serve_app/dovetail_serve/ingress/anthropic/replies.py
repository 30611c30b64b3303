"""What `/v1/messages` sends."""

from typing import Any, Literal

from dovetail_serve.ingress.openai.replies import Sent


class MessageErrorDetail(Sent):
    type: str
    message: str


class MessageError(Sent):
    type: Literal["error"]
    error: MessageErrorDetail


class TokenCount(Sent):
    input_tokens: int


class Text(Sent):
    type: Literal["text"]
    text: str


class Thought(Sent):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUse(Sent):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    """If the model wrote no valid JSON, its text is here as INVALID_JSON."""


class ThinkingTokens(Sent):
    thinking_tokens: int


class MessageUsage(Sent):
    input_tokens: int
    """Those of the prompt that were not read from the cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Stop(Sent):
    stop_reason: (
        Literal[
            "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
        ]
        | None
    )
    stop_sequence: str | None


class Message(Stop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Thought | Text | ToolUse]
    usage: MessageUsage


class MessageStart(Sent):
    type: Literal["message_start"]
    message: Message


class BlockStart(Sent):
    type: Literal["content_block_start"]
    index: int
    content_block: Thought | Text | ToolUse


class TextDelta(Sent):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(Sent):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(Sent):
    type: Literal["signature_delta"]
    signature: str


class InputDelta(Sent):
    type: Literal["input_json_delta"]
    partial_json: str


class BlockDelta(Sent):
    type: Literal["content_block_delta"]
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputDelta


class BlockStop(Sent):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(Sent):
    type: Literal["message_delta"]
    delta: Stop
    usage: MessageUsage


class Signal(Sent):
    type: Literal["ping", "message_stop"]


Event = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | Signal | MessageError
