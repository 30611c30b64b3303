"""The OpenAPI description, made from the types that the routes validate and send."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

from pydantic import TypeAdapter
from starlette.responses import PlainTextResponse

from dovetail_engine.protocol.params import RANGES
from dovetail_serve.ingress.conversation import ConversationBody
from dovetail_serve.ingress.fields import SamplingFields
from dovetail_serve.ingress.http import paths, sse
from dovetail_serve.ingress.http.examples import CHAT, TRAIN, USES
from dovetail_serve.ingress.http.exchange import RETRY_STATUSES, ErrorFormat
from dovetail_serve.ingress.http.routing import Operation
from dovetail_serve.ingress.schema import Json, RequestObject

_ABOUT = (
    "In a request, null means absent and unknown fields are ignored. A request is checked and "
    "admitted before any header is sent, so a bad streamed request is a plain 400. A failure in "
    "mid-stream is an error event."
)
_FAILURES = {
    400: "A bad or unsupported field, or a prompt that does not fit the context window.",
    401: "The API key is missing or wrong.",
    403: "Trainers' routes are off, since weight_update_dir is not set.",
    404: "The model is not served here.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    415: "The body's Content-Encoding is neither gzip nor deflate.",
    429: "The queue is full, or the server holds as many large images as it can.",
    500: "Generation failed.",
    503: "No engine replica is available.",
}


def _event_stream(data: Json, framing: sse.Framing) -> Json:
    encoded = {"type": "string", "contentMediaType": "application/json", "contentSchema": data}
    item: Json = {"type": "object", "required": ["data"], "properties": {"data": encoded}}
    if framing.named:
        item["required"].append("event")
        item["properties"]["event"] = {"type": "string", "description": "The data's type."}
    if framing.last_data:
        last = {"required": ["data"], "properties": {"data": {"const": framing.last_data}}}
        item = {"anyOf": [last, item]}
    return {"itemSchema": item}


def _header(name: str, description: str) -> Json:
    return {name: {"description": description, "required": True, "schema": {"type": "integer"}}}


def _uses(operation: Operation) -> list[str]:
    """Give the kinds of model that a route is for. Any model will do for one that lists none."""
    if operation.for_trainers:
        return [TRAIN]
    if operation.body and issubclass(operation.body, ConversationBody):
        return [CHAT]
    return [operation.call.task, *operation.call.other_tasks] if operation.call else []


def _operation(operation: Operation, error: Any, schemas: dict[Any, Json], guarded: bool) -> Json:
    def content(kind: Any, **more: Any) -> Json:
        if kind is PlainTextResponse:
            return {"text/plain": {"schema": {"type": "string"}}}
        return {"application/json": {"schema": schemas[kind], **more}}

    success: Json = {"description": "The answer.", "content": content(operation.reply)}
    if operation.framing:
        stream = _event_stream(schemas[operation.event], operation.framing)
        success["content"]["text/event-stream"] = stream
        success["headers"] = _header("X-Seed", "The seed that gives this answer again.")
    responses = {"200": success}
    for status in sorted([*operation.failures, *[401] * guarded]):
        responses[str(status)] = {"description": _FAILURES[status], "content": content(error)}
        if status in RETRY_STATUSES:
            responses[str(status)]["headers"] = _header("Retry-After", "Seconds to wait.")

    endpoint = operation.endpoint
    described: Json = {"operationId": endpoint.id, "summary": endpoint.summary}
    if body := operation.body:
        request_content = content(body, example=endpoint.example)
        described["requestBody"] = {"required": True, "content": request_content}
        if refused := ", ".join(f"`{name}`" for name in sorted(body.unsupported)):
            described["description"] = f"Refused, unless they ask for nothing: {refused}."
    if "{name}" in operation.path:
        name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        described["parameters"] = [name]
    if endpoint.takes_model:
        described["parameters"] = [{"name": "model", "in": "query", "schema": {"type": "string"}}]
    if query := operation.query:
        fields = query.model_json_schema()["properties"].items()
        described["parameters"] = [{"name": n, "in": "query", "schema": s} for n, s in fields]
    if uses := _uses(operation):
        described[USES] = uses
    if guarded:
        described["security"] = [{"bearer": []}, {"apiKey": []}]
    return described | {"responses": responses}


def _add_ranges(body: type[RequestObject], schemas: Json) -> None:
    """Add the ranges of the sampling fields, which the engine checks and the body does not."""
    for name, field in body.model_fields.items():
        if isinstance(field.default, SamplingFields):
            _add_ranges(type(field.default), schemas)
        described = schemas[body.__name__]["properties"][field.alias or name]
        number = described.get("anyOf", [described])[0]
        if name in RANGES and number.get("type") in ("integer", "number"):
            _, low, high = RANGES[name]
            number |= {"minimum": low} | ({"maximum": high} if high < sys.float_info.max else {})


def describe(
    operations: Sequence[Operation],
    error_format: Callable[[str], ErrorFormat],
    version: str,
    keyed: bool,
) -> Json:
    """`error_format` gives each path's errors, and `keyed` says whether there is an API key."""
    errors = {op.path: get_type_hints(error_format(op.path))["return"] for op in operations}
    used = [kind for op in operations for kind in (op.body, op.reply, op.event, errors[op.path])]
    kinds = [kind for kind in dict.fromkeys(used) if kind and kind is not PlainTextResponse]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    components = {"schemas": definitions["$defs"]}
    described: Json = {}
    for operation in operations:
        path = operation.path
        guarded = keyed and path not in paths.OPEN_PATHS
        methods = described.setdefault(path, {})
        methods[operation.method] = _operation(operation, errors[path], schemas, guarded)
        if body := operation.body:
            _add_ranges(body, components["schemas"])
    if keyed:
        components["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
    info = {"title": "Dovetail", "version": version, "description": _ABOUT}
    return {
        "openapi": "3.2.0",
        "info": info,
        "servers": [{"url": "."}],  # Relative to this description, so it holds under any prefix.
        "paths": described,
        "components": components,
    }
