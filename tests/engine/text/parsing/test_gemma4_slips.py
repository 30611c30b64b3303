"""Calls as Gemma 4 really writes them. In these texts, `§` stands for its quote marker."""

import pytest

from tests.engine.text.parsing.reading import Q, assert_writes, read_alike, turn_of

TURN = turn_of("gemma4", "after")
BOTH = {"title": "Tides", "pages": 3}


def call(body):
    return f"<|tool_call>call:{body}<tool_call|>".replace("§", Q)


@pytest.mark.parametrize(
    "arguments",
    [
        "{title:Tides§,pages:3}",
        "{title:§Tides,pages:3}",
        "{pages:3,title:§Tides}",
        "{title:Tides,pages:3}",
        '{title:§Tides",pages:3}',
        '{pages:3,title:§Tides"}',
        "{title:§Tides§§,pages:3}",
        "{title:§Tides§pages:3}",
        "{title:§Tides§\n  pages: 3\n}",
        "{pages:3title:§Tides§}",
        "{pages:3 title:§Tides§}",
        "{,pages:3,,title:§Tides§,}",
        "{title:'Tides',pages:3}",
        "{title:'Tides'§,pages:3}",
        '{title:"Tides§,pages:3}',
        '{"title": "Tides", §pages§:3}',
        "{title§Tides§,pages=3}",
        "{title§:§Tides§,pages:3}",
        "(title=§Tides§, pages=3)",
        "(pages=3, title='Tides')",
        '({"title": "Tides", "pages": 3})',
        "{{title:§Tides§,pages:3}}",
        "{title:§Tides§},pages:3}",
        "{title:§Tides§,pages:3",
        "{title:§Tides§,pages:3)",
        "{title:§Tides§,pages:3}]}",
    ],
)
def test_a_slip_in_the_arguments_changes_none_of_them(arguments):
    assert_writes(TURN, "On it.\n" + call(f"write{arguments}"), BOTH, "On it.")


@pytest.mark.parametrize(
    "written",
    [
        "<|tool_call>:write%s<tool_call|>",
        "<|tool_call>write%s<tool_call|>",
        "<|tool_call> call: write %s\n<tool_call|><tool_call|>",
        "<|tool_call>call:default_api:write%s",
        "<|tool_call>call:write:%s<tool_call|>",
        "<|tool_call><|tool_call>call:write%s<tool_call|>",
        "call:write%s<tool_call|>",
        '<|tool_call>{"name": "write", "arguments": %s}<tool_call|>',
    ],
)
def test_a_slip_around_the_arguments_changes_none_of_them(written):
    assert_writes(TURN, written % f"{{title:{Q}Tides{Q},pages:3}}", BOTH)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("§say(§a§, §b§)§", 'say("a", "b")'),
        ("§§quoted§ at the start§", '"quoted" at the start'),
        ("§{§a§: §b§}§", '{"a": "b"}'),
        ("§see §http://a.b§§", 'see "http://a.b"'),
        ("§a 5§ pipe§", 'a 5" pipe'),
        ("§a \\n, b:1} <tool_call|> c§", "a \\n, b:1} <tool_call|> c"),
        ("§ends with,pages:§", "ends with,pages:"),
        ("§<|channel>thought§", "<|channel>thought"),
        ("Oban, Mull (by ferry): 12:30§", "Oban, Mull (by ferry): 12:30"),
        ("12, High Street§", "12, High Street"),
        ("01234", "01234"),
        ("1234", "1234"),
        ("'it's\\n\\'so\\''", "it's\n'so'"),
    ],
)
def test_a_string_keeps_all_of_its_text(written, value):
    assert_writes(TURN, call(f"write{{body:{written},pages:3}}"), {"body": value, "pages": 3})
    assert_writes(TURN, call(f"write{{pages:3,body:{written}}}"), {"body": value, "pages": 3})


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("[§a§ §b§,c§,'d',]", ["a", "b", "c", "d"]),
        ("[{a:§x§b:None}{a:1}]", [{"a": "x", "b": None}, {"a": 1}]),
        ("[§a§,§b]", ["a", "b"]),
        ("[1,2", [1, 2]),
    ],
)
def test_a_list_keeps_all_of_its_items(written, value):
    assert_writes(TURN, call(f"write{{tags:{written}}}"), {"tags": value})


def test_a_call_that_is_left_open_does_not_swallow_the_next():
    text = (
        call("write{title:§f(x)}") + "<|tool_call>call:write{pages:3<tool_call|>," + call("clock")
    )
    expected = [("write", {"title": "f(x)"}), ("write", {"pages": 3}), ("clock", {})]
    assert read_alike(TURN, text).parsed_calls == expected


@pytest.mark.parametrize("text", ["write{title:§Tid", "write{title:", "write{tags:[1,2"])
def test_a_turn_that_ends_inside_a_value_was_cut_off(text):
    answer = read_alike(TURN, call(text).removesuffix("<tool_call|>"))
    assert (answer.finish_reason, answer.text) == ("length", "")


@pytest.mark.parametrize("choice", ["auto", "none", None])
def test_what_is_no_call_keeps_its_text_and_loses_its_markers(choice):
    answer = read_alike(turn_of("gemma4", choice=choice), call(" no §such§ thing"))
    assert answer[:3] == ("stop", [], "call: no such thing")


def test_special_tokens_stay_if_the_request_asks_for_them():
    assert read_alike(TURN, f"a{Q}b", skip_special_tokens=False).text == f"a{Q}b"
