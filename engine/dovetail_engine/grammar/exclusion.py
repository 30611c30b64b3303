"""Proves that no value can meet two schemas. Where it finds no proof, the answer is no."""

import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any

from dovetail_engine.grammar.schemas import Schema, SchemaDocument

KINDS = frozenset({"null", "boolean", "string", "array", "object", "integer", "fraction"})
_MAX_DEPTH = 6
_SIZES = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}


def kinds_of_type(names: Any) -> frozenset[str]:
    """A number is an integer or a fraction, so that kinds never overlap."""
    listed = set(map(str, names)) if isinstance(names, list) else {str(names)}
    return KINDS & (listed | {"integer", "fraction"} if "number" in listed else listed)


def canonical(value: Any) -> tuple[str, Hashable]:
    """Returns a value's kind, and a key under which 1 equals 1.0 but not true, as in JSON."""
    if isinstance(value, dict):
        return "object", frozenset((key, canonical(member)) for key, member in value.items())
    if isinstance(value, list):
        return "array", tuple(map(canonical, value))
    if value is None or isinstance(value, bool | str):
        return {bool: "boolean", str: "string"}.get(type(value), "null"), value
    return "fraction" if value % 1 else "integer", value


class SchemaFacts:
    """What is known of a value that meets all of some schemas. Unknown keywords are left out."""

    def __init__(self, document: SchemaDocument, schemas: Iterable[Any]) -> None:
        self._document = document
        self._parts: list[Schema] = []
        self._members: dict[str, SchemaFacts] = {}
        self.kinds = KINDS
        self.values: set[tuple[str, Hashable]] | None = None
        """All that the value can be, if `const` or `enum` says so."""
        self.required: set[str] = set()
        seen = set()
        pending = list(schemas)
        for schema in pending:
            if schema is False:
                self.kinds = frozenset()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            pending.append(document.target(schema))
            if not (document.old_draft and "$ref" in schema):
                pending += self._listed(schema, "allOf")
                self._take(schema)

    @functools.cached_property
    def names(self) -> list[str]:
        """The properties that its schemas describe."""
        return [name for part in self._parts for name in self._properties(part)]

    def member(self, name: str) -> "SchemaFacts":
        """Returns what is known of a property's value, if the property is there."""
        if name not in self._members:
            schemas = [
                self._properties(part).get(
                    name, None if "patternProperties" in part else part.get("additionalProperties")
                )
                for part in self._parts
            ]
            self._members[name] = SchemaFacts(self._document, schemas)
        return self._members[name]

    def excludes(self, other: "SchemaFacts", depth: int = 0) -> bool:
        if self.values is not None and other.values is not None:
            return self.values.isdisjoint(other.values)
        if all(self._excludes_as(kind, other, depth) for kind in self.kinds & other.kinds):
            return True
        return depth < _MAX_DEPTH and any(
            all(branch.excludes(second, depth + 1) for branch in first._branches)
            for first, second in ((self, other), (other, self))
            if first._branches
        )

    @functools.cached_property
    def _branches(self) -> list["SchemaFacts"]:
        """The cases of its first `anyOf` or `oneOf`."""
        for part in self._parts:
            if branches := self._listed(part, "anyOf") or self._listed(part, "oneOf"):
                rest = [without(each, "anyOf", "oneOf", "allOf", "$ref") for each in self._parts]
                return [SchemaFacts(self._document, [branch, *rest]) for branch in branches]
        return []

    def _excludes_as(self, kind: str, other: "SchemaFacts", depth: int) -> bool:
        if kind == "object":
            return depth < _MAX_DEPTH and any(
                self.member(name).excludes(other.member(name), depth + 1)
                for name in sorted(self.required | other.required)
            )
        parts = self._parts + other._parts

        def bounds(key: str) -> list[float]:
            return [part[key] for part in parts if type(part.get(key)) in (int, float)]

        def cross(lower: str, upper: str, touching: bool = False) -> bool:
            low = max(bounds(lower), default=-math.inf)
            high = min(bounds(upper), default=math.inf)
            return low >= high if touching else low > high

        if kind in _SIZES:
            return cross(*_SIZES[kind])
        return kind in ("integer", "fraction") and (
            cross("minimum", "maximum")
            or cross("exclusiveMinimum", "maximum", touching=True)
            or cross("minimum", "exclusiveMaximum", touching=True)
            or cross("exclusiveMinimum", "exclusiveMaximum", touching=True)
        )

    def _take(self, schema: Schema) -> None:
        self._parts.append(schema)
        self.required.update(map(str, self._listed(schema, "required")))
        if "type" in schema:
            self.kinds &= kinds_of_type(schema["type"])
        for values in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
            if isinstance(values, list):
                keys = set(map(canonical, values))
                self.values = keys if self.values is None else self.values & keys
                self.kinds &= {kind for kind, _ in self.values}

    @staticmethod
    def _listed(schema: Schema, key: str) -> list[Any]:
        return schema[key] if isinstance(schema.get(key), list) else []

    @staticmethod
    def _properties(schema: Schema) -> Schema:
        return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}


def all_exclusive(cases: list[SchemaFacts]) -> bool:
    if all(case.values is not None for case in cases):  # A long list of constants is common.
        values = [value for case in cases for value in case.values or ()]
        return len(set(values)) == len(values)
    return all(case.excludes(other) for i, case in enumerate(cases) for other in cases[:i])
