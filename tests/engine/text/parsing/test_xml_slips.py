"""Calls in XML, as Qwen's models really write them."""

import pytest

from tests.engine.text.parsing.reading import assert_writes, read_alike, turn_of

TURN = turn_of("xml")
OPEN, CLOSE = "<tool_call>\n<function=write>\n", "</function>\n</tool_call>"
TITLE, PAGES = "<parameter=title>\nTides\n</parameter>\n", "<parameter=pages>\n3\n</parameter>\n"
BOTH = {"title": "Tides", "pages": 3}
CLOCK = "<tool_call>\n<function=clock>\n</function>\n</tool_call>"


def call_with(name, value):
    return f"{OPEN}<parameter={name}>\n{value}\n</parameter>\n{CLOSE}"


SLIPS = {
    "no opener": f"<function=write>\n{TITLE}{PAGES}{CLOSE}",
    "no opener and no closer": f"<function=write>\n{TITLE}{PAGES}</function>",
    "two openers": f"<tool_call>\n{OPEN}{TITLE}{PAGES}{CLOSE}",
    "no end tags": f"{OPEN}{TITLE}{PAGES}",
    "no end of the function": f"{OPEN}{TITLE}{PAGES}</tool_call>",
    "end tags repeated": f"{OPEN}{TITLE}{PAGES}</function>\n</parameter>\n{CLOSE}\n{CLOSE}",
    "end of a value repeated": f"{OPEN}{TITLE}</parameter>\n{PAGES}</parameter>\n{CLOSE}",
    "function ended early": f"{OPEN}{TITLE}</function>\n{PAGES}{CLOSE}",
    "first value open": f"{OPEN}<parameter=title>\nTides\n{PAGES}{CLOSE}",
    "last value open": f"{OPEN}{TITLE}<parameter=pages>\n3\n{CLOSE}",
    "last value open until the closer": f"{OPEN}{PAGES}<parameter=title>\nTides\n</tool_call>",
    "all open on one line": "<function=write><parameter=title>Tides<parameter=pages>3</function>",
    "end tag named for the value": f"{OPEN}<parameter=title>\nTides\n</title>\n{PAGES}{CLOSE}",
    "end tag without its bracket": OPEN + TITLE.replace("r>", "r") + PAGES + CLOSE,
    "a sign for a bracket": f"{OPEN}<parameter=title=Tides</parameter>{PAGES}{CLOSE}",
    "tags named for the values": f"{OPEN}<title>Tides</title>\n<pages>3</pages>\n{CLOSE}",
    "no bracket after a name": f"{OPEN}{TITLE}".replace("e>", "e") + PAGES + CLOSE,
    "names as attributes": '<tool_call><function name="write"><parameter name="title">Tides'
    '</parameter><parameter name="pages">3</parameter></function></tool_call>',
    "a namespace": f"<tool_call>\n<function=functions.write>\n{TITLE}{PAGES}{CLOSE}",
    "a bare name": f"<tool_call>\nwrite\n{TITLE}{PAGES}{CLOSE}",
    "JSON in the tags": f'{OPEN}{{"title": "Tides", "pages": 3}}\n{CLOSE}',
    "JSON for tags": '<tool_call>{"name": "write", "arguments": {"title": "Tides", "pages": 3,}',
    "Python": "<tool_call>{'arguments': {'title': 'Tides', 'pages': 3}, 'name': 'write'}",
}  # fmt: skip


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_the_markup_changes_no_argument(slip):
    assert_writes(TURN, f"On it.\n\n{SLIPS[slip]}".rstrip(), BOTH, "On it.")


@pytest.mark.parametrize(
    "value",
    [
        "It ends at </parameter> here.",
        "It ends at </parameter>",
        "one\n</parameter>\ntwo",
        "Use </parameter> after <parameter=title>, and then </function>.",
        "<parameter=unknown>\nis not ours",
        '<test>\n<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n</test>',
        "<body>\ntext\n</body>",
        "</function>\n</tool_call>\nare the last tags.",
        f"An example:\n{call_with('title', 'x')}\nThat is all.",
        call_with("pages", "1"),
        "<think>\nnot a thought\n</think>",
    ],
)
def test_a_value_may_spell_any_tag(value):
    assert_writes(turn_of("xml", "after"), call_with("body", value), {"body": value})


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("tags", "['sea', \"it's\", None, True]", ["sea", "it's", None, True]),
        ("tags", "('a', (1, 2))", ["a", [1, 2]]),
        ("tags", '["a", "b",]', ["a", "b"]),
        ("tags", '["a</parameter></function>"]', ["a</parameter></function>"]),
        ("tags", "[1] and more", "[1] and more"),
        ("style", "{'bold': False, 'font': {size: 1.}}", {"bold": False, "font": {"size": 1.0}}),
        ("style", '{"note": "two\nlines"}', {"note": "two\nlines"}),
        ("draft", "TRUE", True),
        ("title", "['not', 'a list']", "['not', 'a list']"),
    ],
)
def test_a_value_is_read_as_its_type_in_any_usual_spelling(name, written, value):
    assert_writes(TURN, call_with(name, written), {name: value})


def test_text_between_the_tags_becomes_content():
    assert_writes(TURN, f"{OPEN}{TITLE}And the length:\n{PAGES}{CLOSE}", BOTH, "And the length:")


@pytest.mark.parametrize("first", [f"{TITLE}", f"{TITLE}</function>\n", f"{TITLE[:-13]}{CLOSE}\n"])
@pytest.mark.parametrize("second", [CLOCK, CLOCK.removeprefix("<tool_call>\n")])
def test_a_call_that_is_left_open_does_not_swallow_the_next(first, second):
    answer = read_alike(TURN, f"{OPEN}{first}{second}")
    assert answer.parsed_calls == [("write", {"title": "Tides"}), ("clock", {})]
    assert (answer.finish_reason, answer.text) == ("tool_calls", "")


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=write> to begin, and </function> to end.",
        "<function><parameter>a</parameter></function>",
        f"```xml\n<function=write>\n{TITLE}</function>\n```",
    ],
)
def test_an_answer_may_talk_about_the_tags(text):
    assert read_alike(TURN, text)[:3] == ("stop", [], text)


def test_a_call_without_a_name_leaves_its_text_and_no_markup():
    answer = read_alike(TURN, f"<tool_call>\n<function=>\n{TITLE}{CLOSE}")
    assert (answer.calls, answer.text.split()) == ([], ["Tides"])


@pytest.mark.parametrize("fields", [{}, {"stop": "des"}])
def test_an_answer_that_ends_inside_a_value_was_cut_off(fields):
    answer = read_alike(TURN, f"{OPEN}<parameter=title>\nTides", **fields)
    assert (answer.finish_reason, answer.calls[0][1][:13]) == ("length", '{"title": "Ti')


def test_a_stop_string_at_the_closer_leaves_a_whole_call():
    answer = read_alike(TURN, f"{OPEN}{TITLE}{PAGES}{CLOSE}", stop="</tool_call>")
    assert (answer.finish_reason, answer.parsed_calls) == ("tool_calls", [("write", BOTH)])


def test_a_call_that_is_not_allowed_is_reasoning():
    answer = read_alike(turn_of("xml", choice="none"), f"No.\n<function=write>\n{TITLE}{CLOSE}")
    assert answer == ("stop", [], "No.", 'write({"title": "Tides"})')
