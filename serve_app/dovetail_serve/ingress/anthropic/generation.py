"""Turning the engine's outputs into Anthropic's stream events, and those into a whole message."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator

import pydantic_core

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.anthropic.replies import (
    BlockDelta,
    ContentBlock,
    ContentDelta,
    Message,
    MessageDelta,
    MessageError,
    MessageEvent,
    MessageUsage,
    Stop,
    error_body,
)
from dovetail_serve.ingress.anthropic.request import MessagesBody
from dovetail_serve.ingress.blocks import BlockGeneration, OutputBlock
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import MAX_PIECE, pieces
from dovetail_serve.ingress.schema import UNSUPPORTED


class MessagesGeneration(BlockGeneration[MessagesBody, MessageEvent, Message]):
    _started = False

    def make_requests(self) -> list[Request]:
        last = self.body.messages[-1]
        if last.role == "assistant" and any(block.type == "tool_use" for block in last.content):
            problem = "cannot end with a tool_use block. Send its tool_result."
            raise RequestError.for_field("messages", problem, UNSUPPORTED)
        requests = self.body.requests(self.processor, f"msg_{uuid.uuid4().hex}")
        self.body.check_image_sizes(self.service, requests[0])
        return requests

    def events(self, output: EngineOutput) -> Iterator[MessageEvent]:
        if not self._started:  # Only the first output tells how much of the prompt was cached.
            self._started = True
            message: Message = {
                "id": self.id,
                "type": "message",
                "role": "assistant",
                "content": [],
                "model": self.model,
                "system_fingerprint": self.fingerprint,
                "stop_reason": None,
                "stop_sequence": None,
                "usage": self._usage(0, 0),
            }
            yield {"type": "message_start", "message": message}
        yield from super().events(output)

    def opened(self, block: OutputBlock) -> Iterator[MessageEvent]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _empty(block)}

    def added(self, block: OutputBlock, text: str) -> MessageEvent:
        if block.kind == "text":
            return _delta(block, {"type": "text_delta", "text": text})
        if block.kind == "reasoning":
            return _delta(block, {"type": "thinking_delta", "thinking": text})
        return {"type": "ping"}  # A call's input is held back until it can be checked.

    def closed(self, block: OutputBlock) -> Iterator[MessageEvent]:
        if block.kind == "reasoning":
            # Some clients drop a thought that has no signature. This server never checks one.
            yield _delta(block, {"type": "signature_delta", "signature": self.id})
        if block.kind == "call":
            for piece in pieces(_tool_input(block)):
                yield _delta(block, {"type": "input_json_delta", "partial_json": piece})
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self, last: EngineOutput) -> Iterator[MessageEvent]:
        usage = self._usage(self.answer.completion_tokens, last.reasoning_tokens)
        delta: MessageDelta = {"type": "message_delta", "delta": self._stop(last), "usage": usage}
        if self.answer.weights.mixed:
            delta["system_fingerprint"] = self.fingerprint
        yield delta
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[MessageError]:
        yield error_body(error)

    async def fold(self, events: AsyncIterator[MessageEvent]) -> Message:
        parts: list[str] = []
        async for event in events:
            if event["type"] == "message_start":
                message = event["message"]
            elif event["type"] == "content_block_start":
                message["content"].append(event["content_block"])
            elif event["type"] == "content_block_delta":
                _apply(event["delta"], message["content"][-1], parts)
            elif event["type"] == "content_block_stop":
                _complete(message["content"][-1], "".join(parts))
                parts.clear()
            elif event["type"] == "message_delta":
                message = {**message, **event["delta"], "usage": event["usage"]}
        return {**message, "system_fingerprint": self.fingerprint}  # An update may have changed it.

    def _stop(self, last: EngineOutput) -> Stop:
        stop: Stop = {"stop_reason": "end_turn", "stop_sequence": None}
        if last.finish_reason == "length":
            written = self.answer.completion_tokens
            has_room = self.answer.prompt_tokens + written < self.processor.max_model_len
            at_limit = has_room or written == self.body.max_tokens
            stop["stop_reason"] = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif last.finish_reason == "tool_calls":
            stop["stop_reason"] = "tool_use"
        elif isinstance(last.stop_reason, str):
            stop = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason[:MAX_PIECE]}
        return stop

    def _usage(self, output_tokens: int, thinking_tokens: int) -> MessageUsage:
        cached = self.answer.cached_tokens
        return {
            "input_tokens": self.answer.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
            "output_tokens_details": {"thinking_tokens": thinking_tokens},
        }


def _empty(block: OutputBlock) -> ContentBlock:
    if block.kind == "text":
        return {"type": "text", "text": ""}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _delta(block: OutputBlock, delta: ContentDelta) -> BlockDelta:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _tool_input(call: OutputBlock) -> str:
    """Give a JSON object, since clients raise on anything else and lose the whole answer."""
    try:
        value = pydantic_core.from_json(call.text, allow_partial=call.cut_off)
        if isinstance(value, dict):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        pass
    return json.dumps({"INVALID_JSON": call.text}, ensure_ascii=False)


def _apply(delta: ContentDelta, block: ContentBlock, parts: list[str]) -> None:
    """Take in one delta of a block. Its text gathers in `parts` until the block stops."""
    if delta["type"] == "text_delta":
        parts.append(delta["text"])
    elif delta["type"] == "thinking_delta":
        parts.append(delta["thinking"])
    elif delta["type"] == "input_json_delta":
        parts.append(delta["partial_json"])
    elif block["type"] == "thinking":
        block["signature"] = delta["signature"]


def _complete(block: ContentBlock, text: str) -> None:
    if block["type"] == "text":
        block["text"] = text
    elif block["type"] == "thinking":
        block["thinking"] = text
    else:
        block["input"] = json.loads(text)
