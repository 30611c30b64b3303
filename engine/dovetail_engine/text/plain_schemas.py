"""Rewrites a JSON schema without references, in the few keywords that every template reads."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
DEEPEST = 24
_GROWTH = 8
_LEAST_ROOM = 2000
"""Written-out references may add this many times a schema's length, and this many characters."""
_MOST_MERGED = 64
_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def subschemas(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yields each schema that stands directly inside this one, with the keyword that holds it."""
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            members = list(value.values())
        elif keyword in ("oneOf", "prefixItems") and isinstance(value, list):
            members = value
        else:
            members = [value] if keyword in ("items", "additionalProperties") else []
        yield from ((keyword, member) for member in members if isinstance(member, dict))


def _references_in(schema: Schema) -> list[str]:
    return [json.loads(found) for found in _REFERENCE.findall(json.dumps(schema))]


def _merged(first: Schema, second: Schema) -> Schema:
    """Both must hold. Where they differ, the second is the more specific."""
    merged = first | second
    properties = first.get("properties"), second.get("properties")
    if isinstance(properties[0], dict) and isinstance(properties[1], dict):
        merged["properties"] = properties[0] | properties[1]
    required = first.get("required"), second.get("required")
    if isinstance(required[0], list) and isinstance(required[1], list):
        merged["required"] = required[0] + required[1]
    return merged


def _with_type(schema: Schema) -> Schema:
    """Names the type that the other keywords imply."""
    if "const" in schema:
        schema = {key: value for key, value in schema.items() if key != "const"} | {
            "enum": [schema["const"]]
        }
    if isinstance(choices := schema.get("enum"), list) and None in choices and choices[1:]:
        others = [choice for choice in choices if choice is not None]
        schema = schema | {"enum": others, "nullable": True}
    if "type" in schema:
        return schema
    if "properties" in schema or "items" in schema:
        return schema | {"type": "object" if "properties" in schema else "array"}
    choices = schema.get("enum")
    kinds = {_TYPES.get(type(choice)) for choice in choices} if isinstance(choices, list) else set()
    return schema | {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else schema


def _is_only_choices(schema: Schema) -> bool:
    is_text = schema.get("type") == "string" and isinstance(schema.get("enum"), list)
    return is_text and schema.keys() <= {"type", "enum", "title"}


def _of_union(siblings: Schema, members: list[Schema]) -> Schema:
    """An optional value becomes `nullable`, and any other union `oneOf`."""
    others = [member for member in members if member.get("type") != "null"]
    if others and len(others) < len(members):
        siblings = siblings | {"nullable": True}
        members = others
    if len(members) == 1:
        return _merged(members[0], siblings)
    if all(map(_is_only_choices, members)):
        return siblings | {
            "type": "string",
            "enum": [c for member in members for c in member["enum"]],
        }
    return siblings | {"oneOf": members}


class SchemaSimplifier:
    """A reference that is recursive, or that would make the schema too long, is left in place."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = _GROWTH * len(json.dumps(root)) + _LEAST_ROOM

    def simplify(self) -> Schema:
        return self._plain(self._root, ("#",), 0)

    def definitions_for(self, simplified: Schema) -> Schema:
        """Returns what each reference that was left stands for, or else the whole schema."""
        found: Schema = {}
        waiting = _references_in(simplified)
        while waiting:
            reference = waiting.pop()
            if reference in found or (target := self._target(reference)) is None:
                continue
            if not self._has_room_for(target):
                return {"#": self._root}
            found[reference] = target
            waiting += _references_in(target)
        return found

    def _plain(self, original: Any, open_references: tuple[str, ...], depth: int) -> Schema:
        if not isinstance(original, dict):
            return {}
        schema = {key: value for key, value in original.items() if key not in _DEFINITIONS}
        if depth > DEEPEST:
            return schema

        def inner(member: Any) -> Schema:
            return self._plain(member, open_references, depth + 1)

        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {name: inner(each) for name, each in properties.items()}
        for keyword in ("items", "additionalProperties"):
            if isinstance(schema.get(keyword), dict):
                schema[keyword] = inner(schema[keyword])
        if isinstance(schema.get("prefixItems"), list):
            schema["prefixItems"] = [*map(inner, schema["prefixItems"])]
        for keyword in ("anyOf", "oneOf"):
            if isinstance(members := schema.get(keyword), list) and members:
                del schema[keyword]
                schema.pop("discriminator", None)  # It maps names to references.
                schema = _of_union(schema, [*map(inner, members)])
                break
        if isinstance(schema.get("allOf"), list) and len(schema["allOf"]) <= _MOST_MERGED:
            for member in schema.pop("allOf"):
                schema = _merged(inner(member), schema)
        if isinstance(reference := original.get("$ref"), str):
            schema = self._with_target(schema, reference, open_references, depth)
        return _with_type(schema)

    def _with_target(
        self, schema: Schema, reference: str, open_references: tuple[str, ...], depth: int
    ) -> Schema:
        target = self._target(reference)
        if target is None:
            return schema
        if reference in open_references or not self._has_room_for(target):
            return {"type": target["type"], **schema} if "type" in target else schema
        siblings = {key: value for key, value in schema.items() if key != "$ref"}
        return _merged(self._plain(target, (*open_references, reference), depth + 1), siblings)

    def _has_room_for(self, target: Schema) -> bool:
        if self._room > 0:
            self._room -= len(json.dumps(target))
        return self._room > 0

    def _target(self, reference: str) -> Schema | None:
        start, *steps = unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step):
                target = target[int(step)] if int(step) < len(target) else None
            else:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target.get(name) if isinstance(target, dict) else None
        return target if isinstance(target, dict) else None
