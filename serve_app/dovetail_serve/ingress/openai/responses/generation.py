"""`/v1/responses`, with nothing stored."""

import itertools
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.blocks import Block, BlockGeneration
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import respond
from dovetail_serve.ingress.openai.responses.request import ResponsesBody
from dovetail_serve.ingress.schema import Json
from dovetail_serve.ingress.service import Service

router = APIRouter()

_ID_PREFIX = {"reasoning": "rs", "text": "msg", "call": "fc"}
_CONTENT = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {
    *("instructions", "max_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_p"),
}


def _part(block: Block, text: str) -> Json:
    part: Json = {"type": _CONTENT[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


class ModelResponse(BlockGeneration):
    shape = ResponsesBody
    body: ResponsesBody

    def __init__(self, service: Service, raw: bytes) -> None:
        super().__init__(service, raw)
        self._functions = {function.name: function for function in self.body.functions()}
        self._echo = self.body.model_dump(
            mode="json", include=_ECHOED, by_alias=True, exclude_none=True
        )
        self._numbers = itertools.count()
        self._done: list[Json] = []

    def make_requests(self, service: Service) -> list[Request]:
        return self.body.requests(service, f"resp_{uuid.uuid4().hex}")

    def opening(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=_part(block, ""))

    def added(self, block: Block, text: str) -> Json:
        return self._within(block, f"{_CONTENT[block.kind]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        done = f"{_CONTENT[block.kind]}.done"
        if block.kind == "call":
            yield self._within(block, done, arguments=block.text)
        else:
            yield self._within(block, done, text=block.text)
            yield self._within(block, "content_part.done", part=_part(block, block.text))
        item = self._item(block, "incomplete" if block.cut_off else "completed")
        self._done.append(item)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def finished(self, last: EngineOutput) -> Iterator[Json]:
        answer, status = self.answer, "completed"
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        ending: Json = {"usage": usage}
        if last.finish_reason == "length":
            status, ending["incomplete_details"] = "incomplete", {"reason": "max_output_tokens"}
        yield self._event(f"response.{status}", response=self._response(status) | ending)

    def failure(self, error: ApiError) -> Iterator[Json]:
        # OpenAI's client raises on the nested object. Its types, and others, read the flat fields.
        flat = {"message": error.message, "param": error.param, "code": error.code}
        yield self._event("error", **flat, **error.body())
        cause = {"error": {"code": "server_error", "message": error.message}}
        yield self._event("response.failed", response=self._response("failed") | cause)

    async def fold(self, events: AsyncIterator[Json]) -> Json:
        return [event["response"] async for event in events if "response" in event][-1]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _within(self, block: Block, kind: str, **fields: Any) -> Json:
        fields |= {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{kind}", **fields)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIX[block.kind]}_{self.id.removeprefix('resp_')}{block.index:04}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": block.call_id, "name": block.name}
            if (function := self._functions.get(block.name)) and function.namespace:
                item |= {"name": function.tool.name, "namespace": function.namespace}
            return item | {"arguments": block.text}
        item["content"] = [_part(block, block.text)] if block.parts else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [*self._done],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            **self._echo,
        }


@router.post("/v1/responses")
async def create_response(http: HttpRequest) -> Response:
    return await respond(http, ModelResponse)
