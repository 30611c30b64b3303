"""A model may think again after its first thought, or though its prompt has closed one."""

import pytest

from tests.engine.text.parsing.reading import Q, fold, read_alike, turn_of

GEMMA, TAGS = turn_of("gemma4", "after", None), turn_of("hermes", "after", None)


@pytest.mark.parametrize(
    ("turn", "text", "content", "reasoning"),
    [
        (GEMMA, "\n<|channel>thought\nHm.\n<channel|>\nSo.", "So.", "Hm."),
        (GEMMA, "First <|channel>thought\nHm.<channel|>then.", "First then.", "Hm."),
        (GEMMA, "So.<|channel>thought\nHm, and", "So.", "Hm, and"),
        (GEMMA, "<channel|>So.<channel|><|channel>", "So.", ""),
        (GEMMA._replace(thinking="before"), "<|channel>thought\na<channel|>" * 2 + "b", "b", "aa"),
        (TAGS, "<think>\nHm.\n</think>\n\nSo.", "So.", "Hm."),
        (TAGS, "So.<think>\nHm.\n</think> Yes.", "So. Yes.", "Hm."),
        (TAGS, "So.<think>Yes.", "So.<think>Yes.", ""),
        (TAGS, "So.\n<think>Hm.</think>Yes.", "So.\nYes.", "Hm."),
        (TAGS._replace(thinking="inside"), "Hm.\n</think>\n\n</think>\n\nSo.", "So.", "Hm."),
    ],
)
def test_a_later_thought_is_reasoning(turn, text, content, reasoning):
    assert read_alike(turn, text) == ("stop", [], content, reasoning)


@pytest.mark.parametrize(
    "text",
    [" Use <think> and </think>.", "As in <think>this</think>.", "```\n<think>\na\n</think>\n```"],
)
def test_an_answer_may_talk_about_the_tags(text):
    assert read_alike(TAGS, text) == ("stop", [], text, "")


def test_a_model_that_does_not_think_keeps_its_text():
    assert read_alike(turn_of("hermes", None, None), "<think>a</think>").text == "<think>a</think>"


def test_a_later_thought_is_counted_and_holds_no_stop_string():
    answer = fold(GEMMA, ["<|channel>", "thought", "x", "y", "<channel|>", "axb"], stop="x")
    assert (answer.text, answer.reasoning, answer.reasoning_tokens) == ("a", "xy", 2)


def test_a_call_in_a_later_thought_is_made_only_if_the_thought_stays_open():
    call = f"<|tool_call>call:write{{title:{Q}a{Q}}}<tool_call|>"
    turn, text = turn_of("gemma4", "after"), f"{call}<|channel>thought\nAgain.{call}"
    made = ("write", '{"title": "a"}')
    assert read_alike(turn, text) == ("tool_calls", [made, made], "", "Again.")
    assert read_alike(turn, f"{text}<channel|>") == ("tool_calls", [made], "", f"Again.{call}")


def test_granites_answer_loses_the_tags_around_it():
    turn = TAGS._replace(thinking="before", thinking_format="granite")
    assert read_alike(turn, "<think>Hm.</think><response>So.</response>")[2:] == ("So.", "Hm.")
