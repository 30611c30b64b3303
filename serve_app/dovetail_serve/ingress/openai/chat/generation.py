"""Turning the engine's outputs into chat completion chunks, and those into a whole completion."""

import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import cast

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.generation import MAX_PIECE, pieces
from dovetail_serve.ingress.openai.chat.replies import (
    CallDelta,
    ChatAnswer,
    ChatChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatDelta,
    ChatToolCall,
    StreamedChatChoice,
    ThinkingClosedBy,
    WholeChatChoice,
)
from dovetail_serve.ingress.openai.chat.request import ChatBody
from dovetail_serve.ingress.openai.choices import ChoiceGeneration
from dovetail_serve.ingress.openai.logprobs import LogprobEntry, chat_logprobs
from dovetail_serve.ingress.openai.replies import Usage


class ChatGeneration(
    ChoiceGeneration[ChatBody, ChatCompletionChunk, ChatCompletion, StreamedChatChoice]
):
    def make_requests(self) -> list[Request]:
        answer_id = f"chatcmpl-{uuid.uuid4().hex}"
        requests = self.body.requests(self.processor, answer_id)
        return self.body.with_expected(requests)

    def text_delta(self, index: int, text: str) -> StreamedChatChoice:
        return _choice(index, {"content": text})

    def other_deltas(self, output: EngineOutput) -> Iterator[StreamedChatChoice]:
        for text in pieces(output.reasoning):
            yield _choice(output.sequence, {"reasoning": text, "reasoning_content": text})
        for call in output.calls:
            for number, text in enumerate(pieces(call.arguments) or [""]):
                delta: CallDelta = {"index": call.call, "function": {"arguments": text}}
                if call.id and number == 0:
                    delta["id"] = call.id
                    delta["type"] = "function"
                    delta["function"]["name"] = (call.name or "")[:MAX_PIECE]
                yield _choice(output.sequence, {"tool_calls": [delta]})

    def set_logprobs(self, delta: StreamedChatChoice, entries: Sequence[LogprobEntry]) -> None:
        as_ids = self.body.return_tokens_as_token_ids
        delta["logprobs"] = chat_logprobs(self.tokenizer, entries, as_ids)

    def has_prompt_logprobs(self, index: int) -> bool:
        return index == 0  # The choices share one prompt.

    def mark_first(self, delta: StreamedChatChoice) -> None:
        delta["delta"]["role"] = "assistant"

    def mark_last(self, delta: StreamedChatChoice, output: EngineOutput) -> None:
        delta["thinking_closed_by"] = cast(ThinkingClosedBy | None, output.thinking_closed_by)

    def chunk(
        self, choices: list[StreamedChatChoice], usage: Usage | None = None
    ) -> ChatCompletionChunk:
        chunk: ChatCompletionChunk = {
            "id": self.id,
            "object": "chat.completion.chunk",
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "choices": choices,
        }
        if usage:
            chunk["usage"] = usage
        return chunk

    async def fold(self, events: AsyncIterator[ChatCompletionChunk]) -> ChatCompletion:
        choices = await self.merge_choices(chunk["choices"] async for chunk in events)
        prompt_logprobs = choices[0].pop("prompt_logprobs", None)
        whole: ChatCompletion = {
            "id": self.id,
            "object": "chat.completion",
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "choices": [*map(_whole_choice, choices)],
            "usage": self.usage(),
        }
        if self.body.return_token_ids:
            whole["prompt_token_ids"] = choices[0]["prompt_token_ids"]
        if prompt_logprobs is not None:
            whole["prompt_logprobs"] = prompt_logprobs
        return whole


def _choice(index: int, delta: ChatDelta) -> StreamedChatChoice:
    return {"index": index, "logprobs": None, "finish_reason": None, "delta": delta}


def _whole_choice(merged: StreamedChatChoice) -> WholeChatChoice:
    shared = cast(ChatChoice, {name: value for name, value in merged.items() if name != "delta"})
    return {**shared, "message": _message(merged["delta"])}


def _message(merged: ChatDelta) -> ChatAnswer:
    message: ChatAnswer = {"content": merged["content"], "refusal": None, "role": "assistant"}
    if "reasoning" in merged:
        message["reasoning"] = message["reasoning_content"] = merged["reasoning"]
    calls: dict[int, ChatToolCall] = {}
    for delta in merged.get("tool_calls", ()):
        function = delta["function"]
        if delta["index"] not in calls:
            calls[delta["index"]] = {
                "id": delta["id"],
                "type": "function",
                "function": {"name": function["name"], "arguments": ""},
            }
        calls[delta["index"]]["function"]["arguments"] += function["arguments"]
    if calls:
        message["tool_calls"] = [*calls.values()]
        message["content"] = message["content"] or None
    return message
