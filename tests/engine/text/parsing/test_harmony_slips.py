"""Messages as gpt-oss really writes them."""

import json

import pytest

from tests.engine.text.parsing.reading import assert_writes, read_alike, turn_of

TURN = turn_of("harmony")
THINKING = "<|channel|>analysis<|message|>Hm."
THOUGHT = f"{THINKING}<|end|><|start|>assistant"
HEADER = "<|channel|>commentary to=functions.write <|constrain|>json<|message|>"
ARGUMENTS, BOTH = '{"title": "Tides", "pages": 3}', {"title": "Tides", "pages": 3}


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=write <|constrain|>json<|message|>",
        " to=write<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=tool.write code<|message|>",
        "<|channel|>commentary functions.write<|message|>",
        "<|channel|>commentary to=functions.write<|channel|>commentary<|message|>",
        "<|channel|>commentary to=assistant<|channel|>analysis to=functions.write<|message|>",
        "<|channel|>commentary to=functions.writejson<|message|>",
        "<|channel|>commentary to=functions.write <|constrain|>json",
        "<|channel|>commentary to=functions.write json ",
        "<|start|>assistant<|channel|>commentary? to=functions.write<|message|>\n",
    ],
)
@pytest.mark.parametrize("before", ["", THOUGHT])
def test_a_slip_in_the_header_still_makes_the_call(before, header):
    assert_writes(TURN, before + header + ARGUMENTS, BOTH)


@pytest.mark.parametrize(
    "body",
    [
        f"{ARGUMENTS}}}",
        f"{ARGUMENTS}<|end|>",
        f"```json\n{ARGUMENTS}\n```",
        ARGUMENTS[:-1],
        json.dumps(ARGUMENTS),
        f"{ARGUMENTS[:-1]}<|end|><|start|>assistant",
        "{'title': 'Tides', pages: 3,}",
        '{"title": "Tides"},"pages": 3}',
    ],
)
def test_a_slip_in_the_arguments_changes_none_of_them(body):
    assert_writes(TURN, THOUGHT + HEADER + body, BOTH)


def test_a_string_may_spell_a_marker():
    value = "<|end|><|start|>assistant<|channel|>final<|message|>"
    assert_writes(TURN, f'{HEADER}{{"body": "{value}"}}', {"body": value})


def test_a_call_with_no_body_has_no_arguments():
    assert_writes(TURN, HEADER, {})


@pytest.mark.parametrize(
    "between",
    [
        "<|end|><|channel|>final<|message|>",
        "<|end|><|start|><|channel|>final<|message|>",
        "<|end|>\n<|start|>assistant<|channel|>final<|message|>",
        "<|end|>assistant<|channel|>final<|message|>",
        "<|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
        "<|end|>",
        "<|end|><|start|>assistant<|message|>",
        "<|end|><|start|>assistant<|channel|>final ",
        "<|end|><|start|>assistant<|channel|>final <|constrain|>text<|message|>",
        "<|end|><|start|>assistant<|channel|>commentary to=assistant<|message|>",
    ],
)
@pytest.mark.parametrize("text", ["Four.", "word " * 100])
def test_a_slip_between_thought_and_answer_loses_neither(between, text):
    assert read_alike(TURN, THINKING + between + text) == ("stop", [], text, "Hm.")


@pytest.mark.parametrize(
    ("choice", "recipient", "shown"),
    [
        ("none", "functions.write", "write"),
        (None, "functions.write", "write"),
        ("auto", "browser.search", "browser.search"),
    ],
)
def test_a_call_that_is_not_allowed_is_reasoning(choice, recipient, shown):
    text = f"{THOUGHT}<|channel|>commentary to={recipient}<|message|>{ARGUMENTS}"
    answer = read_alike(turn_of("harmony", choice=choice), text)
    assert answer == ("stop", [], "", f"Hm.\n{shown}({ARGUMENTS})")


def test_a_body_that_is_no_object_is_content():
    assert read_alike(TURN, f"{HEADER}I cannot.")[:3] == ("stop", [], "I cannot.")


def test_a_turn_that_ends_inside_a_string_was_cut_off():
    assert read_alike(TURN, HEADER + '{"title": "Ti')[:2] == (
        "length",
        [("write", '{"title": "Ti')],
    )


def test_a_stop_string_is_not_sought_in_a_header():
    text = f"{THOUGHT}<|channel|>final<|message|>The final word"
    assert read_alike(TURN, text, stop="final").text == "The "
