"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NotRequired

from fastapi import Request
from pydantic import Field, StrictInt

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.images import PromptImage
from dovetail_engine.text.chat import Chat
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.conversation import Effort
from dovetail_serve.ingress.http.exchange import EXCHANGE
from dovetail_serve.ingress.images import ImageBody, PromptIds
from dovetail_serve.ingress.openai.chat.request import ChatBody, ChatMessage, ChatTool
from dovetail_serve.ingress.schema import DescribedAs, Json, ListOf, ReplyObject, RequestObject
from dovetail_serve.ingress.service import Service

MAX_DECODED = 1 << 20


class TokenizeBody(ImageBody):
    unsupported: ClassVar = {"chat_template": ()}

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    """For a prompt. If true, the ids are those that /v1/completions or /v1/embeddings would use."""
    messages: list[Annotated[Any, DescribedAs(ChatMessage)]] | None = None
    """In place of a prompt. The ids are those that /v1/chat/completions would use."""
    tools: list[Annotated[Any, DescribedAs(ChatTool)]] = []
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    return_token_strs: bool = False

    def chat(self) -> Chat:
        return Chat(self.messages or [], {})


class DetokenizeBody(RequestObject):
    model: str | None = None
    tokens: ListOf[StrictInt] = Field(max_length=MAX_DECODED)


class Tokenized(ReplyObject):
    tokens: PromptIds
    token_strs: NotRequired[list[str]]
    """Each token as the tokenizer's own files spell it."""
    count: int
    image_tokens: NotRequired[int]
    """If the chat has images, how many of the tokens are their placeholders."""
    max_model_len: int


class Detokenized(ReplyObject):
    prompt: str


class TokenizerInfo(ReplyObject):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    vocab_size: int
    max_model_len: int


def tokenize(service: Service, body: TokenizeBody) -> Tokenized:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError.for_field("prompt", "or messages must be given, but not both.")
    processor = service.processor_for(body.model)
    images: Sequence[PromptImage] = ()
    if body.prompt is None:
        shared = body.model_fields_set & ChatBody.model_fields.keys()
        chat = ChatBody.model_validate({name: getattr(body, name) for name in shared})
        with chat.errors_in_protocol_terms():
            request = chat.requests(processor, "")[0]
        ids = list(request.prompt)
        images = request.images
    else:
        ids = processor.tokenize(body.prompt, body.add_special_tokens)
    reply: Tokenized = {"tokens": ids, "count": len(ids), "max_model_len": processor.max_model_len}
    if images:
        reply["image_tokens"] = sum(run.grid.tokens for image in images for run in image.runs)
    if body.return_token_strs:
        reply["token_strs"] = [*map(processor.tokenizer.backend.id_to_token, ids)]
    return reply


def detokenize(service: Service, body: DetokenizeBody) -> Detokenized:
    vocabulary = service.processor.tokenizer.spelled_vocabulary
    for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
        if not 0 <= token < vocabulary.size:
            span = f"this model's ids run from 0 to {vocabulary.size - 1}"
            raise RequestError.for_field("tokens", f"holds the id {token!r:.40}, but {span}.")
    return {"prompt": decode(vocabulary, body.tokens)}


async def info(http: Request, model: str | None = None) -> TokenizerInfo:
    service = await asyncio.to_thread(http.scope[EXCHANGE].open, http.app.state.catalog, model)
    processor = await asyncio.to_thread(service.processor_for, model)
    wrapped = processor.tokenizer.wrapped
    return {
        "bos_token": wrapped.bos_token,
        "eos_token": wrapped.eos_token,
        "pad_token": wrapped.pad_token,
        "chat_template": processor.template.source,
        "vocab_size": processor.tokenizer.vocabulary.size,
        "max_model_len": processor.max_model_len,
    }
