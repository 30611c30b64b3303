"""`/v1/completions`."""

import uuid
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import MAX_TOP_LOGPROBS
from dovetail_engine.protocol.request import Request, check_sequence_count, fan_out
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.fields import ChoicesBody
from dovetail_serve.ingress.generation import respond
from dovetail_serve.ingress.openai.choices import ChoiceGeneration
from dovetail_serve.ingress.openai.logprobs import Entry, completion_logprobs
from dovetail_serve.ingress.schema import DescribedAs, Json
from dovetail_serve.ingress.service import Service

router = APIRouter()


class CompletionBody(ChoicesBody):
    unsupported: ClassVar = ChoicesBody.unsupported | {
        "confidence_stop": (False,),
        "loop_stop": (False,),
        "suffix": ("",),
        "thinking_token_budget": (),
    }

    prompt: Annotated[Any, DescribedAs(str | list[int] | list[str | list[int]])]
    max_tokens: int | None = 16
    echo: bool = False
    """Put the prompt before the text. With logprobs it is scored too."""
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    def own_params(self) -> Json:
        return super().own_params() | {"prompt_logprobs": self.logprobs if self.echo else None}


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


class Completion(ChoiceGeneration):
    shape = CompletionBody
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def make_requests(self, service: Service) -> list[Request]:
        params, tokenizer = self.body.sampling_params(), self.tokenizer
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
    return await respond(http, Completion)
