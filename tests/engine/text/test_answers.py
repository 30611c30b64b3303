"""How a sequence reads what a model writes: stray calls, special tokens and long held text."""

import sys
import tracemalloc

import pytest

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.constraints import Tool, ToolUse, Turn
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.results import CompletionOutput, RequestOutput, fold_output
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.text.vocabulary import Vocabulary

END, START = "<|end|>", "<|start|>"
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call>"
MADE = [("f", '{"a": "b"}')]


def turn_of(phase, form="hermes", thinking="think_tags"):
    tool = Tool("f", '{"properties": {"a": {"type": "string"}}}', False, "")
    return Turn(phase, ToolUse(form, (tool,), "auto", True), thinking)


def sequence_of(pieces, turn, max_tokens, **fields):
    """Each piece is a token, and the two special ones add no text."""
    spelled = [piece.encode() for piece in pieces]
    shown = [b"" if piece in (END, START) else piece.encode() for piece in pieces]
    ends = frozenset(token for token, piece in enumerate(pieces) if piece == END)
    vocabulary = Vocabulary(len(pieces), ends, shown.__getitem__, spelling_of=spelled.__getitem__)
    params = SamplingParams(max_tokens=max_tokens, repetition_penalty=1, **fields)
    factory = RuleFactory(vocabulary, EngineOptions())
    return Sequence(Request("id", 0, [0], params, 0, turn), factory, 10**6)


def answer(pieces, turn=None, **fields):
    result = RequestOutput(None, [], 0, [CompletionOutput(0)])
    sequence = sequence_of(pieces, turn, len(pieces), **fields)
    for output in sequence.answer.fold(map(TokenEvent, range(len(pieces)))):
        fold_output(result, output)
    return result.outputs[0]


def assert_read_at_every_split(text, ending, turn, expected):
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        read = answer([*pieces, *ending], turn)
        calls = [(call.name, call.arguments) for call in read.tool_calls]
        assert (read.reasoning, read.text, calls, read.finish_reason) == expected


@pytest.mark.parametrize(
    ("turn", "text", "reasoning", "calls"),
    [
        (turn_of("inside"), f"Hm <b>.\n{CALL}\n{CALL}\n", "Hm <b>.", MADE * 2),
        (turn_of("before"), f"<think>\nHm.\n{CALL} So.", "Hm. So.", MADE),
        (turn_of("inside", "xml"), f"A <tool_call> tag.\n{XML_CALL}", "A <tool_call> tag.", MADE),
        (
            turn_of("before", "mistral_args", "think_brackets"),
            '[THINK]Hm.[TOOL_CALLS]f[ARGS]{"a": "b"}',
            "Hm.",
            MADE,
        ),
    ],
)
def test_a_call_in_an_unclosed_thought_is_a_call(turn, text, reasoning, calls):
    assert_read_at_every_split(text, [END], turn, (reasoning, "", calls, "tool_calls"))


def test_a_call_stays_reasoning_if_the_thought_closes_or_is_cut_off_or_the_call_is_broken():
    draft, turn = f"Say\n{CALL}\nor not.", turn_of("inside")
    assert_read_at_every_split(f"{draft}\n</think>No.", [END], turn, (draft, "No.", [], "stop"))
    assert_read_at_every_split(
        f"{draft}</think>{CALL}", [END], turn, (draft, "", MADE, "tool_calls")
    )
    assert_read_at_every_split(draft, [], turn, (draft, "", [], "length"))
    assert_read_at_every_split(CALL[:43], [END], turn, (CALL[:43], "", [], "stop"))


def test_a_thought_in_brackets_is_split_from_the_answer():
    turn = turn_of("before", "mistral", "think_brackets")
    assert_read_at_every_split("[THINK]a[1][/THINK]b", [END], turn, ("a[1]", "b", [], "stop"))
    assert_read_at_every_split("[1] [THINK]", [END], turn, ("", "[1] [THINK]", [], "stop"))


@pytest.mark.parametrize("turn", [None, turn_of("before")])
@pytest.mark.parametrize(
    ("pieces", "stop", "text", "reason"),
    [
        (["a", START, "b"], [START], "a", START),
        ([" ", START, "b"], [START], " ", START),
        (["a<", END], [END], "a<", END),
        (["a\n", START, "us", "er:"], [f"\n{START}user"], "a", f"\n{START}user"),
        (["a\n", START, "us", "age"], [f"\n{START}user"], "a\nusage", None),
        (["a", START, "b", END], ["<|", "|>", "start", "end|>x"], "ab", None),
        (["xa", START, "b"], ["ab"], "x", "ab"),
    ],
)
def test_a_stop_string_sees_a_special_token_that_it_spells_in_full(
    turn, pieces, stop, text, reason
):
    read = answer(pieces, turn, stop=stop)
    assert (read.text, read.stop_reason) == (text, reason)
    assert read.finish_reason == ("stop" if reason or END in pieces else "length")


def test_a_special_token_does_not_stop_an_answer_below_min_tokens():
    read = answer([START, "a", START, "b"], stop=START, min_tokens=2)
    assert (read.text, read.stop_reason) == ("a", START)


@pytest.mark.parametrize(
    ("turn", "start", "piece"),
    [
        (None, "", "a"),
        (turn_of("before"), "", " "),
        (turn_of("inside"), "x", "\n"),
        (turn_of("inside"), CALL, "x"),
        (turn_of("after"), "x", " "),
        (turn_of("after"), CALL[:-12], " "),
        (turn_of("after"), '<tool_call>{"x": 1', "{}"),
        (turn_of("after", "mistral_args"), "[TOOL_CALLS]f", " "),
        (turn_of("after", "xml"), "<tool_call><function=f><parameter=b>", "1"),
    ],
)
def test_a_token_costs_the_same_however_much_text_is_held_back(turn, start, piece):
    """Work on the held text would show as a copy of it, or as more calls."""
    sequence = sequence_of([start, piece * 20_000, piece], turn, 99, stop="a" * 10**6 + "b")
    sequence.answer.fold(map(TokenEvent, [0, 1, 2]))
    calls, peaks = [], []
    tracemalloc.start()
    for _ in range(5):  # A list grows now and then, so the cheapest token counts.
        calls.append(0)
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        sys.setprofile(lambda *_: calls.append(calls.pop() + 1))
        sequence.answer.advance(TokenEvent(2))
        sys.setprofile(None)
        peaks.append(tracemalloc.get_traced_memory()[1] - before)
    tracemalloc.stop()
    assert max(calls) < 500
    assert min(peaks) < 10_000
