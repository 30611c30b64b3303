"""`/v1/completions`."""

import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from dovetail_engine.errors import RequestError
from dovetail_engine.request import Request, check_sequence_count, fan_out
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.body import parse_body
from dovetail_serve.ingress.choices import Generation, Json, pieces, respond
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.service import Service

router = APIRouter()


class CompletionBody(GenerationBody):
    unsupported: ClassVar = GenerationBody.unsupported | {"logprobs": (), "suffix": ("",)}

    prompt: Any
    max_tokens: int | None = 16
    echo: bool = False


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(type(token) is int for token in value)
    )


def _listed(prompt: Any) -> list[str | list[int]]:
    if _is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
        return prompt
    raise RequestError("prompt must be a string, token ids, or a list of either.", "prompt")


class Completion(Generation):
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def make_requests(self, service: Service) -> list[Request]:
        params, tokenizer = self.body.sampling_params(), service.tokenizer
        self._prompts, self._vocabulary = _listed(self.body.prompt), tokenizer.vocabulary
        check_sequence_count(len(self._prompts), params.n)
        ids = [
            tokenizer.encode(prompt, service.max_model_len) if isinstance(prompt, str) else prompt
            for prompt in self._prompts
        ]
        return fan_out(f"cmpl-{uuid.uuid4().hex}", ids, params, continues_text=True)

    def text_delta(self, text: str, first: bool) -> Json:
        return {"text": text}

    def opening(self, request: Request) -> Iterator[Json]:
        yield from super().opening(request)
        if self.body.echo:
            prompt = self._prompts[request.index // request.params.n]
            text = prompt if isinstance(prompt, str) else decode(self._vocabulary, prompt)
            yield from ({"text": piece} for piece in pieces(text))


@router.post("/v1/completions")
async def create_completion(http: HttpRequest) -> Response:
    return await respond(
        http, lambda service, raw: Completion(service, parse_body(raw, CompletionBody))
    )
