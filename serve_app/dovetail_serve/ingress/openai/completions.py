"""`/v1/completions`."""

import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import Field

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.params import MAX_TOP_LOGPROBS, SamplingParams
from dovetail_engine.protocol.request import Request, check_sequence_count
from dovetail_engine.text.vocabulary import decode
from dovetail_serve.ingress.limits import MAX_PROMPT_LIST_BYTES
from dovetail_serve.ingress.openai.choices import Choice, ChoiceGeneration, Envelope
from dovetail_serve.ingress.openai.logprobs import LogprobEntry, TextLogprobs, completion_logprobs
from dovetail_serve.ingress.openai.replies import Usage
from dovetail_serve.ingress.openai.request import ChoicesBody
from dovetail_serve.ingress.schema import DescribedAs, Json, ListOf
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
    seed: int | ListOf[int] | None = None  # type: ignore[assignment]
    """One seed that all prompts share, or one for each. Without it, each prompt gets its own."""
    add_special_tokens: bool = True
    """If false, no BOS is put before a text."""
    echo: bool = False
    """Put the prompt before the text. With logprobs it is scored too."""
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    def protocol_names(self) -> dict[str, str]:
        from_echo = {"prompt_logprobs": "logprobs"} if self.prompt_logprobs is None else {}
        return super().protocol_names() | from_echo

    def protocol_params(self) -> Json:
        params = super().protocol_params()
        if self.echo and self.logprobs is not None:
            params["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        if isinstance(self.seed, list):
            params["seed"] = self.seed[0] if self.seed else None
        return params

    def listed_seeds(self, prompts: int) -> list[int] | None:
        """Give each prompt's seed, if the body lists them."""
        if not isinstance(self.seed, list):
            return None
        if len(self.seed) != prompts:
            problem = f"lists {len(self.seed)} seeds for {prompts} prompts."
            raise RequestError.for_field("seed", problem)
        for seed in self.seed:
            if SamplingParams(seed=seed).seed is None:
                raise RequestError.for_field("seed", "cannot list -1, which means no seed.")
        return self.seed


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(type(token) is int for token in value)
    )


def listed_prompts(prompt: Any, param: str) -> list[str | list[int]]:
    if _is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
        return prompt
    raise RequestError.for_field(param, "must be a string, token ids, or a list of either.")


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None
    seed: NotRequired[int]
    """With several prompts, the seed that gives this prompt's choices again."""


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class CompletionGeneration(ChoiceGeneration[CompletionBody, Completion, Completion, TextChoice]):
    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        firsts = zip(self._prompts, self.requests[:: body.n], strict=True)
        self._echoes = [self._echo(prompt, first.prompt) for prompt, first in firsts if body.echo]

    def make_requests(self) -> list[Request]:
        params = self.body.sampling_params()
        self._prompts = listed_prompts(self.body.prompt, "prompt")
        check_sequence_count(len(self._prompts), params.n)
        texts = [prompt for prompt in self._prompts if isinstance(prompt, str)]
        if len(texts) > 1 and sum(len(text.encode()) for text in texts) > MAX_PROMPT_LIST_BYTES:
            problem = f"can list at most {MAX_PROMPT_LIST_BYTES >> 20} MiB of text."
            raise RequestError.for_field("prompt", problem)
        requests = self.processor.completion_requests(
            f"cmpl-{uuid.uuid4().hex}",
            self._prompts,
            params,
            seeds=self.body.listed_seeds(len(self._prompts)),
            add_special_tokens=self.body.add_special_tokens,
        )
        return self.body.with_expected(requests)

    def text_delta(self, index: int, text: str) -> TextChoice:
        return {"index": index, "logprobs": None, "finish_reason": None, "text": text}

    def set_logprobs(self, delta: TextChoice, entries: Sequence[LogprobEntry]) -> None:
        as_ids = self.body.return_tokens_as_token_ids
        delta["logprobs"] = completion_logprobs(self.tokenizer, entries, as_ids)

    def mark_last(self, delta: TextChoice, output: EngineOutput) -> None:
        if len(self._prompts) > 1:
            delta["seed"] = self.requests[output.sequence].seed

    def chunk(self, choices: list[TextChoice], usage: Usage | None = None) -> Completion:
        chunk: Completion = {
            "id": self.id,
            "object": "text_completion",
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "choices": choices,
        }
        if usage:
            chunk["usage"] = usage
        return chunk

    async def fold(self, events: AsyncIterator[Completion]) -> Completion:
        choices = await self.merge_choices(chunk["choices"] async for chunk in events)
        return self.chunk(choices, self.usage())

    def echoed(self, request: Request) -> str:
        return self._echoes[request.index // request.params.n] if self.body.echo else ""

    def scores_echo(self) -> bool:
        return self.body.echo and self.body.logprobs is not None

    def _echo(self, prompt: str | list[int], ids: Sequence[int]) -> str:
        whole = self.body.truncate_prompt_tokens is None
        if isinstance(prompt, str) and whole and self.body.logprobs is None:
            return prompt
        # The text is decoded from the tokens, so that `text_offset` is right after an added BOS.
        return decode(self.tokenizer.spelled_vocabulary, ids)
