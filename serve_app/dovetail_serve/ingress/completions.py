"""`/v1/completions`."""

import uuid
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from dovetail_engine.errors import RequestError
from dovetail_engine.request import MAX_TOP_LOGPROBS, Request, check_sequence_count, fan_out
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.body import parse_body
from dovetail_serve.ingress.choices import Generation, Json, respond
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.logprobs import Entry, completion_logprobs
from dovetail_serve.ingress.service import Service

router = APIRouter()


class CompletionBody(GenerationBody):
    unsupported: ClassVar = GenerationBody.unsupported | {
        "confidence_stop": (False,),
        "loop_stop": (False,),
        "suffix": ("",),
        "thinking_token_budget": (),
    }

    prompt: Any
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None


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
        top, tokenizer = self.body.logprobs, self.tokenizer
        params = self.body.sampling_params(
            logprobs=top, prompt_logprobs=top if self.body.echo else None
        )
        self._prompts = _listed(self.body.prompt)
        check_sequence_count(len(self._prompts), params.n)
        ids = [
            tokenizer.encode(prompt, service.max_model_len) if isinstance(prompt, str) else prompt
            for prompt in self._prompts
        ]
        return fan_out(f"cmpl-{uuid.uuid4().hex}", ids, params)

    def text_delta(self, text: str) -> Json:
        return {"text": text}

    def logprobs(self, entries: list[Entry]) -> Json:
        return completion_logprobs(self.tokenizer, entries)

    def echoed(self, request: Request) -> str:
        if not self.body.echo:
            return ""
        prompt = self._prompts[request.index // request.params.n]
        if isinstance(prompt, str) and self.body.logprobs is None:
            return prompt
        # Spelled from the tokens, so that `text_offset` points into it even past an added BOS.
        return decode(self.tokenizer.spelled_vocabulary, request.prompt)


@router.post("/v1/completions")
async def create_completion(http: HttpRequest) -> Response:
    return await respond(
        http, lambda service, raw: Completion(service, parse_body(raw, CompletionBody))
    )
