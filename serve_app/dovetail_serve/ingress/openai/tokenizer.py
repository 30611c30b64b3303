"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

import asyncio
from collections.abc import Callable
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt
from starlette.responses import JSONResponse

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.tokenizer import encode_with
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.http.body import parse_body, read_body
from dovetail_serve.ingress.schema import Json, ListOf, Shape
from dovetail_serve.ingress.service import Service

router = APIRouter()

MAX_DECODED = 1 << 20


class TokenizeBody(Shape):
    unsupported: ClassVar = {"messages": (), "return_token_strs": (False,)}
    advice: ClassVar = {"messages": "/v1/messages/count_tokens counts a conversation."}

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    """If true, the ids are those that /v1/completions would use."""


class DetokenizeBody(Shape):
    model: str | None = None
    tokens: ListOf[StrictInt] = Field(max_length=MAX_DECODED)


def _tokenize(service: Service, raw: bytes) -> Json:
    body = parse_body(raw, TokenizeBody)
    service.model_name(body.model)
    tokenizer, window = service.tokenizer, service.max_model_len
    if body.add_special_tokens:
        ids = tokenizer.encode(body.prompt, window)
    else:
        tokenizer.refuse_if_hopeless(len(body.prompt), window)
        ids = encode_with(tokenizer.backend, body.prompt)
    return {"tokens": ids, "count": len(ids), "max_model_len": window}


def _detokenize(service: Service, raw: bytes) -> Json:
    body = parse_body(raw, DetokenizeBody)
    service.model_name(body.model)
    vocabulary = service.tokenizer.spelled_vocabulary
    for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
        if not 0 <= token < vocabulary.size:
            span = f"this model's ids run from 0 to {vocabulary.size - 1}"
            raise RequestError(f"tokens holds the id {token!r:.40}, but {span}.", "tokens")
    return {"prompt": decode(vocabulary, body.tokens)}


async def _off_the_loop(http: Request, work: Callable[[Service, bytes], Json]) -> Response:
    raw = await read_body(http)
    return await asyncio.to_thread(lambda: JSONResponse(work(http.app.state.service, raw)))


@router.post("/tokenize")
async def tokenize(http: Request) -> Response:
    return await _off_the_loop(http, _tokenize)


@router.post("/detokenize")
async def detokenize(http: Request) -> Response:
    return await _off_the_loop(http, _detokenize)


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request) -> Json:
    service: Service = http.app.state.service
    wrapped = service.tokenizer.wrapped
    return {
        **{name: getattr(wrapped, name) for name in ("bos_token", "eos_token", "pad_token")},
        "chat_template": service.template.source,
        "vocab_size": service.tokenizer.vocabulary.size,
        "max_model_len": service.max_model_len,
    }
