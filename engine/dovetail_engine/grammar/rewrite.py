"""Rewrites the keywords that llguidance lacks into those that it has.

No rewrite admits a value that the caller's schema forbids. All but one admit just the same values:
where a property tells the branches of a `oneOf` apart but is optional, it becomes required. A
keyword that has no such rewrite is left, so that llguidance refuses it.
"""

import re
from typing import Any

from dovetail_engine.grammar import wording
from dovetail_engine.grammar.exclusion import (
    KINDS,
    SchemaFacts,
    all_exclusive,
    canonical,
    kinds_of_type,
    without,
)
from dovetail_engine.grammar.schemas import Schema, SchemaDocument, SchemaFault

_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment", "deprecated")
_APPLICATORS = ("allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies")
_DRAFT = re.compile(r"https?://json-schema.org/(draft-0[467]|draft/20(19-09|20-12))/schema#?")
_MAX_DEPENDENCIES = 6  # Each one doubles the forms that an object can take.


def rewrite(document: SchemaDocument) -> None:
    # Every proof reads the schema as the caller wrote it, so all come before the first change.
    unions = [node for node in document.nodes if isinstance(node.get("oneOf"), list)]
    proofs = [(node, _exclusive_with(document, node)) for node in unions]
    unproved = [node for node, tags in proofs if tags is None and not _presence_branches(node)]
    if unproved and any(tags for _, tags in proofs):
        # llguidance would look for a proof of its own, in a schema that has been narrowed.
        raise SchemaFault(document.path(unproved[0]), wording.ONE_OF)
    for node in document.nodes:
        _drop_idle_keywords(node)
        _rewrite_property_names(document, node)
        _rewrite_not(node)
        _rewrite_dependencies(node)
    for node, tags in proofs:
        if branches := (_presence_branches(node) if tags is None else node["oneOf"]):
            _replace_one_of(node, branches)
    document.mend_references()
    for node, tags in proofs:
        if tags:
            node["anyOf"][:] = [_requiring(document, branch, tags) for branch in node["anyOf"]]


def _also(node: Schema, schema: Any) -> None:
    if not isinstance(node.get("allOf", []), list):
        raise SchemaFault("#", "`allOf` must be an array")
    node["allOf"] = [*node.get("allOf", []), schema]


def _keywords(schema: Any) -> Any:
    """Returns a schema without its annotations, and with `true` as `{}`."""
    return without(schema, *_ANNOTATIONS) if isinstance(schema, dict) else schema is True and {}


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _absent(*names: str) -> Schema:
    return {"properties": dict.fromkeys(names, False)}


def _drop_idle_keywords(node: Schema) -> None:
    """Removes what constrains nothing. A validator also ignores a format that it does not know."""
    idle = {
        "format": isinstance(node.get("format"), str) and node["format"] not in _FORMATS,
        "$schema": not _DRAFT.fullmatch(str(node.get("$schema"))),
        "uniqueItems": node.get("uniqueItems") is False or node.get("maxItems") in (0, 1),
        "if": "then" not in node and "else" not in node,
        **dict.fromkeys(("then", "else"), "if" not in node),
        **dict.fromkeys(("minContains", "maxContains"), "contains" not in node),
        # Beside `discriminator`, which is only a hint, llguidance refuses a recursive union.
        **dict.fromkeys(("deprecated", "contentSchema", "discriminator"), True),
        "unevaluatedItems": _keywords(node.get("unevaluatedItems")) == {},
        "unevaluatedProperties": _keywords(node.get("unevaluatedProperties")) == {}
        or "additionalProperties" in node,
    }
    for key in [key for key in node if idle.get(key)]:
        del node[key]
    if "unevaluatedProperties" in node and not any(key in node for key in _APPLICATORS):
        node["additionalProperties"] = node.pop("unevaluatedProperties")


def _rewrite_property_names(document: SchemaDocument, node: Schema) -> None:
    names = node.get("propertyNames")
    if isinstance(names, dict) and list(_keywords(names)) == ["$ref"]:
        names = document.target(names)
    if (names := _keywords(names)) is False:
        return
    rules = {k: v for k, v in names.items() if (k, v) not in (("type", "string"), ("minLength", 0))}
    listed = [rules["const"]] if list(rules) == ["const"] else len(rules) == 1 and rules.get("enum")
    known = node.get("properties", {})
    others = node.get("additionalProperties", True)
    if not rules:
        pass
    elif "patternProperties" in node or not isinstance(known, dict):
        return
    elif isinstance(listed, list) and _is_names(listed):
        allowed = {name: schema for name, schema in known.items() if name in listed}
        node["properties"] = allowed | {name: others for name in listed if name not in known}
        node["additionalProperties"] = False
    elif list(rules) == ["pattern"] and isinstance(rules["pattern"], str) and not known:
        node["patternProperties"] = {rules["pattern"]: others}
        node["additionalProperties"] = False
    else:
        return
    del node["propertyNames"]


def _negation(schema: Any) -> Any:
    """Returns a schema for just the values that fail this one, or None."""
    if schema is False or (rules := _keywords(schema)) == {}:
        return schema is False
    if rules is False or len(rules) > 1:
        return None
    ((key, value),) = rules.items()
    if key == "required" and _is_names(value):
        return {"type": "object", "anyOf": [_absent(name) for name in value] or [False]}
    if key == "type" and (kinds := kinds_of_type(value)):
        rest = KINDS - kinds
        names = sorted("number" if kind == "fraction" else kind for kind in rest - {"integer"})
        if "fraction" in rest and "integer" in kinds:
            return None  # No type holds the numbers that are not integers.
        return {"type": names} if names else False
    if key == "anyOf" and isinstance(value, list) and value:
        negations = [_negation(branch) for branch in value]
        return None if None in negations else {"allOf": negations}
    return None


def _rewrite_not(node: Schema) -> None:
    rules = _keywords(node.get("not")) or {}
    banned = [rules["const"]] if "const" in rules else rules.get("enum")
    if len(rules) == 1 and isinstance(banned, list) and isinstance(node.get("enum"), list):
        keys = set(map(canonical, banned))
        node["enum"] = [value for value in node["enum"] if canonical(value) not in keys]
        del node["not"]
    elif "not" in node and (negation := _negation(node["not"])) is not None:
        _also(node, negation)
        del node["not"]


def _rewrite_dependencies(node: Schema) -> None:
    for key in ("dependencies", "dependentRequired", "dependentSchemas"):
        if isinstance(node.get(key), dict) and len(node[key]) <= _MAX_DEPENDENCIES:
            for name, needs in node.pop(key).items():
                then = {"required": needs} if isinstance(needs, list) else needs
                present = {"type": "object", "required": [name], "allOf": [then]}
                _also(node, {"anyOf": [_absent(name), present]})


def _exclusive_with(document: SchemaDocument, node: Schema) -> list[str] | None:
    """Returns the properties to require, if any, so that no value meets two of its branches."""
    around = without(node, "oneOf", "anyOf", "$ref")

    def cases(required: list[str]) -> list[SchemaFacts]:
        return [SchemaFacts(document, [b, around, {"required": required}]) for b in node["oneOf"]]

    if all_exclusive(plain := cases([])):
        return []
    # pydantic does not require a discriminator that has a default.
    first = next((case for case in plain if "object" in case.kinds), None)
    tags = [name for name in first.names if first.member(name).values] if first else []
    if "anyOf" in node:
        return None
    return next(([tag] for tag in tags if all_exclusive(cases([tag]))), None)


def _presence_branches(node: Schema) -> list[Schema] | None:
    """Rewrites a `oneOf` that only asks for exactly one of some properties."""
    rules = [_keywords(branch) or {} for branch in node["oneOf"]]
    lists = [rule.get("required") if len(rule) == 1 else None for rule in rules]
    names = [each[0] for each in lists if each and _is_names(each) and len(each) == 1]
    if not 1 < len(set(names)) == len(rules):
        return None
    return [
        {"type": "object", "required": [name]} | _absent(*(n for n in names if n != name))
        for name in names
    ]


def _replace_one_of(node: Schema, branches: list[Any]) -> None:
    if "anyOf" in node:
        del node["oneOf"]
        _also(node, {"anyOf": branches})
        return
    # The order of the keywords decides the order in which properties are written.
    items = [("anyOf", branches) if item[0] == "oneOf" else item for item in node.items()]
    node.clear()
    node.update(items)


def _requiring(document: SchemaDocument, branch: Any, names: list[str]) -> Any:
    """Returns a copy of a branch that requires more, since others may refer to the branch."""
    if not isinstance(branch, dict):
        return branch and {"required": names}
    target = document.target(branch)
    if isinstance(target, dict) and list(_keywords(branch)) == ["$ref"] and "$ref" not in target:
        # llguidance refuses a keyword beside a recursive `$ref`, so the target is copied.
        copy = without(target, "$defs", "definitions", "$id", "$anchor")
        return {"$ref": document.define(_requiring(document, copy, names))}
    required = branch.get("required", [])
    return branch | {"required": [*required, *names] if _is_names(required) else required}
