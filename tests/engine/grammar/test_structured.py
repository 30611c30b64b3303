"""Grammars on a model that knows nothing of JSON, at temperature 1."""

import json
import re
import socket

import jsonschema
import pytest

from dovetail_engine import LLM, RequestError, SamplingParams
from dovetail_engine.grammar import compiler
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.constraints import parse_tool_use
from tests.engine.driving import metric
from tests.schemas import SCHEMAS, TOOLS, WEATHER, tool

FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
ASK = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def llm(smollm2):
    return LLM(smollm2, device="cpu")


def params(**more):
    return SamplingParams(**{"temperature": 1, "seed": 0, "max_tokens": 80} | more)


@pytest.mark.parametrize("n", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_every_finished_answer_validates(llm, n):
    asks = [params(n=n, structured_outputs={"json": schema}) for schema in SCHEMAS]
    answered = 0
    for schema, result in zip(SCHEMAS, llm.chat([ASK] * len(asks), asks), strict=True):
        assert {choice.finish_reason for choice in result.outputs} <= {"stop", "length"}
        finished = [choice.text for choice in result.outputs if choice.finish_reason == "stop"]
        for text in finished:
            jsonschema.validate(json.loads(text), schema, format_checker=FORMATS)
        answered += bool(finished)
    assert answered >= 30


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[0-9]{2}/[a-c]{1,5}é"}, r"\d{2}/[a-c]{1,5}é"),
        ({"choice": ["yes", 'say "no"', "a.b"]}, r'yes|say "no"|a\.b'),
        ({"grammar": 'start: "x=" N ("+" N)?\nN: /[0-9]/'}, r"x=\d(\+\d)?"),
        ({"grammar": 'root ::= "x=" n\nn ::= [0-9]'}, r"x=\d"),
    ],
    ids=["regex", "choice", "lark", "gbnf"],
)
def test_other_structures_hold_and_outrank_min_tokens(llm, structure, pattern):
    (result,) = llm.generate("So", params(n=4, structured_outputs=structure, min_tokens=20))
    for choice in result.outputs:
        assert choice.finish_reason == "stop", choice
        assert re.fullmatch(pattern, choice.text)


def test_forced_tokens_are_not_drawn(llm):
    before = metric(llm._frontend.engine, "sampled_rows_total", path="device")
    (result,) = llm.generate("So", params(structured_outputs={"choice": ["only this will do"]}))
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (
        "only this will do",
        "stop",
    )
    assert metric(llm._frontend.engine, "sampled_rows_total", path="device") == before


@pytest.fixture(params=["hermes", "xml", "llama3", "mistral", "mistral_args", "granite"])
def any_format(llm, request, monkeypatch):
    monkeypatch.setattr(llm._frontend.processor.template, "tool_format", request.param)
    return llm


def assert_valid(call):
    schema = next(t["function"]["parameters"] for t in TOOLS if t["function"]["name"] == call.name)
    jsonschema.validate(json.loads(call.arguments), schema or {"const": {}})


@pytest.mark.parametrize("n", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_required_and_named_calls_always_parse(any_format, n):
    named = {"type": "function", "function": {"name": "adopt"}}
    (required,) = any_format.chat(ASK, params(n=n), tools=TOOLS, tool_choice="required")
    (chosen,) = any_format.chat(ASK, params(n=n - 1), tools=TOOLS, tool_choice=named)
    for choice in required.outputs + chosen.outputs:
        assert choice.tool_calls
        for call in choice.tool_calls[: -1 if choice.finish_reason == "length" else None]:
            assert_valid(call)
    for choice in chosen.outputs:
        assert (choice.text, choice.finish_reason) == ("", "tool_calls")
        assert [call.name for call in choice.tool_calls] == ["adopt"]


def test_strict_tools_leave_text_free_and_a_format_leaves_calls_possible(any_format):
    strict = [tool("weather", WEATHER, strict=True)]
    (free,) = any_format.chat(ASK, params(max_tokens=6, temperature=0), tools=strict)
    assert free.outputs[0].finish_reason != "error"
    assert free.outputs[0].text or free.outputs[0].tool_calls
    either = params(n=4, structured_outputs={"choice": ["no need"]}, temperature=100)
    for choice in any_format.chat(ASK, either, tools=TOOLS[2:], parallel_tool_calls=False)[
        0
    ].outputs:
        assert (choice.text, len(choice.tool_calls)) in [("no need", 0), ("", 1)]


@pytest.fixture(scope="module")
def smollm3():
    """Its tokenizer, and a compiler for it."""
    tokenizer = Checkpoint("HuggingFaceTB/SmolLM3-3B").tokenizer
    return tokenizer, compiler.GrammarCompiler(tokenizer.vocabulary, 1)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_model_with_marker_tokens_may_write_its_own_calls_and_no_bad_ones(smollm3, choice):
    tokenizer, grammars = smollm3
    use = parse_tool_use("hermes", [tool("weather", WEATHER, strict=True)], choice, True)

    def admits(text):
        matcher = grammars.compile(None, use).deep_copy()
        return matcher.consume_tokens(tokenizer.encode(text, 999)) and matcher.is_accepting()

    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert admits(call)
    assert admits(f"{call}\n{call}")
    assert not admits(call.replace("city", "town"))
    assert admits(f"Let me see.\n{call}") == admits("No need.") == (choice == "auto")


def test_a_bad_schema_is_refused_with_its_path(llm):
    nested = {"properties": {"a": {"type": "array", "items": {"type": "strng"}}, "b": {}}}
    with pytest.raises(RequestError, match=r"at #/properties/a/items: .*strng"):
        llm.generate("So", params(structured_outputs={"json": nested}))
    with pytest.raises(RequestError, match=r"tools\[0\].function.parameters cannot be compiled"):
        llm.chat(ASK, params(), tools=[tool("f", nested, strict=True)])
    lax = llm.chat(ASK, params(max_tokens=20), tools=[tool("f", nested)], tool_choice="required")
    assert lax[0].outputs[0].tool_calls[0].arguments.startswith("{")


def test_a_remote_ref_is_refused_and_not_fetched(llm):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        with pytest.raises(RequestError, match="cannot be compiled"):
            llm.generate("So", params(structured_outputs={"json": schema}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
