"""`/v1/messages` and `/v1/messages/count_tokens`, Anthropic's protocol."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Iterator

import pydantic_core
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.anthropic.request import MessagesBody
from dovetail_serve.ingress.blocks import Block, BlockGeneration
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import PIECE, pieces, respond
from dovetail_serve.ingress.http.body import parse_body, read_body
from dovetail_serve.ingress.schema import UNSUPPORTED, Json
from dovetail_serve.ingress.service import Service

router = APIRouter()


def _tool_input(call: Block) -> str:
    """Always a JSON object, since clients raise on anything else and lose the whole answer."""
    try:
        value = pydantic_core.from_json(call.text, allow_partial=call.cut_off)
        if isinstance(value, dict):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        pass
    return json.dumps({"INVALID_JSON": call.text}, ensure_ascii=False)


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


class Message(BlockGeneration):
    shape = MessagesBody
    body: MessagesBody
    _started = False

    def make_requests(self, service: Service) -> list[Request]:
        if self.body.messages[-1].role == "assistant":
            message = "messages cannot end with the assistant's turn: prefill is not supported."
            raise RequestError(message, "messages", UNSUPPORTED)
        return self.body.requests(service, f"msg_{uuid.uuid4().hex}")

    def events(self, output: EngineOutput) -> Iterator[Json]:
        if not self._started:  # Only the first output tells how much of the prompt was cached.
            self._started = True
            message: Json = {"id": self.id, "type": "message", "role": "assistant", "content": []}
            message |= {"model": self.model, "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": message | {"usage": self._usage(0, 0)}}
        yield from super().events(output)

    def opened(self, block: Block) -> Iterator[Json]:
        empty = {
            "reasoning": {"type": "thinking", "thinking": "", "signature": ""},
            "text": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}},
        }[block.kind]
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def added(self, block: Block, text: str) -> Json:
        if block.kind == "call":  # Its input is held until it can be checked.
            return {"type": "ping"}
        name = "thinking" if block.kind == "reasoning" else "text"
        return _delta(block, f"{name}_delta", **{name: text})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":  # Some clients drop an unsigned thought. It is never checked.
            yield _delta(block, "signature_delta", signature=self.id)
        if block.kind == "call":
            for piece in pieces(_tool_input(block)):
                yield _delta(block, "input_json_delta", partial_json=piece)
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self, last: EngineOutput) -> Iterator[Json]:
        tokens, sequence = self.answer.completion_tokens, None
        if last.finish_reason == "length":
            at_limit = tokens == self.body.max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason[:PIECE]
        else:
            reason = "end_turn"
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        usage = self._usage(tokens, last.reasoning_tokens)
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    async def fold(self, events: AsyncIterator[Json]) -> Json:
        message: Json = {}
        async for event in events:
            match event["type"]:
                case "message_start":
                    message = event["message"]
                case "content_block_start":
                    message["content"].append(block := event["content_block"])
                case "content_block_delta":
                    for name in event["delta"].keys() - {"type"}:
                        block[name] = block.get(name, "") + event["delta"][name]
                case "content_block_stop" if "partial_json" in block:
                    block["input"] = json.loads(block.pop("partial_json"))
                case "message_delta":
                    message |= event["delta"] | {"usage": event["usage"]}
        return message

    def _usage(self, output_tokens: int, thinking_tokens: int) -> Json:
        cached = self.answer.cached_tokens
        return {
            "input_tokens": self.answer.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
            "output_tokens_details": {"thinking_tokens": thinking_tokens},
        }


@router.post("/v1/messages")
async def create_message(http: HttpRequest) -> Response:
    return await respond(http, Message)


def _count(service: Service, raw: bytes) -> int:
    body = parse_body(raw, MessagesBody)
    service.model_name(body.model)
    with body.errors_in_own_words():
        return len(body.requests(service, "")[0].prompt)


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: HttpRequest) -> dict[str, int]:
    count = await asyncio.to_thread(_count, http.app.state.service, await read_body(http))
    return {"input_tokens": count}
