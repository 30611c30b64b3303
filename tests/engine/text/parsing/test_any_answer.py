"""Whatever a model writes, and however the stream is cut, a client can rely on what it gets."""

import json
import re
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dovetail_engine.text.formats.registry import TOOL_FORMATS
from tests.engine.text.parsing.reading import Q, read, strict_json, turn_of

WORDS = st.text(st.sampled_from([*"ab 1\n\"'\\,:=<>/|{}[]()`é😀"]), max_size=8)
PLAIN = st.text(st.sampled_from([*"ab 1\n\"'\\,:={}[]()é"]), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers(-99, 99) | PLAIN
NESTED = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "title": WORDS,
        "body": PLAIN,
        "pages": st.integers(-99, 99),
        "draft": st.booleans(),
        "tags": st.lists(NESTED, max_size=2),
        "style": st.dictionaries(st.sampled_from("xy"), NESTED),
    },
)


def in_xml(arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=write>\n{tags}</function>\n</tool_call>"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f"{Q}{value}{Q}" if isinstance(value, str) else json.dumps(value)


def in_gemma(arguments):
    return f"<|tool_call>call:write{gemma_value(arguments)}<tool_call|>"


def in_harmony(arguments):
    header = "<|channel|>commentary to=functions.write <|constrain|>json<|message|>"
    return header + json.dumps(arguments, ensure_ascii=False)


class Family(NamedTuple):
    write: object
    thought: str
    markers: list[str]
    fragments: list[str]


JSON_FRAGMENTS = [*"{}[](),:=\"'\\ \n", '"title": ', "title:", "pages:3", "None", "-1.5e", "// "]
FAMILIES = {
    "xml": Family(
        in_xml,
        "<think>\nHm.\n</think>\n\n",
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        [
            *("<function=write>", "<function=", "</function>", "write", ">", "\n", "</title>"),
            *("<parameter=title>", "<parameter=tags>", "<parameter=", "</parameter>", "<title>"),
            *("<tool_call>\n<function=write>\n", '{"name": "write", "arguments": {', "<tool_"),
        ],
    ),
    "gemma4": Family(
        in_gemma,
        "<|channel>thought\nHm.<channel|>",
        ["<|tool_call>", "<tool_call|>", Q, "<|channel>", "<channel|>", "<|tool_response>"],
        ["<|tool_call>call:write{", "call:", "write", "thought", "<|channel>thought", "<|", "|>"],
    ),
    "harmony": Family(
        in_harmony,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"],
        [
            *("assistant", "analysis", "commentary", "final", " to=", "functions.", "write"),
            *("json", "python", " to=functions.write<|message|>{", "<|", "end|>", "```"),
        ],
    ),
}


def bits(family):
    return st.sampled_from(family.markers + family.fragments + JSON_FRAGMENTS) | WORDS | st.text()


@st.composite
def mutated_answers(draw, family):
    """A real answer, in which some parts are dropped, repeated, replaced or swapped."""
    calls = [family.write(each) for each in draw(st.lists(ARGUMENTS, min_size=1, max_size=2))]
    text = draw(st.sampled_from(["", family.thought])) + "".join(calls)
    parts = re.findall(r"<[^<>]*>|\w+|.", text, re.DOTALL)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(parts)))
        old = parts[at : at + 2]
        choices = [old[1:], old[:1] + old, old[::-1], [draw(bits(family)), *old], []]
        parts[at : at + 2] = draw(st.sampled_from(choices))
    return "".join(parts)[: draw(st.none() | st.integers(0, len(text)))]


def answers(family):
    return st.lists(bits(family), max_size=16).map("".join) | mutated_answers(family)


@st.composite
def splits(draw, text):
    cuts = sorted(draw(st.sets(st.integers(0, len(text))) | st.just(range(1, len(text)))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def assert_calls_are_json_or_cut_off(answer):
    whole_calls = answer.calls[:-1] if answer.finish_reason == "length" else answer.calls
    assert all(name and isinstance(strict_json(given), dict) for name, given in whole_calls)
    assert answer.finish_reason in ("length", "tool_calls" if answer.calls else "stop")


def check_any_answer(form, data):
    family = FAMILIES[form]
    text = data.draw(answers(family), "text")
    phase = data.draw(st.sampled_from(["before", "inside", "after"]), "phase")
    choice = data.draw(st.sampled_from(["auto", "auto", "auto", "none"]), "choice")
    turn = turn_of(form, phase, choice, parallel=data.draw(st.booleans(), "parallel"))
    cut_off = data.draw(st.booleans(), "cut off")
    stop = data.draw(st.sampled_from([(), (), (), ("b",), ("1\n", "}")]), "stop")
    answer = read(turn, [text], cut_off, stop=stop)

    assert_calls_are_json_or_cut_off(answer)
    assert not [marker for marker in family.markers if marker in answer.text]
    assert choice == "auto" or not answer.calls
    assert turn.tool_use.parallel or len(answer.calls) <= 1
    streamed = read(turn, data.draw(splits(text), "pieces"), cut_off, stop=stop)
    assert streamed == answer


@pytest.mark.parametrize("form", FAMILIES)
@settings(max_examples=200)
@given(data=st.data())
def test_arguments_are_json_no_marker_is_content_and_the_stream_is_the_whole(form, data):
    check_any_answer(form, data)


@pytest.mark.slow
@pytest.mark.parametrize("form", FAMILIES)
@settings(max_examples=4000)
@given(data=st.data())
def test_the_same_holds_for_many_more_answers(form, data):
    check_any_answer(form, data)


@pytest.mark.parametrize("form", FAMILIES)
@given(arguments=ARGUMENTS, data=st.data())
def test_a_call_without_a_slip_is_read_as_it_was_meant(form, arguments, data):
    text = FAMILIES[form].thought + FAMILIES[form].write(arguments)
    answer = read(turn_of(form, "before"), data.draw(splits(text)))
    assert answer.parsed_calls == [("write", arguments)]
    assert (answer.finish_reason, answer.text, answer.reasoning) == ("tool_calls", "", "Hm.")


@settings(max_examples=100)
@given(st.sampled_from(sorted(TOOL_FORMATS.keys() - FAMILIES.keys())), st.booleans(), st.data())
def test_in_the_json_formats_too_arguments_are_json_or_cut_off(form, parallel, data):
    opener = TOOL_FORMATS[form].syntax.opener

    def write(arguments):
        return opener + json.dumps({"name": "write", "arguments": arguments})

    text = data.draw(answers(Family(write, "", [opener, "</tool_call>"], ["write[ARGS]{"])))
    turn = turn_of(form, parallel=parallel)
    answer = read(turn, [text])
    assert_calls_are_json_or_cut_off(answer)
    assert read(turn, data.draw(splits(text))) == answer
