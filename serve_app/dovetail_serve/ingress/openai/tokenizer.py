"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

from typing import ClassVar

from fastapi import Request
from pydantic import Field, StrictInt

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.schema import ListOf, ReplyObject, RequestObject
from dovetail_serve.ingress.service import Service

MAX_DECODED = 1 << 20


class TokenizeBody(RequestObject):
    unsupported: ClassVar = {"messages": (), "return_token_strs": (False,)}
    advice: ClassVar = {"messages": "/v1/messages/count_tokens counts a conversation."}

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    """If true, the ids are those that /v1/completions would use."""


class DetokenizeBody(RequestObject):
    model: str | None = None
    tokens: ListOf[StrictInt] = Field(max_length=MAX_DECODED)


class Tokenized(ReplyObject):
    tokens: list[int]
    count: int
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
    service.model_name(body.model)
    ids = service.encode(body.prompt, body.add_special_tokens)
    return {"tokens": ids, "count": len(ids), "max_model_len": service.max_model_len}


def detokenize(service: Service, body: DetokenizeBody) -> Detokenized:
    service.model_name(body.model)
    vocabulary = service.tokenizer.spelled_vocabulary
    for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
        if not 0 <= token < vocabulary.size:
            span = f"this model's ids run from 0 to {vocabulary.size - 1}"
            raise RequestError.for_field("tokens", f"holds the id {token!r:.40}, but {span}.")
    return {"prompt": decode(vocabulary, body.tokens)}


async def info(http: Request) -> TokenizerInfo:
    service: Service = http.app.state.service
    wrapped = service.tokenizer.wrapped
    return {
        "bos_token": wrapped.bos_token,
        "eos_token": wrapped.eos_token,
        "pad_token": wrapped.pad_token,
        "chat_template": service.template.source,
        "vocab_size": service.tokenizer.vocabulary.size,
        "max_model_len": service.max_model_len,
    }
