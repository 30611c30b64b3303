"""Reads a JSON schema: its subschemas, their paths and their references, within the limits."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from dovetail_engine.grammar import wording
from dovetail_engine.grammar.limits import MAX_PROPERTIES, MAX_SCHEMA_DEPTH
from dovetail_engine.protocol.errors import RequestError

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependencies", "dependentSchemas", *_DEFINITIONS)
_IN_PLACE = (
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
    *("prefixItems", "items", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_OLD_DRAFT = re.compile(r"draft-0[467]/")
_MAX_JSON_DEPTH = 127  # llguidance's JSON parser reads no deeper.


class SchemaFault(Exception):
    def __init__(self, path: str, reason: str) -> None:
        self.path = path
        self.reason = reason

    def as_refusal(self, param: str) -> RequestError:
        path = self.path if len(self.path) <= 300 else f"{self.path[:150]}...{self.path[-150:]}"
        problem = f"cannot be compiled at {path}: {self.reason}."
        return RequestError.for_field(param, problem.encode(errors="replace").decode())


def _children(node: Schema) -> Iterator[tuple[str, Schema]]:
    for key, value in node.items():
        found: dict[str, Any] = {}
        if key in _BY_NAME and isinstance(value, dict):
            steps = (name.replace("~", "~0").replace("/", "~1") for name in value)
            found = {f"{key}/{s}": child for s, child in zip(steps, value.values(), strict=True)}
        elif key in _IN_PLACE and isinstance(value, list):
            found = {f"{key}/{index}": child for index, child in enumerate(value)}
        elif key in _IN_PLACE:
            found = {key: value}
        yield from ((step, child) for step, child in found.items() if isinstance(child, dict))


def _json_depth(root: Schema) -> int:
    depth = 0
    level = [root]
    while level:
        inner = (v for outer in level for v in (outer.values() if type(outer) is dict else outer))
        depth += 1
        level = [value for value in inner if isinstance(value, dict | list)]  # type: ignore[misc]
    return depth


def _without_refs(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_refs(member) for member in value]
    if not isinstance(value, dict):
        return value
    kept = ((k, v) for k, v in value.items() if not (k == "$ref" and isinstance(v, str)))
    return {key: _without_refs(member) for key, member in kept}


class SchemaDocument:
    """Subschemas are rewritten in place, and keep the paths and targets that the caller wrote."""

    def __init__(self, source: str) -> None:
        # Each level takes a few Python frames. Only the sandbox's process is affected.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 8 * MAX_SCHEMA_DEPTH))
        self.root: Schema = json.loads(source)
        if _json_depth(self.root) > _MAX_JSON_DEPTH:
            raise SchemaFault("#", f"its JSON is nested over the limit of {_MAX_JSON_DEPTH} deep")
        draft = str(self.root.get("$schema"))
        self.old_draft = bool(_OLD_DRAFT.search(draft))
        """Up to draft 7, a validator ignores the keywords beside a `$ref`."""
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self.nodes: list[Schema] = []
        self._paths: dict[int, str] = {}
        self._children: dict[int, list[tuple[str, Schema]]] = {}
        self._targets: dict[int, Any] = {}
        self._add(self.root, "#", True)
        for node in self.nodes:  # The list grows, for a target can lie under any keyword.
            if isinstance(target := self.target(node), dict):
                self._add(target, node["$ref"], True)
        self._reached: set[int] = set()
        self._descend(self.root, 1)

    def path(self, node: Schema) -> str:
        return self._paths[id(node)]

    def target(self, node: Schema) -> Any:
        """Returns what its `$ref` points to, or None if it is not a pointer from the root."""
        return self._targets.get(id(node))

    def parts(self, node: Schema) -> list[Any]:
        """Returns the subschemas that apply to its value or to a part of it, with its target."""
        inner = [c for step, c in self._children[id(node)] if not step.startswith(_DEFINITIONS)]
        return [*inner, self.target(node)] if "$ref" in node else inner

    def define(self, schema: Any) -> str:
        """Adds a definition, and returns the reference to it."""
        if not isinstance(definitions := self.root.setdefault("$defs", {}), dict):
            raise SchemaFault("#", "`$defs` must be an object")
        name = f"_{len(definitions)}"
        while name in definitions:
            name += "_"
        definitions[name] = schema
        return f"#/$defs/{name}"

    def mend_references(self) -> None:
        """Points each `$ref` at its target again, if a rewrite has moved that."""
        for node in self.nodes:
            target = self.target(node)
            if target is not None and "$ref" in node and self._resolve(node["$ref"]) is not target:
                node["$ref"] = self.define(target)

    def find_fault(self, error_of: Callable[[Schema], str]) -> SchemaFault | None:
        """Blames the innermost subschema that gives the whole schema's error on its own."""
        if not (error := error_of(self.root)):
            return None
        for node in self.nodes:
            ref = node.get("$ref")
            if isinstance(ref, str) and wording.is_about_reference(error, ref):
                return SchemaFault(self.path(node), wording.explain(error))
        draft = {key: self.root[key] for key in ("$schema",) if key in self.root}

        def fails(part: Schema) -> bool:
            return error_of(_without_refs(part) | draft) == error

        tops = (self.root, *(t for t in self._targets.values() if isinstance(t, dict)))
        node = next(filter(fails, {id(top): top for top in tops}.values()), self.root)
        while inner := next((c for _, c in self._children[id(node)] if fails(c)), None):
            node = inner
        if node is self.root and wording.is_about_one_of(error):  # It may need its references.
            node = next((each for each in self.nodes if "oneOf" in each), node)
        return SchemaFault(self.path(node), wording.explain(error))

    def _add(self, node: Schema, path: str, from_root: bool) -> None:
        if id(node) in self._paths:
            return
        self.nodes.append(node)
        self._paths[id(node)] = path
        self._children[id(node)] = list(_children(node))
        name = node.get(self._id_keyword)
        if node is not self.root and isinstance(name, str) and not name.startswith("#"):
            from_root = False  # References in here start from this subschema.
        if from_root and isinstance(node.get("$ref"), str):
            self._targets[id(node)] = self._resolve(node["$ref"])
        for step, child in self._children[id(node)]:
            self._add(child, f"{path}/{step}", from_root)

    def _resolve(self, reference: str) -> Any:
        first, *steps = unquote(reference).split("/")
        found: Any = self.root if first == "#" else None
        for step in steps:
            if isinstance(found, list):
                found = {str(index): member for index, member in enumerate(found)}
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
        return found if isinstance(found, dict | bool) else None

    def _descend(self, node: Any, depth: int) -> None:
        """Checks the limits. As in llguidance, a target is entered only the first time."""
        if not isinstance(node, dict) or id(node) in self._reached:
            return
        self._reached.add(id(node))
        if depth > MAX_SCHEMA_DEPTH:
            limit = f"the limit of {MAX_SCHEMA_DEPTH} deep"
            raise SchemaFault(self.path(node), f"with each `$ref`, it is nested over {limit}")
        if isinstance(node.get("properties"), dict) and len(node["properties"]) > MAX_PROPERTIES:
            reason = f"`properties` is over the limit of {MAX_PROPERTIES:,} in one object"
            raise SchemaFault(self.path(node), reason)
        for part in self.parts(node):
            self._descend(part, depth + 1)
