"""`/v1/chat/completions`."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field, PositiveInt

from dovetail_engine.errors import RequestError
from dovetail_engine.request import MAX_TOP_LOGPROBS, Output, Request, fan_out
from dovetail_engine.text.chat import Chat
from dovetail_serve.ingress.body import parse_body
from dovetail_serve.ingress.choices import PIECE, Generation, Json, fold, pieces, respond
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.logprobs import Entry, chat_logprobs
from dovetail_serve.ingress.service import Service

router = APIRouter()


class ChatBody(GenerationBody):
    unsupported: ClassVar = GenerationBody.unsupported | {
        "add_generation_prompt": (True,),
        "audio": (),
        "chat_template": (),
        "continue_final_message": (False,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "web_search_options": (),
    }

    messages: list[Any]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    tools: list[Any] = []  # noqa: RUF012
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    confidence_stop: Any = None
    loop_stop: bool = False
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012


class ChatCompletion(Generation):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def make_requests(self, service: Service) -> list[Request]:
        if self.body.top_logprobs and not self.body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        top = self.body.top_logprobs if self.body.logprobs else None
        body, params = self.body, self.body.sampling_params(logprobs=top)
        tool_use = body.tools, body.tool_choice, body.parallel_tool_calls
        chat = Chat(body.messages, body.chat_template_kwargs, *tool_use)
        prompt, turn = service.template.prompt(chat, params, service.max_model_len)
        return fan_out(f"chatcmpl-{uuid.uuid4().hex}", [prompt], params, turn)

    def asides(self, output: Output) -> Iterator[Json]:
        for text in pieces(output.reasoning):
            yield {"delta": {"reasoning": text, "reasoning_content": text}}
        for call in output.calls:
            for number, text in enumerate(pieces(call.arguments) or [""]):
                delta: Json = {"index": call.call, "function": {"arguments": text}}
                if call.name and number == 0:
                    delta |= {"id": call.id, "type": "function"}
                    delta["function"]["name"] = call.name[:PIECE]
                yield {"delta": {"tool_calls": [delta]}}

    def ending(self, output: Output) -> Json:
        return {"thinking_closed_by": output.thinking_closed_by}

    def text_delta(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def greet(self, delta: Json) -> None:
        delta["delta"]["role"] = "assistant"

    def logprobs(self, entries: list[Entry]) -> Json:
        return chat_logprobs(self.tokenizer, entries)

    def finish(self, choice: Json) -> Json:
        message = choice["message"] = {"content": "", "refusal": None} | choice.pop("delta")
        calls: dict[int, Json] = {}
        for delta in message.pop("tool_calls", ()):
            fold(calls.setdefault(delta.pop("index"), {}), delta)
        if calls:
            message |= {"tool_calls": [*calls.values()], "content": message["content"] or None}
        return choice


@router.post("/v1/chat/completions")
async def create_chat_completion(http: HttpRequest) -> Response:
    try:
        return await respond(
            http, lambda service, raw: ChatCompletion(service, parse_body(raw, ChatBody))
        )
    except RequestError as error:
        error.param = "messages" if error.param == "prompt" else error.param
        raise
