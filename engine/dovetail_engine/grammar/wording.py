"""Turns llguidance's errors into words that a caller can act on."""

import json
import re
from urllib.parse import unquote

ONE_OF = (
    "`oneOf` cannot be enforced, because one value may match several of its branches. Use "
    "`anyOf`, or give each branch a required property with a `const` of its own"
)

_ADVICE = {
    "uniqueItems": "Remove it, and check for duplicates in the answer",
    "not": "List what is allowed instead, with `enum`, `type` or `pattern`",
    "if": "Write each case as a branch of `anyOf`",
    "contains": "Use `prefixItems` to put such an item first",
    "propertyNames": "Give it only an `enum` or a `pattern`, or list the names in `properties`",
    "unevaluatedProperties": "List all the `properties` in one object, with `additionalProperties`",
    "unevaluatedItems": "Use `items`",
    **dict.fromkeys(
        ("dependencies", "dependentRequired", "dependentSchemas"),
        "Give it at most six properties, or write each case as a branch of `anyOf`",
    ),
}

_REWORDINGS = {
    r"oneOf constraints are not supported": ONE_OF,
    r"Unsatisfiable schema: (.*)": r"no value can meet it: \1",
    r"Pointer '(.*)' does not exist": r"`$ref` points to #\1, which is not in the schema",
    r"Resource '(.*)' is not present": (
        r"`$ref` points to \1, which is never fetched. Copy that schema into `$defs`"
    ),
    r"circular references with sibling keys": (
        "a recursive `$ref` cannot be combined with other constraints. Move them into its target"
    ),
    r"min/maxProperties only supported": (
        "`minProperties` and `maxProperties` cannot be enforced beside optional `properties`. "
        "Remove them, or make the properties required"
    ),
    r"patternProperty regexes (.*) are not disjoint": (
        r"`patternProperties` cannot be enforced, because one name may match both \1. "
        "Anchor them so that none does"
    ),
    r"JSON schema: regex parse error:.* error: (.*)": (
        r"the regex in `pattern` or `patternProperties` cannot be used: \1"
    ),
    r"regex parse error:.* error: (.*)": r"a regex cannot be used: \1",
    r"schema too large|grammar size|too big|stack level exceeded": (
        "it is too large once its alternatives and repetitions are written out. Simplify it"
    ),
    r"Too many items|Current row has": (
        "it allows too many readings of one text. Make it unambiguous, write recursion on the "
        "left, and join short pieces into terminals"
    ),
    r"too many (expressions|states)|fuel|Unable to determine if regex": (
        "a regex or a string's constraints are too complex. Use smaller counts, and do not nest "
        "repetitions"
    ),
    r"NoExtension|no tokens allowed": "no text that the model can write meets it",
}


def plain(error: str) -> str:
    """Returns llguidance's message on one line, without the grammar that it quotes."""
    quoted = re.compile(r"\s*(\d+ \||\^+$|<non-verbose|while processing)")
    text = " ".join(line.strip() for line in error.splitlines() if not quoted.match(line))
    return re.sub(r"^(at )?\d+\(\d+\): ", "", text)


def is_about_one_of(error: str) -> bool:
    return "oneOf constraints" in error


def is_about_reference(error: str, reference: str) -> bool:
    resource, _, pointer = unquote(reference).partition("#")
    if resource:
        return "Resource '" in error and f"{resource}' is not present" in error
    circular = "circular references" in error and error.endswith(reference)
    return circular or f"Pointer '{pointer}' does not exist" in error


def explain(error: str) -> str:
    text = plain(error)
    if found := re.search(r'Unimplemented keys: (\["[\w$", ]*\])', text):
        keys = json.loads(found[1])
        advice = next((_ADVICE[key] for key in keys if key in _ADVICE), "Remove it")
        return f"{' and '.join(f'`{key}`' for key in keys)} cannot be enforced. {advice}"
    for pattern, words in _REWORDINGS.items():
        if found := re.search(pattern, text):
            text = found.expand(words)
            break
    return text.removeprefix("failed to compile JSON schema: ")[:300].rstrip(". ")
