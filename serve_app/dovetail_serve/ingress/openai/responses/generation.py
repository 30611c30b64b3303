"""Turning the engine's outputs into the events of a response. Nothing is stored."""

import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import cast

import pydantic_core

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.blocks import BlockGeneration, OutputBlock
from dovetail_serve.ingress.encoding import HOLE
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import Encode, pieces
from dovetail_serve.ingress.limits import MAX_ECHOED_BYTES
from dovetail_serve.ingress.openai.replies import error_body
from dovetail_serve.ingress.openai.responses.replies import (
    EchoedFields,
    ErrorEvent,
    ItemStatus,
    OutputCall,
    OutputCustomCall,
    OutputItem,
    OutputItemFields,
    OutputText,
    ReasoningText,
    Response,
    ResponseEvent,
    ResponseStatus,
    ResponseStreamEvent,
    WithinItem,
)
from dovetail_serve.ingress.openai.responses.request import CUSTOM_INPUT, ResponsesBody
from dovetail_serve.ingress.service import Service

_ID_PREFIX = {"reasoning": "rs", "text": "msg", "call": "fc"}
_NUMBER_HOLE = -1
"""The sequence number of a template. Its spelling comes nowhere earlier in the event."""
_ECHOED = {
    name
    for name, field in ResponsesBody.model_fields.items()
    if (field.alias or name) in EchoedFields.__annotations__
}


class ResponsesGeneration(BlockGeneration[ResponsesBody, ResponseStreamEvent, Response]):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body)
        self._functions = {function.name: function for function in body.functions()}
        self._custom = {name for name, f in self._functions.items() if f.tool.type == "custom"}
        echo = body.model_dump(mode="json", include=_ECHOED, by_alias=True, exclude_none=True)
        if len(pydantic_core.to_json(echo)) > MAX_ECHOED_BYTES:
            raise RequestError(
                "The fields that a response repeats, such as metadata and tools, are over the "
                f"limit of {MAX_ECHOED_BYTES >> 20} MiB."
            )
        self._echo = cast(EchoedFields, echo)
        self._next_number = itertools.count().__next__
        self._done: list[OutputItem] = []

    def make_requests(self) -> list[Request]:
        return self.body.requests(self.processor, f"resp_{uuid.uuid4().hex}")

    def opening(self) -> Iterator[ResponseStreamEvent]:
        for kind in ("response.created", "response.in_progress"):
            response = self._response("in_progress")
            yield {"type": kind, "sequence_number": self._next_number(), "response": response}

    def opened(self, block: OutputBlock) -> Iterator[ResponseStreamEvent]:
        yield {
            "type": "response.output_item.added",
            "sequence_number": self._next_number(),
            "output_index": block.index,
            "item": self._item(block, "in_progress"),
        }
        if block.kind != "call":
            part = _part(block, "")
            yield {"type": "response.content_part.added", **self._within(block), "part": part}

    def added(self, block: OutputBlock, text: str) -> ResponseStreamEvent | None:
        if block.name in self._custom:
            return None  # Its input is a JSON string, which is decoded when the call has ended.
        return _delta(block, self._within(block), text)

    def template_event(self, block: OutputBlock) -> ResponseStreamEvent:
        return _delta(block, self._within(block, _NUMBER_HOLE), HOLE)

    def shortcut(self, output: EngineOutput, encode: Encode) -> str | None:
        event = super().shortcut(output, encode)
        return event and event.replace(str(_NUMBER_HOLE), str(self._next_number()), 1)

    def closed(self, block: OutputBlock) -> Iterator[ResponseStreamEvent]:
        text = block.text
        custom = block.name in self._custom
        if custom:
            text = _custom_input(block)
            for piece in pieces(text):
                within = self._within(block)
                yield {"type": "response.custom_tool_call_input.delta", **within, "delta": piece}
        within = self._within(block)
        if block.kind == "text":
            yield {"type": "response.output_text.done", **within, "text": text, "logprobs": ()}
        elif block.kind == "reasoning":
            yield {"type": "response.reasoning_text.done", **within, "text": text}
        elif custom:
            yield {"type": "response.custom_tool_call_input.done", **within, "input": text}
        else:
            yield {"type": "response.function_call_arguments.done", **within, "arguments": text}
        if block.kind != "call":
            part = _part(block, text)
            yield {"type": "response.content_part.done", **self._within(block), "part": part}
        self._done.append(self._item(block, "incomplete" if block.cut_off else "completed"))
        yield {
            "type": "response.output_item.done",
            "sequence_number": self._next_number(),
            "output_index": block.index,
            "item": self._done[-1],
        }

    def finished(self, last: EngineOutput) -> Iterator[ResponseStreamEvent]:
        answer = self.answer
        cut_off = last.finish_reason == "length"
        response = self._response("incomplete" if cut_off else "completed")
        response["usage"] = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        if cut_off:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {
            "type": "response.incomplete" if cut_off else "response.completed",
            "sequence_number": self._next_number(),
            "response": response,
        }

    def failure(self, error: ApiError) -> Iterator[ErrorEvent | ResponseEvent]:
        # OpenAI's client raises on the nested object. Its types, and others, read the flat fields.
        yield {
            "type": "error",
            "sequence_number": self._next_number(),
            "message": error.message,
            "param": error.param,
            "code": error.code,
            **error_body(error),
        }
        failed = self._response("failed")
        failed["error"] = {"code": "server_error", "message": error.message}
        yield {
            "type": "response.failed",
            "sequence_number": self._next_number(),
            "response": failed,
        }

    async def fold(self, events: AsyncIterator[ResponseStreamEvent]) -> Response:
        async for event in events:
            if event["type"] == "response.completed" or event["type"] == "response.incomplete":
                response = event["response"]
        return response

    def _within(self, block: OutputBlock, number: int | None = None) -> WithinItem:
        """Number the next event, and say which item it belongs to."""
        within: WithinItem = {
            "sequence_number": self._next_number() if number is None else number,
            "item_id": self._item_id(block),
            "output_index": block.index,
        }
        if block.kind != "call":
            within["content_index"] = 0
        return within

    def _item_id(self, block: OutputBlock) -> str:
        prefix = "ctc" if block.name in self._custom else _ID_PREFIX[block.kind]
        return f"{prefix}_{self.id.removeprefix('resp_')}{block.index:04}"

    def _item(self, block: OutputBlock, status: ItemStatus) -> OutputItem:
        head: OutputItemFields = {"id": self._item_id(block), "status": status}
        if block.kind == "text":
            texts = [_output_text(block.text)] if block.parts else []
            return {**head, "type": "message", "role": "assistant", "content": texts}
        if block.kind == "reasoning":
            thoughts = [_reasoning_text(block.text)] if block.parts else []
            return {**head, "type": "reasoning", "summary": (), "content": thoughts}
        call: OutputCall | OutputCustomCall
        if block.name in self._custom:
            call = {
                **head,
                "type": "custom_tool_call",
                "call_id": block.call_id,
                "name": block.name,
                "input": _custom_input(block),
            }
        else:
            call = {
                **head,
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if (function := self._functions.get(block.name)) and function.namespace:
            call["name"] = function.tool.name
            call["namespace"] = function.namespace
        return call

    def _response(self, status: ResponseStatus) -> Response:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "status": status,
            "output": [*self._done],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            **self._echo,
        }


def _delta(block: OutputBlock, within: WithinItem, text: str) -> ResponseStreamEvent:
    if block.kind == "text":
        return {"type": "response.output_text.delta", **within, "delta": text, "logprobs": ()}
    if block.kind == "reasoning":
        return {"type": "response.reasoning_text.delta", **within, "delta": text}
    return {"type": "response.function_call_arguments.delta", **within, "delta": text}


def _custom_input(call: OutputBlock) -> str:
    """Give the text in a custom tool's one argument, as far as the model has written it."""
    with contextlib.suppress(ValueError):
        arguments = pydantic_core.from_json(call.text, allow_partial="trailing-strings")
        if isinstance(arguments, dict) and isinstance(text := arguments.get(CUSTOM_INPUT), str):
            return text
    return "" if call.cut_off else call.text


def _output_text(text: str) -> OutputText:
    return {"type": "output_text", "text": text, "annotations": (), "logprobs": ()}


def _reasoning_text(text: str) -> ReasoningText:
    return {"type": "reasoning_text", "text": text}


def _part(block: OutputBlock, text: str) -> OutputText | ReasoningText:
    return _output_text(text) if block.kind == "text" else _reasoning_text(text)
