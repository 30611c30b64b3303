"""`/v1/chat/completions`."""

import uuid
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field, PositiveInt

from dovetail_engine.errors import RequestError
from dovetail_engine.request import MAX_TOP_LOGPROBS, Request, fan_out
from dovetail_serve.ingress.body import parse_body
from dovetail_serve.ingress.choices import Generation, Json, respond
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
        "reasoning_effort": (),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "web_search_options": (),
    }

    messages: list[Any]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012


class Chat(Generation):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def make_requests(self, service: Service) -> list[Request]:
        if self.body.top_logprobs and not self.body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        top = self.body.top_logprobs if self.body.logprobs else None
        params, variables = self.body.sampling_params(logprobs=top), self.body.chat_template_kwargs
        prompt = service.template.encode(self.body.messages, variables, service.max_model_len)
        return fan_out(f"chatcmpl-{uuid.uuid4().hex}", [prompt], params, continues_text=False)

    def text_delta(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def logprobs(self, entries: list[Entry]) -> Json:
        return chat_logprobs(self.tokenizer, entries)

    def finish(self, choice: Json) -> Json:
        choice["message"] = choice.pop("delta") | {"refusal": None}
        return choice


@router.post("/v1/chat/completions")
async def create_chat_completion(http: HttpRequest) -> Response:
    try:
        return await respond(http, lambda service, raw: Chat(service, parse_body(raw, ChatBody)))
    except RequestError as error:
        error.param = "messages" if error.param == "prompt" else error.param
        raise
