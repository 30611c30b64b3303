"""Every operation, put together as an OpenAPI document."""

import sys
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from dovetail_engine.protocol.params import RANGES
from dovetail_serve.ingress.anthropic import replies as messages
from dovetail_serve.ingress.anthropic.request import MessagesBody
from dovetail_serve.ingress.errors import speaks_anthropic
from dovetail_serve.ingress.http import auth
from dovetail_serve.ingress.openai import replies as common
from dovetail_serve.ingress.openai.chat import replies as choices
from dovetail_serve.ingress.openai.chat.generation import ChatBody
from dovetail_serve.ingress.openai.completions import CompletionBody
from dovetail_serve.ingress.openai.responses import replies as responses
from dovetail_serve.ingress.openai.responses.request import ResponsesBody
from dovetail_serve.ingress.openai.tokenizer import DetokenizeBody, TokenizeBody
from dovetail_serve.ingress.schema import Json, Shape

_ABOUT = (
    "In a request, null means absent and unknown fields are ignored. A request is checked and "
    "admitted before any header is sent, so a bad streamed request is a plain 400. A failure in "
    "mid-stream is an error event."
)
_FAILURES = {
    400: "A bad or unsupported field, or a prompt that does not fit the context window.",
    401: "The API key is missing or wrong.",
    404: "The model is not served here.",
    413: "The body is too large.",
    429: "The queue is full.",
    500: "Generation failed.",
    503: "No engine replica is available.",
}
_READING = (400, 404, 413)
_GENERATING = (*_READING, 429, 500, 503)


class Operation(NamedTuple):
    """One with a body is a POST."""

    path: str
    id: str
    summary: str
    answer: Any
    failures: tuple[int, ...] = ()
    body: type[Shape] | None = None
    example: Json | None = None
    event: Any = None


_QUESTION = "Why is the sky blue?"
_CHAT = {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 64}

OPERATIONS = [
    Operation(
        "/v1/chat/completions",
        "createChatCompletion",
        "Answer a chat",
        choices.ChatCompletion,
        _GENERATING,
        ChatBody,
        _CHAT,
        choices.ChatEvent,
    ),
    Operation(
        "/v1/completions",
        "createCompletion",
        "Continue or score a text",
        choices.Completion,
        _GENERATING,
        CompletionBody,
        {"prompt": "The sky is blue because"},
        choices.CompletionEvent,
    ),
    Operation(
        "/v1/responses",
        "createResponse",
        "Answer in OpenAI's Responses protocol, storing nothing",
        responses.Response,
        _GENERATING,
        ResponsesBody,
        {"input": _QUESTION, "max_output_tokens": 64},
        responses.Event,
    ),
    Operation(
        "/v1/messages",
        "createMessage",
        "Answer in Anthropic's Messages protocol",
        messages.Message,
        _GENERATING,
        MessagesBody,
        _CHAT,
        messages.Event,
    ),
    Operation(
        "/v1/messages/count_tokens",
        "countTokens",
        "Count the prompt that /v1/messages would make",
        messages.TokenCount,
        _READING,
        MessagesBody,
        _CHAT,
    ),
    Operation(
        "/tokenize",
        "tokenize",
        "Turn text into token ids",
        common.Tokenized,
        _READING,
        TokenizeBody,
        {"prompt": _QUESTION},
    ),
    Operation(
        "/detokenize",
        "detokenize",
        "Turn token ids into text, with special tokens spelled out",
        common.Detokenized,
        _READING,
        DetokenizeBody,
        {"tokens": [100, 101]},
    ),
    Operation("/tokenizer_info", "getTokenizer", "Describe the tokenizer", common.TokenizerInfo),
    Operation("/v1/models", "listModels", "List the served names", common.ModelList),
    Operation("/v1/models/{name}", "getModel", "Describe a served name", common.ModelCard, (404,)),
    Operation("/health", "getHealth", "Say whether a replica can generate", common.Health, (503,)),
    Operation("/metrics", "getMetrics", "Prometheus metrics, for all replicas", str),
]


def _event_stream(data: Json, path: str) -> Json:
    encoded = {"type": "string", "contentMediaType": "application/json", "contentSchema": data}
    item: Json = {"type": "object", "required": ["data"], "properties": {"data": encoded}}
    if path.endswith("/completions"):
        done = {"required": ["data"], "properties": {"data": {"const": "[DONE]"}}}
        return {"itemSchema": {"anyOf": [done, item]}}
    item["required"].append("event")
    item["properties"]["event"] = {"type": "string", "description": "The data's type."}
    return {"itemSchema": item}


def _header(name: str, description: str) -> Json:
    return {name: {"description": description, "required": True, "schema": {"type": "integer"}}}


def _operation(operation: Operation, schemas: dict[Any, Json], guarded: bool) -> Json:
    def as_json(kind: Any, **more: Any) -> Json:
        media = "text/plain" if kind is str else "application/json"
        return {media: {"schema": schemas[kind], **more}}

    success: Json = {"description": "The answer.", "content": as_json(operation.answer)}
    if operation.event:
        stream = _event_stream(schemas[operation.event], operation.path)
        success["content"]["text/event-stream"] = stream
        success["headers"] = _header("X-Seed", "The seed that gives this answer again.")
    answers = {"200": success}
    error = messages.MessageError if speaks_anthropic(operation.path) else common.Error
    for status in sorted([*operation.failures, *[401] * guarded]):
        answers[str(status)] = {"description": _FAILURES[status], "content": as_json(error)}
        if status in (429, 503):
            answers[str(status)]["headers"] = _header("Retry-After", "Seconds to wait.")

    described: Json = {"operationId": operation.id, "summary": operation.summary}
    if body := operation.body:
        content = as_json(body, example=operation.example)
        described["requestBody"] = {"required": True, "content": content}
        if refused := ", ".join(f"`{name}`" for name in sorted(body.unsupported)):
            described["description"] = f"Refused, unless they ask for nothing: {refused}."
    if "{name}" in operation.path:
        name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        described["parameters"] = [name]
    if guarded:
        described["security"] = [{"bearer": []}, {"apiKey": []}]
    return described | {"responses": answers}


def _add_ranges(body: type[Shape], schema: Json) -> None:
    """The engine checks these, so the shapes do not hold them."""
    for name, field in body.model_fields.items():
        described = schema["properties"][field.alias or name]
        number = described.get("anyOf", [described])[0]
        if name in RANGES and number.get("type") in ("integer", "number"):
            _, low, high = RANGES[name]
            number |= {"minimum": low} | ({"maximum": high} if high < sys.float_info.max else {})


def describe(version: str, keyed: bool) -> Json:
    """`keyed` says whether the server has an API key."""
    kinds = [common.Error, messages.MessageError]
    kinds += [kind for op in OPERATIONS for kind in (op.body, op.answer, op.event) if kind]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    components = {"schemas": definitions["$defs"]}
    paths = {}
    for operation in OPERATIONS:
        guarded = keyed and operation.path not in auth.OPEN_PATHS
        method = "post" if operation.body else "get"
        paths[operation.path] = {method: _operation(operation, schemas, guarded)}
        if body := operation.body:
            _add_ranges(body, components["schemas"][body.__name__])
    if keyed:
        components["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
    info = {"title": "Dovetail", "version": version, "description": _ABOUT}
    return {"openapi": "3.2.0", "info": info, "paths": paths, "components": components}
