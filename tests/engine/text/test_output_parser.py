"""Thought, stop strings and calls, read together: how tokens split a text changes nothing."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dovetail_engine.protocol.constraints import Tool, ToolUse, Turn
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.formats.registry import THINKING_FORMATS, TOOL_FORMATS
from dovetail_engine.text.output_parser import OutputParser
from dovetail_engine.text.vocabulary import Vocabulary

CALL = '{"name": "f", "arguments": {"a": "é}"}}'
THOUGHT_PARTS = ["<think>", "</think>", "</th", "ink>", "<", "\n", "\n\n", " ", "a", "é"]
CALL_PARTS = [f"<tool_call>{CALL}</tool_call>", f"[TOOL_CALLS][{CALL}]", "[TOOL_CALLS]f[ARGS]{}"]
CALL_PARTS += [CALL, CALL[:30], "<tool_call>", "</tool_call>", "[TOOL_CALLS]", *'{}";']
PHASES = st.sampled_from(["before", "inside", "after"])


def texts(parts):
    return st.lists(st.sampled_from(parts), max_size=12).map("".join)


def splits(whole):
    """At random places, and at every place."""

    def cut(places):
        ends = [0, *sorted(places), len(whole)]
        return [whole[ends[i] : ends[i + 1]] for i in range(len(places) + 1)]

    return (st.sets(st.integers(0, len(whole))) | st.just(range(1, len(whole)))).map(cut)


def split_thought(phase, pieces):
    thought = THINKING_FORMATS["think_tags"].parser(phase)
    reasoning, answer = zip(*map(thought.feed, pieces), thought.flush(), strict=True)
    return "".join(reasoning), "".join(answer)


@settings(max_examples=400)
@given(PHASES, texts(THOUGHT_PARTS), st.data())
def test_a_thought_is_what_string_methods_find_in_the_whole_text(phase, text, data):
    if phase == "inside" or (phase == "before" and text.lstrip().startswith("<think>")):
        inside = text if phase == "inside" else text.lstrip().removeprefix("<think>")
        reasoning, _, answer = inside.partition("</think>")
        expected = reasoning.strip("\n"), answer.lstrip()
    else:
        expected = "", text
    assert split_thought(phase, [text]) == expected
    assert split_thought(phase, data.draw(splits(text))) == expected


def read(turn, stop, pieces):
    """As a sequence does, with each piece for a token."""
    request = Request("id", 0, [0], SamplingParams(stop=stop), 0, turn)
    parser = OutputParser(
        request, Vocabulary(len(pieces), frozenset(), pieces.__getitem__), exact=False
    )
    for token in range(len(pieces)):
        if not parser.stops.matched:
            parser.feed(token, may_stop=True)
    parser.finish("stop")
    (text, reasoning, deltas), calls = parser.take(), {}
    assert parser.take() == ("", "", ())
    for delta in deltas:
        calls.setdefault(delta.call, [delta.id, delta.name, ""])[2] += delta.arguments
    return reasoning, text, calls, parser.stops.matched


@settings(max_examples=400)
@given(
    PHASES,
    st.sampled_from(list(TOOL_FORMATS)),
    st.booleans(),
    st.lists(st.sampled_from(["a\n", "é}", "</", "aa", " <"]), max_size=2),
    texts(THOUGHT_PARTS + CALL_PARTS).map(str.encode),
    st.data(),
)
def test_split_and_whole_agree_even_inside_a_character(phase, form, parallel, stop, text, data):
    turn = Turn(phase, ToolUse(form, (Tool("f", "{}", False, ""),), "auto", parallel))
    assert read(turn, stop, data.draw(splits(text))) == read(turn, stop, [text])
