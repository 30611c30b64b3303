"""XML calls: their values take their types from the schema, in the parser and in the grammar."""

import json

import jsonschema
import pytest

from dovetail_engine.grammar.compiler import GrammarCompiler
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.constraints import parse_tool_use
from dovetail_engine.text.formats.registry import TOOL_FORMATS

XML = TOOL_FORMATS["xml"]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
OPTIONAL_TEXT = {"anyOf": [TEXT, {"type": "null"}]}


def use_of(schema, choice="auto"):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return parse_tool_use("xml", [tool], choice, True)


def written(**values):
    tags = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def parse(use, *parts):
    parser, content, calls = XML.parser(use, "id", exact=use.choice == "required"), "", {}
    for part in [*parts, None]:
        parser.finish(cut_off=True) if part is None else parser.read(part)
        text, deltas = parser.take()
        content += text
        for delta in deltas:
            calls[delta.call] = calls.get(delta.call, "") + delta.arguments
    return content, [*calls.values()]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "007", "007"),
        (TEXT, "true", "true"),
        (TEXT, "", ""),
        (TEXT, '\n  "é" \\ <b>\n</param\n</function>\n', '\n  "é" \\ <b>\n</param\n</function>\n'),
        (WHOLE, "007", 7),
        (WHOLE, "seven", "seven"),
        ({"type": "number"}, "-0.5", -0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["</parameter>", 1]', ["</parameter>", 1]),
        ({"type": ["string", "null"]}, "12", "12"),
        (OPTIONAL_TEXT, "null", None),
        (OPTIONAL_TEXT, '"a"', '"a"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        (None, '{"a": 1}', {"a": 1}),
        (None, "plain", "plain"),
    ],
)
def test_a_value_has_the_type_of_its_schema_at_every_split(schema, text, value):
    definitions = {"code": TEXT, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
    properties = {"q": WHOLE} | ({"p": schema} if schema else {})
    use = use_of({"properties": properties, "$defs": definitions})
    answer = f"So.\n\n{written(p=text, q=1)}\n{written()}"
    expected = "So.", [json.dumps({"p": value, "q": 1}, ensure_ascii=False), "{}"]
    for split in range(len(answer)):
        assert parse(use, answer[:split], answer[split:]) == expected


def test_a_string_is_streamed_before_it_ends():
    text = "<tool_call>\n<function=f>\n<parameter=p>\nline\nnext\n</par"
    parser = XML.parser(use_of({"properties": {"p": TEXT}}), "id")
    parser.read(text)
    assert [delta.arguments for delta in parser.take()[1]] == ['{"p": "line\\nnext']


def test_a_past_call_is_written_as_the_model_writes_it():
    call = {"function": {"name": "f", "arguments": {"p": "a\nb", "q": [True]}}}
    assert XML.write_call(call) == written(p="a\nb", q="[true]")


@pytest.fixture(scope="module")
def admits(smollm2):
    tokenizer = Checkpoint(str(smollm2)).tokenizer
    grammars = GrammarCompiler(tokenizer.vocabulary, 1)

    def check(schema, text):
        use = use_of(schema, "required")
        matcher = grammars.compile(None, use).deep_copy()
        if not (matcher.consume_tokens(tokenizer.encode(text, 999)) and matcher.is_accepting()):
            return False
        for arguments in parse(use, text)[1]:
            jsonschema.validate(json.loads(arguments), schema)
        return True

    return check


def test_the_grammar_holds_each_parameter_to_its_schema(admits):
    properties = {"s": TEXT, "n": {"$ref": "#/$defs/n"}, "e": {"enum": ["on", "1"]}}
    properties |= {"c": TEXT | {"pattern": "^[0-9]{2}$"}, "o": OPTIONAL_TEXT}
    schema = {"properties": properties, "required": ["n"], "$defs": {"n": WHOLE | {"minimum": 5}}}
    assert admits(schema, written(s="a <b>\n\nc\n", n=7, e=1, c='"12"', o="x"))
    assert admits(schema, f"{written(n=5)}\n{written(s='', n=60)}")
    assert not admits(schema, written(s="a"))
    assert not admits(schema, written(n=5).replace("=f", "=g"))
    for wrong in ({"n": 4}, {"n": "x"}, {"e": "off"}, {"c": '"123"'}, {"other": 1}):
        assert not admits(schema, written(**{"n": 5} | wrong))


def test_a_schema_that_tags_cannot_enforce_is_enforced_as_json(admits):
    schema = {"anyOf": [{"properties": {name: WHOLE}, "required": [name]} for name in "ab"]}
    assert admits(schema, '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>')
    assert not admits(schema, '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')
    assert not admits(schema, written())
