"""The request fields that OpenAI's two generation routes share."""

import dataclasses
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictInt, model_validator

from dovetail_engine.errors import RequestError
from dovetail_engine.request import SamplingParams


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(BaseModel):
    """Only types are checked here. Ranges are `SamplingParams`'s to check."""

    model_config = ConfigDict(allow_inf_nan=False)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "adaptive_sampling": (False,),
        "bad_words": ([],),
        "best_of": (1,),
        "cache_salt": (),
        "confidence_stop": (False,),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "loop_stop": (False,),
        "prompt_logprobs": (),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "structured_outputs": (),
        "thinking_token_budget": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }
    """Known fields that cannot be honoured, each with the values that ask for nothing."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    stop_token_ids: list[StrictInt] = []
    ignore_eos: bool = False
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[StrictInt] | None = None
    logits_processor_args: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")
        return given

    def sampling_params(self, **own: Any) -> SamplingParams:
        """`own` holds the fields that a route spells in its own way."""
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        shared = {name: getattr(self, name) for name in names & GenerationBody.model_fields.keys()}
        if self.max_completion_tokens is not None:
            shared["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**shared | own)
