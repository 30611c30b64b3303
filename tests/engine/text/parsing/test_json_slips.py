"""Calls in the JSON formats, as models really write them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.text.parsing.reading import assert_writes, fold, read, read_alike, turn_of

CALLS = {
    "hermes": '<tool_call>\n{"name": "write", "arguments": %s}\n</tool_call>',
    "llama3": '{"name": "write", "parameters": %s}',
    "mistral": '[TOOL_CALLS][{"name": "write", "arguments": %s}]',
    "mistral_args": "[TOOL_CALLS]write[ARGS]%s",
    "granite": '<|tool_call|>[{"name": "write", "arguments": %s}]',
    "phi4": '<|tool_call|>[{"name": "write", "arguments": %s}]<|/tool_call|>',
}
HERMES = turn_of("hermes")
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.sampled_from([*"\"'\\/,:{}[]()<é \n", "😀"]))
    | st.just("</tool_call><tool_call>"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(st.sampled_from(["title", "tags", "", '"', "a b"]), VALUES, max_size=3)


@pytest.mark.parametrize("form", CALLS)
@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{'title': 'a}b', 'draft': True}", {"title": "a}b", "draft": True}),
        ("{'tags': (None,)}", {"tags": [None]}),
        ('{title: "a" pages: 3,}', {"title": "a", "pages": 3}),
        ('{"body": "one\n\ttwo \\d"}', {"body": "one\n\ttwo \\d"}),
        ('{"body": "say("a", "b")", "pages": 3}', {"body": 'say("a", "b")', "pages": 3}),
        ('{"body": "a 5" pipe", "pages": 3}', {"body": 'a 5" pipe', "pages": 3}),
        ('{"body": """a "b"\nc"""}', {"body": 'a "b"\nc'}),
        ('{"pages": NaN, "title": Tides}', {"pages": "NaN", "title": "Tides"}),
        ('{"pages": 3, // or more\n "tags": [1, 2}}', {"pages": 3, "tags": [1, 2]}),
    ],
)  # fmt: skip
def test_arguments_that_are_roughly_json_become_json(form, written, arguments):
    assert_writes(turn_of(form), CALLS[form] % written, arguments)


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "write", "arguments": {"pages": 3}\n</tool_call>',
        '{"name": "write", "arguments": {"pages": 3\n</tool_call>',
        '{"name": "write", "arguments": {"pages": 3}}}\n</tool_call>\n</tool_call>',
        '{"name": "write", "arguments": "{\'pages\': 3}"}</tool_call>',
        '{"name": "write", "arguments": {"pages": 3}, "id": "a1b2c3d4e"}</tool_call>',
        '{"name": "write", "args": {"pages": 3}}</tool_call>',
        '{"name": "write", "pages": 3}</tool_call>',
        "{'name': 'write', 'arguments': {'pages': 3}}</tool_call>",
    ],
)
def test_a_slip_in_the_calls_object_loses_neither_it_nor_the_next(written):
    answer = read_alike(HERMES, f"<tool_call>{written}\n" + CALLS["hermes"] % "{}")
    assert answer.parsed_calls == [("write", {"pages": 3}), ("write", {})]
    assert (answer.finish_reason, answer.text) == ("tool_calls", "")


def test_what_stands_beside_the_arguments_is_not_swallowed():
    text = '<tool_call>{"name": "write", "arguments": {}, "pages": 3}'
    assert_writes(HERMES, text, {}, ', "pages": 3}')


def test_a_turn_that_ends_inside_a_string_was_cut_off():
    answer = read_alike(HERMES, '<tool_call>{"name": "write", "arguments": {"title": "Ti')
    assert answer[:2] == ("length", [("write", '{"title": "Ti')])


def test_the_only_call_ends_the_answer_just_where_its_brackets_close():
    call = '<tool_call>{"name": "write", "arguments": {\'pages\': 3}}'
    answer = fold(turn_of("hermes", parallel=False), list(f"{call}</tool_call>"))
    assert (len(answer.token_ids), answer.finish_reason) == (len(call), "tool_calls")


@given(st.sampled_from([*CALLS]), OBJECTS, st.sampled_from([None, 0, 70]), st.booleans(), st.data())
def test_valid_json_is_passed_on_as_it_was_written_even_if_it_is_cut_off(
    form, value, indent, ascii_only, data
):
    written = json.dumps(value, indent=indent, ensure_ascii=ascii_only)
    text = CALLS[form] % written
    assert read(turn_of(form), list(text))[:3] == ("tool_calls", [("write", written)], "")
    kept = written[: data.draw(st.integers(1, len(written)))]
    answer = read(turn_of(form), [CALLS[form].partition("%s")[0], *kept], cut_off=True)
    assert answer[:3] == ("length", [("write", kept)], "")
