"""The type of a value in an XML call, which only the tool's schema can tell.

A string is written without quotes, so `007` is text for one parameter and a number for another.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from dovetail_engine.protocol.constraints import Tool
from dovetail_engine.text.parsing.json_repair import repaired
from dovetail_engine.text.parsing.loose_json import literal_in

NOTES = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
)
"""The keywords of a schema that constrain nothing."""

_DEFINITIONS = ("$defs", "definitions")
_PLAIN_OBJECT = NOTES | {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ALL_TYPES = frozenset(_TYPES.values())
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As templates print them.
_LEADING_ZEROS = re.compile(r"\A(-?)0+(?=[0-9])")
_SINGLE_QUOTED = re.compile(r"'([^'\\]*)'")
_BRACKETED_TYPES = {"[": "array", "(": "array", "{": "object"}
_MOST_BRANCHES = 64  # A schema may refer to itself.


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


class ValueType(NamedTuple):
    """How to read the text of one parameter."""

    types: frozenset[str]
    """The JSON types that the text may be read as."""
    any_string: bool
    """Whether every string is a valid value. If not, a string may also be written in quotes."""

    @property
    def only_text(self) -> bool:
        return self.any_string and self.types == {"string"}

    def as_json(self, text: str) -> str:
        """Returns the value as JSON. Text that has none of the types stays a string."""
        literal = self._in_jsons_spelling(text.strip())
        kind = _type_of(literal)
        if kind == "string":
            fits = not self.any_string
        else:
            numeric = kind == "integer" and "number" in self.types
            fits = kind in self.types or numeric or "string" not in self.types
        return literal if kind and fits else json.dumps(text, ensure_ascii=False)

    def _in_jsons_spelling(self, text: str) -> str:
        if "string" not in self.types:
            text = _LEADING_ZEROS.sub(r"\1", text)
            text = literal_in(text) or text
        if _type_of(text) or self.any_string:
            return _PYTHON_WORDS.get(text, text)
        if quoted := _SINGLE_QUOTED.fullmatch(text):
            return json.dumps(quoted[1], ensure_ascii=False)
        if _BRACKETED_TYPES.get(text[:1]) in self.types:
            return repaired(text) or text
        return _PYTHON_WORDS.get(text, text)


def _type_of(literal: str) -> str | None:
    """Returns None for a text that is not JSON."""
    try:
        return _TYPES[type(json.loads(literal, parse_constant=_refuse_constant))]
    except (ValueError, RecursionError):
        return None


def _branches(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """Returns a schema and all that it refers to, or joins with `anyOf`, `oneOf` or `allOf`."""
    found: list[Mapping[str, Any]] = []
    waiting = [schema]
    while waiting and len(found) < _MOST_BRANCHES:
        if not isinstance(branch := waiting.pop(), dict):
            continue
        found.append(branch)
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(members := branch.get(keyword), list):
                waiting += members[:_MOST_BRANCHES]
        if isinstance(reference := branch.get("$ref"), str):
            target = root
            for step in reference.split("/", _MOST_BRANCHES)[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
    return found


def _own_types(schema: Mapping[str, Any]) -> frozenset[str]:
    if named := schema.get("type"):
        names = named[:_MOST_BRANCHES] if isinstance(named, list) else [named]
        return frozenset(name for name in names if isinstance(name, str))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    values = values[:_MOST_BRANCHES] if isinstance(values, list) else []
    return frozenset(_TYPES[type(value)] for value in values)


def _unconstrained_types(schema: Any) -> frozenset[str]:
    """Returns the types of which every value is valid, as far as that is plain to see."""
    if not isinstance(schema, dict):
        return _ALL_TYPES if schema is True else frozenset()
    keywords = schema.keys() - NOTES
    if keywords == {"type"}:
        return _own_types(schema)
    return frozenset() if keywords else _ALL_TYPES


def value_type(schema: Any, root: Any) -> ValueType:
    types = frozenset().union(*map(_own_types, _branches(schema, root))) or _ALL_TYPES
    union = isinstance(schema, dict) and schema.keys() - NOTES == {"anyOf"}
    members = schema["anyOf"] if union and isinstance(schema["anyOf"], list) else [schema]
    free = frozenset().union(*map(_unconstrained_types, members[:_MOST_BRANCHES]))
    # Any text is then let through a grammar, so it may only be read as what is sure to be valid.
    if "string" in free and types <= free:
        return ValueType(free, any_string=True)
    return ValueType(types, any_string=False)


def parameter_type(root: Any, name: str) -> ValueType:
    """Returns the type of a tool's parameter. One that the schema does not name has any type."""
    for branch in _branches(root, root):
        if isinstance(properties := branch.get("properties"), dict) and name in properties:
            return value_type(properties[name], root)
    return value_type(True, root)


def text_only_by_name(root: Any) -> dict[str, bool]:
    """Returns the names of a tool's parameters, and whether each is plainly a string."""
    found = {}
    for branch in _branches(root, root):
        if isinstance(properties := branch.get("properties"), dict):
            for name, schema in properties.items():
                found[name] = isinstance(schema, dict) and schema.get("type") == "string"
    return found


def is_plain_object(tool: Tool, schema: Any, names: re.Pattern[str]) -> bool:
    """Whether the schema says nothing but what each parameter is, and which are required."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and schema.get("type", "object") == "object"
        and isinstance(properties, dict)
        and bool(properties or schema.get("additionalProperties") is False)
        and all(names.fullmatch(name) and isinstance(s, dict) for name, s in properties.items())
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and not _OTHER_REFERENCE.search(tool.parameters)
    )


def with_definitions(schema: Any, root: Any) -> Any:
    """Returns a part of a schema, with the definitions that it needs to stand alone."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    return schema | {key: root[key] for key in _DEFINITIONS if key in root}


@functools.lru_cache(4)
def schemas_by_name(tools: tuple[Tool, ...]) -> dict[str, Any]:
    """Parses the tools' schemas once for all the choices of a request."""
    return {tool.name: json.loads(tool.parameters) for tool in tools}
