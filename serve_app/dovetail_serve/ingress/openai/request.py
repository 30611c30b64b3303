"""The request fields that several of OpenAI's routes share."""

from typing import Literal

from pydantic import Field

from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.schema import Json, RequestObject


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

    def structure(self) -> StructuredOutput | None:
        form, param = self.response_format, "response_format"
        schema = form.json_schema.get("schema")
        if schema is None and form.schema_ is not None:
            return json_format(form.type, form.schema_, param, f"{param}.schema")
        return json_format(form.type, schema, param, f"{param}.json_schema.schema")

    def protocol_params(self) -> Json:
        limit = self.max_completion_tokens
        return {} if limit is None else {"max_tokens": limit}
