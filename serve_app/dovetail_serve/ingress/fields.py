"""The request fields that generation routes share."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import StrictInt

from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_serve.ingress.schema import Json, ListOf, OrString, Shape


class GenerationBody(Shape):
    # Only types are checked here. Ranges are `SamplingParams`'s to check.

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

    model: str | None = None
    """One of the served names, if given."""
    stream: bool = False
    """Answer in server-sent events."""
    max_tokens: int | None = None
    temperature: float | None = None
    """Like top_k, top_p, min_p and repetition_penalty, the model's own value if unset."""
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    """Chosen at random if unset, and returned in X-Seed."""
    stop: Annotated[ListOf[str], OrString(str)] = []
    """Up to 64 strings that end the answer. No part of one is sent."""
    stop_token_ids: ListOf[StrictInt] = []
    ignore_eos: bool = False
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    """By token id, from -100 to 100."""
    allowed_token_ids: ListOf[StrictInt] | None = None
    logits_processor_args: Json | None = None
    """Arguments for the server's plug-ins, by name."""
    structured_outputs: Json | None = None
    """Holds exactly one of json, json_object, regex, choice and grammar."""
    adaptive_sampling: bool | None = None
    cache_salt: str | None = None
    """Requests share cached pages only under the same salt."""

    def structure(self) -> StructuredOutput | None:
        """The form that the protocol's own field asks of the answer."""
        return None

    def own_params(self) -> Json:
        """The sampling parameters that the protocol spells in its own way."""
        return {}

    def sampling_params(self) -> SamplingParams:
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        shared = {name: getattr(self, name) for name in names & type(self).model_fields.keys()}
        if structure := self.structure():
            if self.structured_outputs is not None:
                name = structure.param.partition(".")[0]
                raise RequestError(f"{name} and structured_outputs cannot both be given.", name)
            shared["structured_outputs"] = structure
        return SamplingParams(**shared | self.own_params())

    def own_names(self) -> dict[str, str]:
        """The protocol's paths for those that the engine blames, where they differ."""
        return {name: f.alias for name, f in type(self).model_fields.items() if f.alias}

    def reworded(self, error: RequestError) -> RequestError:
        param, names = error.param or "", self.own_names()
        known = [name for name in names if f"{param}.".startswith(f"{name}.")]
        if not known:
            return error
        name = max(known, key=len)
        own = names[name] + param.removeprefix(name)
        leads = error.message.startswith(param)
        message = own + error.message.removeprefix(param) if leads else error.message
        return RequestError(message, own, error.code)

    @contextlib.contextmanager
    def errors_in_own_words(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise self.reworded(error) from None


def json_format(
    kind: str, schema: object, param: str, schema_param: str
) -> StructuredOutput | None:
    """One of OpenAI's three response formats."""
    if kind == "json_schema":
        return StructuredOutput.of_schema(schema, schema_param)
    return StructuredOutput.of_schema({"type": "object"}, param) if kind == "json_object" else None


class StreamOptions(Shape):
    include_usage: bool = False


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}
    """Holds the schema, as `schema`."""


class ChoicesBody(GenerationBody):
    n: int = 1
    max_completion_tokens: int | None = None
    """Takes the place of max_tokens."""
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def structure(self) -> StructuredOutput | None:
        form, param = self.response_format, "response_format"
        schema = form.json_schema.get("schema")
        return json_format(form.type, schema, param, f"{param}.json_schema.schema")

    def own_params(self) -> Json:
        limit = self.max_completion_tokens
        return {} if limit is None else {"max_tokens": limit}
