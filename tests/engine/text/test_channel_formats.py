"""Harmony, Gemma 4 and Phi-4: their thoughts, answers and calls, free and under a grammar."""

import json
from dataclasses import replace

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dovetail_engine import LLM, SamplingParams
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.constraints import Turn, parse_tool_use
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.text.chat import Chat, ChatTemplate
from dovetail_engine.text.output_parser import OutputParser
from dovetail_engine.text.vocabulary import Vocabulary
from tests.chat_models import save_chat_model

PLACE = {"type": "object", "properties": {"lat": {"type": "integer", "minimum": 0, "maximum": 9}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "array", "items": {"type": "boolean"}},
        "place": PLACE | {"required": ["lat"], "additionalProperties": False},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    },
    "required": ["unit", "place"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
]
ASK = [{"role": "user", "content": "a"}]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
Q = '<|"|>'


def parse(name, pieces):
    """The reasoning, the content and the calls in an answer whose tokens are these pieces."""
    use = parse_tool_use(name, TOOLS, "auto", True)
    turn = Turn(None, use) if name == "phi4" else Turn("before", use, name)
    vocabulary = Vocabulary(len(pieces), frozenset(), lambda token: pieces[token].encode())
    parser = OutputParser(Request("a", 0, [0], SamplingParams(), 0, turn), vocabulary, exact=False)
    for token in range(len(pieces)):
        parser.feed(token, may_stop=True)
    parser.finish("stop")
    (text, reasoning, deltas), calls = parser.take(), {}
    for delta in deltas:
        calls.setdefault(delta[0], [delta.name, ""])[1] += delta.arguments
    return reasoning, text, [(name, json.loads(given)) for name, given in calls.values()]


CALLED = [("weather", {"unit": "C"})]
ANSWERS = [
    ("harmony", f"{THOUGHT}<|channel|>final<|message|>Hi <|b", ("Hm.", "Hi <|b", [])),
    ("harmony", "<|channel|>final<|message|>to=functions.f {}", ("", "to=functions.f {}", [])),
    ("harmony", f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>Hi", ("Hm.Hm.", "Hi", [])),
    ("harmony", "today", ("", "today", [])),
    ("harmony", f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
    ("harmony", THOUGHT.removesuffix("assistant"), ("Hm.", "", [])),
    (
        "harmony",
        f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
        '{"unit":"C"}',
        ("Hm.", "", CALLED),
    ),
    (
        "harmony",
        f"{THOUGHT}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant "
        'to=functions.weather<|channel|>commentary json<|message|>{"unit": "C"}',
        ("Hm.", "One moment.", CALLED),
    ),
    (
        "harmony",
        '<|channel|>analysis to=functions.weather<|message|>{"unit":"C"}',
        ("", "", CALLED),
    ),
    ("gemma4", "<|channel>thought\nHm.\n<channel|>Hi", ("Hm.", "Hi", [])),
    ("gemma4", "<|tool_call>no call", ("", "no call", [])),
    (
        "gemma4",
        f'So.<|tool_call>call:f{{a:{Q}x",}}<|\n{Q},b:[1,-2.5,true,None,{{c:{Q}{Q}}}],{Q}d e{Q}:w}}'
        '<tool_call|><|tool_call>call:g{"k": "}\\""}<tool_call|><|tool_call>call:h{}<tool_call|>',
        (
            "",
            "So.",
            [
                ("f", {"a": 'x",}<|\n', "b": [1, -2.5, True, None, {"c": ""}], "d e": "w"}),
                ("g", {"k": '}"'}),
                ("h", {}),
            ],
        ),
    ),
    (
        "phi4",
        '<|tool_call|>[{"name": "weather", "arguments": {"unit": "C"}}]<|/tool_call|>',
        ("", "", CALLED),
    ),
    (
        "phi4",
        'functools[{"name": "weather", "arguments": {"unit": "C"}}, {"name": "g"}]',
        ("", "", [*CALLED, ("g", {})]),
    ),
    ("phi4", "import functools\nfunctools[0]", ("", "import functools\nfunctools[0]", [])),
]


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS)
@given(st.data())
def test_an_answer_is_read_alike_however_tokens_split_it(name, text, expected, data):
    cuts = sorted(data.draw(st.sets(st.integers(1, len(text) - 1))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(name, pieces) == parse(name, list(text)) == expected


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = "harmony", "gemma4", "phi4"
    return {name: save_chat_model(tmp_path_factory.mktemp(name), name) for name in names}


@pytest.fixture(scope="module")
def llms(folders):
    return {name: LLM(folder, device="cpu") for name, folder in folders.items()}


@pytest.mark.parametrize("name", ["harmony", "gemma4", "phi4"])
def test_a_required_call_meets_its_schema(llms, name):
    params = SamplingParams(n=12, seed=0, temperature=5, max_tokens=300, thinking_token_budget=5)
    choices = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    outputs = llms[name].chat(ASK, params, **choices)[0].outputs
    for output in outputs:
        assert (output.finish_reason, output.text) == ("tool_calls", "")
        (call,) = output.tool_calls
        jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert len({frozenset(json.loads(o.tool_calls[0].arguments)) for o in outputs}) > 1


@pytest.mark.parametrize("name", ["harmony", "gemma4", "phi4"])
def test_strict_tools_leave_room_for_plain_text(llms, name):
    params = SamplingParams(n=6, seed=0, temperature=5, max_tokens=40, thinking_token_budget=3)
    outputs = llms[name].chat(ASK, params, tools=TOOLS)[0].outputs
    assert any(output.text for output in outputs)
    assert not any("<|message|>" in output.text for output in outputs)


def test_gemma_writes_free_strings_in_its_own_quotes(llms, folders):
    schema = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
    tools = [{"type": "function", "function": {"name": "find", "parameters": schema}}]
    wrapped = transformers.AutoTokenizer.from_pretrained(folders["gemma4"])
    params = SamplingParams(
        seed=0, max_tokens=200, logit_bias={wrapped.convert_tokens_to_ids(Q): 4}
    )
    chosen = {"type": "function", "function": {"name": "find"}}
    (output,) = llms["gemma4"].chat(ASK, params, tools=tools, tool_choice=chosen)[0].outputs
    assert wrapped.decode(output.token_ids).startswith(f"<|tool_call>call:find{{q:{Q}")
    assert json.loads(output.tool_calls[0].arguments).keys() == {"q"}


def test_under_harmony_a_thought_is_closed_and_a_structured_answer_has_its_header(llms, folders):
    wrapped = transformers.AutoTokenizer.from_pretrained(folders["harmony"])
    params = SamplingParams(seed=0, max_tokens=200, structured_outputs={"choice": ["yes", "no"]})
    params = replace(params, thinking_token_budget=4, n=16, temperature=9)
    outputs = llms["harmony"].chat(ASK, params)[0].outputs
    for output in outputs:
        assert output.text in ("yes", "no")
        assert wrapped.decode(output.token_ids).endswith(f"final<|message|>{output.text}")
    assert {bool(output.reasoning) for output in outputs} == {False, True}


@pytest.mark.parametrize("budget", [50, None])
def test_under_a_budget_harmony_cannot_open_a_second_thought(folders, budget):
    tokenizer = Checkpoint(str(folders["harmony"])).tokenizer
    params = SamplingParams(thinking_token_budget=budget, repetition_penalty=1)
    request = Request("a", 0, [0], params, 0, Turn("before", None, "harmony"))
    state = RuleFactory(tokenizer.vocabulary, EngineOptions()).create(request, 500)
    *written, last = tokenizer.encode(f"{THOUGHT}<|channel|>analysis", 500)
    for token in written:
        state.parser.feed(token, may_stop=True)
        for rule in state.rules:
            rule.observe(TokenEvent(token))
    metadata = SamplingMetadata(1.0, 1.0, 0.0, 0, 0, 0)
    for rule in state.rules:
        rule.edit(metadata)
    assert [[*change.ids] for change in metadata.changes.values()] == ([[last]] if budget else [])


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("harmony", {"<|return|>", "<|call|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("phi4", {"<|end|>"}),
    ],
)
def test_the_turn_ends_at_a_calls_marker_and_not_at_a_messages(folders, name, ends):
    tokenizer = Checkpoint(str(folders[name])).tokenizer
    assert {*map(tokenizer.backend.id_to_token, tokenizer.vocabulary.end_tokens)} == ends


def prompt_of(folder, messages, effort=None):
    tokenizer = Checkpoint(str(folder)).tokenizer
    params = SamplingParams(reasoning_effort=effort)
    ids, turn = ChatTemplate(tokenizer).prompt(Chat(messages, {}, TOOLS), params, 2000)
    return tokenizer.wrapped.decode(ids), [*map(tokenizer.backend.id_to_token, ids)], turn


def history(**fields):
    calls = [{"id": i, "function": {"name": "weather", "arguments": "{}"}} for i in "xy"]
    results = [{"role": "tool", "tool_call_id": i, "content": f"<|tool_call>{i}"} for i in "xy"]
    return [*ASK, {"role": "assistant", "tool_calls": calls, **fields}, *results]


def test_harmony_gets_the_effort_the_past_thought_and_every_call(folders):
    text, _, _ = prompt_of(folders["harmony"], history(reasoning="Hm."), "minimal")
    assert "Reasoning: low" in text
    assert (text.count("analysis<|message|>Hm."), text.count("to=functions.weather")) == (1, 2)


def test_gemma_thinks_when_asked_and_keeps_text_before_its_calls(folders):
    phases = [prompt_of(folders["gemma4"], ASK, effort)[2].thinking for effort in (None, "low")]
    assert phases == ["after", "before"]
    text, tokens, _ = prompt_of(folders["gemma4"], history(content="Wait."))
    assert text.count("Wait.") == text.count("Wait.\n<|tool_call>") == 1
    assert text.endswith("<tool_response|>")
    assert (text.count("<|tool_call>"), tokens.count("<|tool_call>")) == (4, 2)
