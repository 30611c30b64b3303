"""The request fields that several of OpenAI's routes share."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, Strict

from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import MAX_TOP_LOGPROBS
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.schema import Json, ListOf, RequestObject, TokenId


def json_format(
    kind: str, schema: object, param: str, schema_param: str
) -> StructuredOutput | None:
    """Turn one of OpenAI's three response formats into the engine's constraint.

    Clients of llama.cpp put a schema beside `json_object`, and it is enforced there too.
    """
    if kind == "json_schema" or (kind == "json_object" and schema):
        return StructuredOutput.of_schema(schema, schema_param)
    return StructuredOutput.of_schema({"type": "object"}, param) if kind == "json_object" else None


class StreamOptions(RequestObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """Give each chunk the usage of its choice so far."""


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}
    """Holds the schema, as `schema`."""
    schema_: Json | None = Field(None, alias="schema")
    """Another place for the schema."""


class ChoicesBody(GenerationBody):
    n: int = 1
    max_completion_tokens: int | None = None
    """Takes the place of max_tokens."""
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_weight_versions: bool = False
    """Say which weights gave each choice's tokens. An answer that spans an update always does."""
    return_tokens_as_token_ids: bool = False
    """Spell each token in logprobs as token_id:123."""
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    """Score each token of the prompt, with this many alternatives."""
    expected_token_ids: ListOf[ListOf[Annotated[TokenId, Strict()]]] | None = None
    """An answer to check, for each choice. A choice ends at the first token that differs."""

    def with_expected(self, requests: list[Request]) -> list[Request]:
        if (expected := self.expected_token_ids) is None:
            return requests
        if len(expected) != len(requests):
            problem = f"must have a list for each of the {len(requests)} choices."
            raise RequestError.for_field("expected_token_ids", problem)
        return [replace(r, expected=tokens) for r, tokens in zip(requests, expected, strict=True)]

    def protocol_names(self) -> dict[str, str]:
        return super().protocol_names() | {"expected": "expected_token_ids"}

    def structure(self) -> StructuredOutput | None:
        form = self.response_format
        param = "response_format"
        schema = form.json_schema.get("schema")
        if schema is None and form.schema_ is not None:
            return json_format(form.type, form.schema_, param, f"{param}.schema")
        return json_format(form.type, schema, param, f"{param}.json_schema.schema")

    def protocol_params(self) -> Json:
        limit = self.max_completion_tokens
        return {} if limit is None else {"max_tokens": limit}
