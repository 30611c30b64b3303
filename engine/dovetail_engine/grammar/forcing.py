"""Upper bounds on the length of a text that a grammar forces, with no choice on the way.

llguidance works out such a text in one go, under none of its limits, so that it can spell it in
the tokenizer's own way. A grammar that may force too much runs without that. It accepts the same
texts, so a bound may be far too high.
"""

import json
import math
import re
from typing import Any

from dovetail_engine.grammar.schemas import Schema, SchemaDocument

_REPEAT = re.compile(r"(\)\s*|[}?*+]\s*)?\{\s*(\d+)")


def _count(value: Any) -> float:
    return float(min(max(value, 1), 1e18)) if isinstance(value, int | float) else 1.0


def in_regex(pattern: str) -> float:
    length = float(len(pattern))
    factor = 1.0
    for found in _REPEAT.finditer(pattern):
        count = _count(float(found[2]))
        if found[1] or pattern[found.start() - 1] == "}":  # It repeats a group or a repetition.
            factor *= count
        else:
            length += count
    return length * factor


def _own_length(node: Schema) -> float:
    literals = node["enum"] if isinstance(node.get("enum"), list) else []
    length = max(len(json.dumps(value)) for value in [node.get("const"), *literals])
    for key in ("properties", "required"):
        if isinstance(node.get(key), dict | list):
            length += len(json.dumps(list(node[key])))
    patterns = [node.get("pattern")]
    if isinstance(node.get("patternProperties"), dict):
        patterns += node["patternProperties"]
    lengths = (in_regex(pattern) for pattern in patterns if isinstance(pattern, str))
    return length + _count(node.get("minLength")) + sum(lengths)


def in_schema(document: SchemaDocument) -> float:
    """Counts all the literal text, with each `$ref` written out, and as often as it may repeat."""
    lengths: dict[int, float] = {}

    def length(node: Any) -> float:
        if not isinstance(node, dict):
            return math.inf if node is None else 1.0
        if id(node) not in lengths:
            lengths[id(node)] = math.inf  # This is what a reference back to it finds.
            inner = [length(part) for part in document.parts(node)]
            lengths[id(node)] = _own_length(node) + sum(inner)
        return lengths[id(node)]

    repeats = (node.get(key) for node in document.nodes for key in ("minItems", "minProperties"))
    return length(document.root) * math.prod(map(_count, repeats))
