"""Rewritten schemas admit what jsonschema admits, and the others are refused in plain words."""

import itertools
import json
from typing import Annotated, Literal

import jsonschema
import llguidance
import pydantic
import pytest

from dovetail_engine import RequestError
from dovetail_engine.grammar.lark import LarkWriter
from dovetail_engine.grammar.literals import LiteralChecker
from dovetail_engine.protocol.constraints import StructuredOutput

BYTES = llguidance.LLTokenizer("byte")
CHECKER = LiteralChecker(BYTES)
ATOMS = [None, True, 0, 1, 7, 2.5, "", "a", "b", "abc", [], [1], ["a", "b"]]
VALUES = ATOMS + [
    dict(zip(keys, members, strict=True))
    for size in range(4)
    for keys in itertools.combinations("abc", size)
    for members in itertools.product([1, "a", "b"], repeat=size)
]


def admitter(schema):
    writer = LarkWriter(StructuredOutput.of_schema(schema, "schema"), None, {}, CHECKER)
    matcher = writer.write().matcher(BYTES)
    if matcher.is_error():
        raise writer.blame(matcher.get_error())

    def admits(value):
        orders = itertools.permutations(value.items()) if isinstance(value, dict) else None
        for each in map(dict, orders) if orders else [value]:
            copy = matcher.deep_copy()
            if copy.consume_tokens(list(json.dumps(each).encode())) and copy.is_accepting():
                return True
        return False

    return admits


def tagged(tag, **more):
    return {"type": "object", "properties": {"a": {"const": tag}}, "required": ["a"]} | more


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


ABC = {"properties": {"a": {}, "b": {}, "c": {}}}
EXACT = [
    {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
    {"propertyNames": ref("key"), "$defs": {"key": {"enum": ["a", "c"], "title": "Key"}}},
    {"propertyNames": {"enum": ["a", "b"]}, "properties": {"b": {"const": 1}, "c": {}}},
    {"propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": {"type": "string"}},
    {"oneOf": [ref("x"), ref("y")], "$defs": {"x": tagged("a"), "y": tagged("b")}},
    {"oneOf": [ref("x"), {"type": "null"}], "$defs": {"x": {"anyOf": [tagged(1), {"const": 1}]}}},
    {"oneOf": [ref("x"), {"const": True}, {"const": "a"}], "$defs": {"x": {"enum": [0, 1]}}},
    {"type": "number", "oneOf": [{"maximum": 1}, {"exclusiveMinimum": 1, "maximum": 3}]},
    {"type": "string", "oneOf": [{"maxLength": 0}, {"minLength": 2}]},
    ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {
        "properties": {
            "a": {"oneOf": [{"type": "integer"}, {"const": "b"}]},
            "b": {"$ref": "#/properties/a/oneOf/1"},
        }
    },
    {"anyOf": [{"not": {}}, {"type": "string"}]},
    {"not": {"type": ["number", "object"]}},
    {"enum": [1, True, "a"], "not": {"const": 1.0}},
    ABC | {"not": {"required": ["a", "b"]}},
    ABC | {"not": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}},
    ABC | {"dependentRequired": {"a": ["b"], "c": ["a"]}},
    ABC | {"dependentSchemas": {"a": {"properties": {"b": {"type": "integer"}}}}},
    ABC | {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"b": ["c"]}},
    {"properties": {"a": {}}, "unevaluatedProperties": False, "uniqueItems": False},
]


@pytest.mark.parametrize("schema", EXACT, ids=json.dumps)
def test_a_rewritten_schema_admits_just_the_valid_values(schema):
    is_valid = jsonschema.validators.validator_for(schema)(schema).is_valid
    assert list(filter(admitter(schema), VALUES)) == list(filter(is_valid, VALUES))


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Pair(pydantic.BaseModel):
    kind: Literal["pair"] = "pair"
    first: Annotated["Leaf | Pair", pydantic.Field(discriminator="kind")]


def test_a_discriminator_with_a_default_is_always_written():
    admits = admitter(Pair.model_json_schema())
    assert admits({"first": {"kind": "pair", "first": {"kind": "leaf"}}})
    assert not admits({"first": {"first": {"kind": "leaf"}}})  # Both branches match this.
    assert not admits({"first": {"kind": "pair"}})


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "`oneOf` cannot .* Use `anyOf`"),
        ({"oneOf": [ref("x"), {"enum": [1.0, 2]}]}, "`oneOf` cannot be enforced"),
        ({"oneOf": [tagged(1, type=["object", "null"]), {"type": "null"}]}, "`oneOf` cannot"),
        ({"uniqueItems": True}, "`uniqueItems` cannot be enforced. Remove it"),
        ({"not": {"type": "integer"}}, "`not` cannot be enforced"),
        ({"propertyNames": {"maxLength": 2}}, "`propertyNames` cannot be enforced"),
        ({"type": "string", "pattern": "(?=a)"}, "the regex in `pattern`.* look-around"),
        (ref("missing"), r"`\$ref` points to #/\$defs/missing, which is not in the schema"),
        ({"$ref": "other.json"}, r"`\$ref` points to .*other.json, which is never fetched"),
        (ABC | {"minProperties": 2}, "`minProperties` and `maxProperties` cannot"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_path(part, words):
    inner = {"oneOf": [{"type": "null"}, {"type": "array", "items": part}]}
    schema = {"properties": {"ok": {}, "a/b": inner}, "$defs": {"x": {"const": 1}}}
    with pytest.raises(RequestError, match=f"at #/properties/a~1b/oneOf/1/items: {words}"):
        admitter(schema)
