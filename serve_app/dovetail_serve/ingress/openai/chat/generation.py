"""`/v1/chat/completions`."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field, PositiveInt

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.params import EFFORTS, MAX_TOP_LOGPROBS
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.chat import Chat
from dovetail_serve.ingress.conversation import ConversationBody
from dovetail_serve.ingress.fields import ChoicesBody
from dovetail_serve.ingress.generation import PIECE, pieces, respond
from dovetail_serve.ingress.openai.chat.request import ChatMessage, ChatTool, ChatToolChoice
from dovetail_serve.ingress.openai.choices import ChoiceGeneration, fold
from dovetail_serve.ingress.openai.logprobs import Entry, chat_logprobs
from dovetail_serve.ingress.schema import DescribedAs, Json
from dovetail_serve.ingress.service import Service

router = APIRouter()


class ChatBody(ConversationBody, ChoicesBody):
    unsupported: ClassVar = ChoicesBody.unsupported | {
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

    messages: list[Annotated[Any, DescribedAs(ChatMessage)]]
    max_completion_tokens: PositiveInt | None = None
    """Takes the place of max_tokens."""
    tools: list[Annotated[Any, DescribedAs(ChatTool)]] = []
    tool_choice: Annotated[Any, DescribedAs(ChatToolChoice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Field(json_schema_extra={"enum": [*EFFORTS]})] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    def chat(self) -> Chat:
        tool_use = self.tools, self.tool_choice, self.parallel_tool_calls
        return Chat(self.messages, self.chat_template_kwargs, *tool_use)

    def own_params(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return super().own_params() | {"logprobs": self.top_logprobs if self.logprobs else None}

    def own_names(self) -> dict[str, str]:
        return {"prompt": "messages"}


class ChatCompletion(ChoiceGeneration):
    shape = ChatBody
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def make_requests(self, service: Service) -> list[Request]:
        return self.body.requests(service, f"chatcmpl-{uuid.uuid4().hex}")

    def asides(self, output: EngineOutput) -> Iterator[Json]:
        for text in pieces(output.reasoning):
            yield {"delta": {"reasoning": text, "reasoning_content": text}}
        for call in output.calls:
            for number, text in enumerate(pieces(call.arguments) or [""]):
                delta: Json = {"index": call.call, "function": {"arguments": text}}
                if call.name and number == 0:
                    delta |= {"id": call.id, "type": "function"}
                    delta["function"]["name"] = call.name[:PIECE]
                yield {"delta": {"tool_calls": [delta]}}

    def ending(self, output: EngineOutput) -> Json:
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
    return await respond(http, ChatCompletion)
