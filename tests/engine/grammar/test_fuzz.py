"""Random grammars (deep, wide and recursive) harm neither the engine nor another request."""

import collections
import json
import random
import time

import jsonschema
import pytest

from dovetail_engine import RequestError
from tests.engine.driving import answers, engine_for, request


def size(rng, huge):
    return rng.choice([30, 300, 3000, 30_000] if huge and rng.random() < 0.3 else [1, 2, 3])


def regex(rng, huge, depth=4):
    if depth == 0:
        return rng.choice(["a", "b", "[a-c]", ".", r"\w", "é", "[^a]"])
    a, b, n = regex(rng, huge, depth - 1), regex(rng, huge, rng.randrange(depth)), size(rng, huge)
    repeats = [f"({a})*", f"({a}){{{n}}}", f"({a}){{0,{n}}}{b}", "(" * n + a + ")+" * n]
    return rng.choice([a + b, f"({a}|{b})", *repeats])


def schema(rng, huge, depth=3):
    def inner():
        return schema(rng, huge, rng.randrange(depth))

    n, names = size(rng, huge), rng.sample("abc", rng.randint(1, 2))
    leaves = [
        lambda: {"type": rng.choice(["null", "boolean", "integer", "number", "object"])},
        lambda: {"enum": rng.sample([None, True, 1, 2.5, "a", "b", [], {}], 2)},
        lambda: {"enum": list(range(n))},
        lambda: {"type": "string", rng.choice(["minLength", "maxLength"]): n},
        lambda: {"type": "string", "pattern": f"^[ab]{{{n}}}$"},
        lambda: {"required": names},
    ]
    branches = [
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: {"properties": {name: inner() for name in names}, "additionalProperties": False},
        lambda: {"properties": {f"p{i}": {"type": "null"} for i in range(n)}},
        lambda: {"type": "array", "items": inner(), rng.choice(["minItems", "maxItems"]): n},
        lambda: {"type": "array", "items": {"$ref": rng.choice(["#", "#/$defs/n0"])}},
        lambda: inner() | {rng.choice(["not", "propertyNames", "additionalProperties"]): inner()},
        lambda: inner() | {"dependentRequired": {"a": names}},
    ]
    return rng.choice(branches if depth else leaves)()


def document(rng, huge):
    n, keyword = size(rng, huge), rng.choice(["prefixItems", "anyOf", "allOf"])
    fan = rng.randint(1, 2)
    links = {f"n{i}": {keyword: [{"$ref": f"#/$defs/n{i + 1}"}] * fan} for i in range(n)}
    return schema(rng, huge) | {"$defs": links | {f"n{n}": schema(rng, huge, 1)}}


def lark(rng, huge):
    count = size(rng, huge)

    def term(rule):
        near = f"r{min(rule + 1, count - 1)}"
        return rng.choice([near, near, f"r{rng.randrange(count)}", '"a"', '"b"'])

    def body(rule):
        first, second, n = term(rule), term(rule), size(rng, huge)
        repeats = [f"{first}*", f"{first}{{{n}}}", "(" * n + first + ")" * n]
        return rng.choice([f"{first} {second}", f'{first} {second} | "a"', *repeats])

    if rng.random() < 0.3:
        return "root ::= r0\n" + "".join(f"r{i} ::= {body(i)}\n" for i in range(min(count, 300)))
    rules = "".join(f"r{i}: {body(i)}\n" for i in range(min(count, 3000)))
    return f"start: /[ab]/ r0 | /{regex(rng, huge, 2)}/\n{rules}"


def fuzz(engine, rng, huge, go_on):
    plain = request("plain", [5, 6, 7], max_tokens=12)
    alone, seen = answers(engine, plain)["plain"].tokens, collections.Counter()
    while go_on(seen.total()):
        kind, make = rng.choice([*[("json", document)] * 2, ("regex", regex), ("grammar", lark)])
        source = make(rng, huge)
        try:
            given = {"structured_outputs": {kind: source}, "ignore_eos": False}
            results = answers(engine, request("fuzzed", [8], max_tokens=12, **given), plain)
        except RequestError as refusal:
            assert refusal.param == f"structured_outputs.{kind}"
            seen["refused"] += 1
            continue
        assert results["plain"].tokens == alone
        reason = results["fuzzed"].outputs[-1].finish_reason
        seen[reason] += 1
        if kind == "json" and reason == "stop" and len(source["$defs"]) < 5:
            validator = jsonschema.Draft202012Validator(source)
            assert validator.is_valid(json.loads(results["fuzzed"].text)), source
    assert seen["refused"] and seen["stop"] and seen["length"], seen
    print(seen)


def test_a_short_fuzz(tiny_model):
    engine = engine_for(tiny_model(), speculation="ngram")
    grammars = engine.intake.rules.grammars
    grammars.limits = grammars.limits._replace(cpu_seconds=1)
    fuzz(engine, random.Random(0), False, lambda done: done < 40)
    fuzz(engine, random.Random(1), True, lambda done: done < 20)


@pytest.mark.slow
def test_ten_minutes_of_fuzz(tiny_model, pytestconfig):
    rng, end = random.Random(pytestconfig.getoption("--hypothesis-seed")), time.monotonic() + 600
    fuzz(engine_for(tiny_model(), speculation="ngram"), rng, True, lambda _: time.monotonic() < end)
