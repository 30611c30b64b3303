"""What `/v1/messages` sends."""

from typing import Any, Literal, NotRequired

from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.schema import ReplyObject

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessageErrorDetail(ReplyObject):
    type: str
    message: str


class MessageError(ReplyObject):
    type: Literal["error"]
    error: MessageErrorDetail


def error_body(error: ApiError) -> MessageError:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class TokenCount(ReplyObject):
    input_tokens: int


class TextContent(ReplyObject):
    type: Literal["text"]
    text: str


class ThinkingContent(ReplyObject):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(ReplyObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    """If the model wrote no valid JSON, its text is here as INVALID_JSON."""


ContentBlock = ThinkingContent | TextContent | ToolUseContent


class ThinkingTokens(ReplyObject):
    thinking_tokens: int


class MessageUsage(ReplyObject):
    input_tokens: int
    """The prompt's tokens that were not read from the cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Stop(ReplyObject):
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
    system_fingerprint: str
    content: list[ContentBlock]
    usage: MessageUsage


class MessageStart(ReplyObject):
    type: Literal["message_start"]
    message: Message


class BlockStart(ReplyObject):
    type: Literal["content_block_start"]
    index: int
    content_block: ContentBlock


class TextDelta(ReplyObject):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(ReplyObject):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(ReplyObject):
    type: Literal["signature_delta"]
    signature: str


class InputDelta(ReplyObject):
    type: Literal["input_json_delta"]
    partial_json: str


ContentDelta = TextDelta | ThinkingDelta | SignatureDelta | InputDelta


class BlockDelta(ReplyObject):
    type: Literal["content_block_delta"]
    index: int
    delta: ContentDelta


class BlockStop(ReplyObject):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(ReplyObject):
    type: Literal["message_delta"]
    delta: Stop
    usage: MessageUsage
    system_fingerprint: NotRequired[str]
    """Only if the weights have changed since the message started."""


class MessageSignal(ReplyObject):
    type: Literal["ping", "message_stop"]


MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | MessageSignal
