"""The request fields that OpenAI's two generation routes share."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictInt, model_validator

from dovetail_engine.constraints import Structure
from dovetail_engine.errors import RequestError
from dovetail_engine.request import SamplingParams


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def structure(self) -> Structure | None:
        if self.type == "json_schema":
            schema = (self.json_schema or {}).get("schema")
            return Structure.of_schema(schema, "response_format.json_schema.schema")
        as_object = Structure.of_schema({"type": "object"}, "response_format")
        return as_object if self.type == "json_object" else None


class GenerationBody(BaseModel):
    """Only types are checked here. Ranges are `SamplingParams`'s to check."""

    model_config = ConfigDict(allow_inf_nan=False)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "bad_words": ([],),
        "best_of": (1,),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "prompt_logprobs": (),
        "skip_special_tokens": (True,),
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
    structured_outputs: dict[str, Any] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    adaptive_sampling: bool | None = None
    cache_salt: str | None = None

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
        shared = {name: getattr(self, name) for name in names & type(self).model_fields.keys()}
        if self.max_completion_tokens is not None:
            shared["max_tokens"] = self.max_completion_tokens
        if structure := self.response_format.structure():
            if self.structured_outputs is not None:
                message = "response_format and structured_outputs cannot both be given."
                raise RequestError(message, "response_format")
            shared["structured_outputs"] = structure
        return SamplingParams(**shared | own)
