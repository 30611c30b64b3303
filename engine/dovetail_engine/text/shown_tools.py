"""Rewrites tools for a template that shows their parameters in a notation of its own.

Such a template reads only a few keywords. References and unions are written out in those, and a
parameter of which it would still lose a part gets its JSON schema in its description.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.messages import Message
from dovetail_engine.text.plain_schemas import (
    DEEPEST,
    Schema,
    SchemaSimplifier,
    subschemas,
)

RenderTool = Callable[[Message], str]
"""Renders a small chat with one tool. It returns nothing if the template refuses the tool."""

_WORD = "DovetailProbe"
_NUMBER = 7310529
_TEXT: Schema = {"type": "string", "description": ""}
_OBJECT: Schema = {"type": "object", "properties": {_WORD: _TEXT}}
_LONG_OBJECT = _OBJECT | {"properties": {_WORD * 8: _TEXT}}  # gpt-oss shows only short items.
_DESCRIBED = _TEXT | {"description": _WORD}
_KEYWORDS = frozenset({"description", "type", "properties", "required", "nullable"})

_PROBES: dict[str, Schema] = {
    "references": {"$ref": "#/$defs/probe"},
    "anyOf": {"anyOf": [_OBJECT, {"type": "null"}]},
    "oneOf": {"oneOf": [_OBJECT, _TEXT]},
    "properties": _OBJECT,
    "items": {"type": "array", "items": _LONG_OBJECT},
    "additionalProperties": {"type": "object", "properties": {}, "additionalProperties": _OBJECT},
    "prefixItems": {"type": "array", "prefixItems": [_OBJECT]},
    "inner descriptions": _OBJECT | {"properties": {"a": _DESCRIBED}},
    "choices of text": _TEXT | {"enum": [_WORD]},
    "other choices": {"type": "integer", "enum": [_NUMBER]},
}
"""For each feature of a parameter, a schema in which only that feature shows the probe's word."""


def _tool(name: str, parameter: Schema) -> Message:
    properties = {name: {"description": "", **parameter}}
    schema = {"type": "object", "properties": properties, "required": []}
    if "$ref" in parameter:
        schema["$defs"] = {"probe": _OBJECT}
    return {"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}


def _features(parameter: Schema) -> Iterator[str]:
    """Yields the names of the probes that a parameter depends on."""
    waiting = [(parameter, False, False)]
    while waiting:
        schema, is_inner, in_items = waiting.pop()
        if schema.keys() & {"$ref", "allOf", "anyOf"}:  # These could not be written out.
            yield "references"
        if is_inner and schema.get("description"):
            yield "inner descriptions"
        if isinstance(properties := schema.get("properties"), dict) and _KEYWORDS & {*properties}:
            yield "keywords as names"
        if "enum" in schema:
            is_text = schema.get("type") in ("string", ["string", "null"])
            yield "choices of text" if is_text else "other choices"
        if in_items and schema.keys() & {"enum", "properties", "oneOf"}:
            yield "items"
        for keyword, member in subschemas(schema):
            if keyword != "items":
                yield keyword
            waiting.append((member, True, in_items or keyword == "items"))


def _with_note(described: Schema, title: str, schema: Any) -> Schema:
    note = f"{title}: {json.dumps(schema, ensure_ascii=False)}"
    return described | {"description": f"{described.get('description') or ''} {note}".lstrip()}


def _union_properties(root: Schema) -> Schema:
    """Where the arguments have several forms, each form's parameters are shown as optional."""
    found: Schema = {}
    for schema in [*(member for key, member in subschemas(root) if key == "oneOf"), root]:
        if isinstance(properties := schema.get("properties"), dict):
            found |= {name: each for name, each in properties.items() if isinstance(each, dict)}
    return found


class ToolRewriter:
    """It probes the template to find out what that loses, and changes nothing else."""

    def __init__(self, render: RenderTool) -> None:
        def rendered(schema: Schema, name: str = "p") -> str:
            return render(_tool(name, schema))

        def shows(text: str) -> bool:
            return _WORD in text or str(_NUMBER) in text

        self._lost = {feature for feature, schema in _PROBES.items() if not shows(rendered(schema))}
        if not shows(rendered(_DESCRIBED, name="description")):
            self._lost.add("keywords as names")
        self.rewrites = shows(rendered(_TEXT, name=_WORD)) and bool(self._lost)
        """Whether the template shows parameters, and loses a part of some."""
        self._prints_any_default = bool(rendered({"type": "integer", "enum": [1], "default": 1}))
        self._joins_types = "string | null" in rendered({"type": ["string", "null"]})

    def rewrite(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        function = dict(tool["function"])
        if not (self.rewrites and isinstance(function.get("parameters"), Mapping)):
            return tool
        try:
            return {**tool, "function": self._function(function)}
        except RecursionError:
            raise RequestError.for_field(
                "tools", "has a schema that is nested too deeply."
            ) from None

    def _function(self, function: Schema) -> Schema:
        simplifier = SchemaSimplifier(dict(function["parameters"]))
        root = simplifier.simplify()
        properties = _union_properties(root)
        hides_names = "keywords as names" in self._lost and _KEYWORDS & properties.keys()
        if hides_names or "oneOf" in root or (not properties and any(subschemas(root))):
            function = _with_note(function, "JSON schema of the arguments", root)
        if definitions := simplifier.definitions_for(root):
            function = _with_note(function, "What each $ref stands for", definitions)
        if properties:
            root = root | {"properties": {n: self._parameter(p) for n, p in properties.items()}}
        return function | {"parameters": root}

    def _parameter(self, schema: Schema) -> Schema:
        shown = self._in_known_types(schema)
        if self._lost.intersection(_features(schema)):
            exact = {key: value for key, value in schema.items() if key != "description"}
            shown = _with_note(shown, "JSON schema", exact)
        default = shown.get("default", "")
        joins_default = shown.keys() & {"enum", "oneOf"} and not self._prints_any_default
        if joins_default and not isinstance(default, str):
            shown = shown | {"default": json.dumps(default, ensure_ascii=False)}
        return shown

    def _in_known_types(self, schema: Schema, depth: int = 0) -> Schema:
        """Gives the schema, and those inside it, a `type` that the template can print."""
        if depth > DEEPEST:
            return schema
        shown = self._with_known_type(schema)
        if shown.get("type") == "object" and shown.keys() - _KEYWORDS:
            shown = {"properties": {}} | shown  # Gemma 4 would take its keywords for properties.
        if isinstance(properties := shown.get("properties"), dict):
            inner = {
                name: self._in_known_types(each, depth + 1)
                for name, each in properties.items()
                if isinstance(each, dict)
            }
            shown = shown | {"properties": inner}
        if isinstance(items := shown.get("items"), dict):
            shown = shown | {"items": self._in_known_types(items, depth + 1)}
        return shown

    def _with_known_type(self, schema: Schema) -> Schema:
        kind = schema.get("type")
        if "oneOf" in schema and not kind and "oneOf" in self._lost:
            kinds = (member.get("type") for key, member in subschemas(schema) if key == "oneOf")
            names = dict.fromkeys(each for each in kinds if isinstance(each, str))
            return schema | {"type": " | ".join(names)} if names else schema
        if isinstance(kind, list):
            others = [each for each in kind if each != "null"]
            is_simple = not schema.keys() & {"enum", "properties", "items"}
            if len(others) == 1 and not (is_simple and self._joins_types):
                return schema | {"type": others[0], "nullable": len(kind) > 1}
        if (
            self._joins_types
            and schema.get("nullable")
            and kind in ("integer", "number", "boolean")
        ):
            return schema | {"type": ["boolean" if kind == "boolean" else "number", "null"]}
        return schema
