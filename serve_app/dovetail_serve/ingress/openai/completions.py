"""`/v1/completions`."""

import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import MAX_TOP_LOGPROBS
from dovetail_engine.protocol.request import Request, check_sequence_count, fan_out
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.openai.choices import Choice, ChoiceGeneration, Envelope
from dovetail_serve.ingress.openai.logprobs import LogprobEntry, TextLogprobs, completion_logprobs
from dovetail_serve.ingress.openai.replies import Usage
from dovetail_serve.ingress.openai.request import ChoicesBody
from dovetail_serve.ingress.schema import DescribedAs, Json
from dovetail_serve.ingress.service import Service


class CompletionBody(ChoicesBody):
    unsupported: ClassVar = ChoicesBody.unsupported | {
        "confidence_stop": (False,),
        "loop_stop": (False,),
        "suffix": ("",),
        "thinking_token_budget": (),
    }

    prompt: Annotated[Any, DescribedAs(str | list[int] | list[str | list[int]])]
    max_tokens: int | None = 16
    add_special_tokens: bool = True
    """If false, no BOS is put before a text."""
    echo: bool = False
    """Put the prompt before the text. With logprobs it is scored too."""
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    def protocol_params(self) -> Json:
        return super().protocol_params() | {"prompt_logprobs": self.logprobs if self.echo else None}


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(type(token) is int for token in value)
    )


def _listed(prompt: Any) -> list[str | list[int]]:
    if _is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
        return prompt
    raise RequestError.for_field("prompt", "must be a string, token ids, or a list of either.")


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class CompletionGeneration(ChoiceGeneration[CompletionBody, Completion, Completion, TextChoice]):
    def make_requests(self, service: Service) -> list[Request]:
        params, special = self.body.sampling_params(), self.body.add_special_tokens
        self._prompts = _listed(self.body.prompt)
        check_sequence_count(len(self._prompts), params.n)
        ids = [
            service.encode(prompt, special) if isinstance(prompt, str) else prompt
            for prompt in self._prompts
        ]
        return fan_out(f"cmpl-{uuid.uuid4().hex}", ids, params)

    def text_delta(self, index: int, text: str) -> TextChoice:
        return {"index": index, "logprobs": None, "finish_reason": None, "text": text}

    def set_logprobs(self, delta: TextChoice, entries: Sequence[LogprobEntry]) -> None:
        delta["logprobs"] = completion_logprobs(self.tokenizer, entries)

    def chunk(self, choices: list[TextChoice], usage: Usage | None = None) -> Completion:
        chunk: Completion = {
            "id": self.id,
            "object": "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }
        if usage:
            chunk["usage"] = usage
        return chunk

    async def fold(self, events: AsyncIterator[Completion]) -> Completion:
        choices = await self.merge_choices(chunk["choices"] async for chunk in events)
        return self.chunk(choices, self.usage())

    def echoed(self, request: Request) -> str:
        if not self.body.echo:
            return ""
        prompt = self._prompts[request.index // request.params.n]
        if isinstance(prompt, str) and self.body.logprobs is None:
            return prompt
        # The text is decoded from the tokens, so that `text_offset` is right after an added BOS.
        return decode(self.tokenizer.spelled_vocabulary, request.prompt)
