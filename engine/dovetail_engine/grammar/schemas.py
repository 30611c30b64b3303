"""Prepares JSON schemas for llguidance."""

import json
from collections.abc import Callable, Iterator
from typing import Any

# Only one layout is allowed, so that whitespace is bounded and most punctuation is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_IN_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")


def _children(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in schema.items():
        found: dict[str, Any] = {}
        if key in _BY_NAME and isinstance(value, dict):
            found = {f"{key}/{name}": child for name, child in value.items()}
        elif key in _IN_LISTS and isinstance(value, list):
            found = {f"{key}/{index}": child for index, child in enumerate(value)}
        elif key in _SINGLE:
            found = {key: value}
        yield from ((step, child) for step, child in found.items() if isinstance(child, dict))


def _drop_unknown_formats(schema: dict[str, Any]) -> None:
    """Removes the formats that llguidance lacks. A validator also ignores an unknown format."""
    if isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS:
        del schema["format"]
    for _, child in _children(schema):
        _drop_unknown_formats(child)


def as_lark(source: str) -> str:
    """Returns the body of a Lark rule for a schema's values."""
    schema = json.loads(source)
    _drop_unknown_formats(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def _without_local_refs(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_local_refs(member) for member in value]
    if not isinstance(value, dict):
        return value
    local = isinstance(value.get("$ref"), str) and value["$ref"].startswith("#")
    return {} if local else {key: _without_local_refs(member) for key, member in value.items()}


def locate_fault(source: str, compiles: Callable[[str], bool]) -> str:
    """Returns the JSON pointer of the innermost part of a schema that fails to compile alone."""
    path, schema = "#", _without_local_refs(json.loads(source))
    while bad := next(
        (pair for pair in _children(schema) if not compiles(as_lark(json.dumps(pair[1])))), None
    ):
        path, schema = f"{path}/{bad[0]}", bad[1]
    return path
