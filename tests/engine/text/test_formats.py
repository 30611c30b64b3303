"""Formats are detected from the template, and a new one needs only its class and the registry."""

import json
from dataclasses import replace

import pytest

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.text.chat import Chat, ChatTemplate
from dovetail_engine.text.formats.base import ThinkingFormat
from dovetail_engine.text.formats.registry import (
    THINKING_FORMATS,
    detect_thinking_format,
    detect_tool_format,
)
from dovetail_engine.text.vocabulary import Vocabulary

ASK = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return Checkpoint(str(smollm2)).tokenizer


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<tool_call> ipython", "hermes"),
        ("<tool_call><function=f><parameter=p>", "xml"),
        ("[TOOL_CALLS]{{ name }}[ARGS]", "mistral_args"),
        ("[TOOL_CALLS] [", "mistral"),
        ("<|start_of_role|> <|tool_call|>", "granite"),
        ("<|start_header_id|>ipython", "llama3"),
        ("{{ messages }}", "hermes"),
    ],
)
def test_the_tool_format_is_detected_from_the_template(template, name):
    assert detect_tool_format(template) == name


@pytest.mark.parametrize("sign", ["[TOOL_CALLS]", "[TOOL_CALLS][ARGS]"])
def test_a_mistral_template_gets_matching_ids_of_nine_characters(tokenizer, sign):
    source = "{# " + sign + " #}{{ messages | tojson }}"
    call = {"id": "call_with_a_long_id", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "b"}
    chat = [ASK, {"role": "assistant", "tool_calls": [call]}, result]
    ids, _ = ChatTemplate(tokenizer, source).encode(chat, {}, 999)
    _, called, answered = json.loads(tokenizer.wrapped.decode(ids))
    short = called["tool_calls"][0]["id"]
    assert (len(short), short.isalnum(), answered["tool_call_id"]) == (9, True, short)


class Parentheses(ThinkingFormat):
    name, opener, closer = "parentheses", "((", "))"


def test_the_template_outranks_the_tokenizer_in_naming_the_thinking_format():
    assert detect_thinking_format("[THINK]", {"<think>"}) == "think_brackets"
    assert detect_thinking_format("", {"[THINK]"}) == "think_brackets"
    assert detect_thinking_format("<think>", {"[THINK]"}) == "think_tags"
    assert detect_thinking_format("", {"<s>"}) is None


@pytest.mark.parametrize("form", [Parentheses(), THINKING_FORMATS["think_brackets"]])
def test_a_thinking_format_reaches_the_parser_and_the_rules(tokenizer, monkeypatch, form):
    monkeypatch.setitem(THINKING_FORMATS, form.name, form)
    source = "{{ messages[0].content }}{% if add_generation_prompt %}" + form.opener + "{% endif %}"
    params = SamplingParams(thinking_token_budget=3)
    prompt, turn = ChatTemplate(tokenizer, source).prompt(Chat([ASK], {}), params, 999)
    assert json.loads(json.dumps(turn)) == ["inside", None, form.name, False]

    vocabulary = Vocabulary(256, frozenset(), lambda token: bytes([token]))
    request = Request("id", 0, prompt, replace(params, repetition_penalty=1), 0, turn)
    state = RuleFactory(vocabulary, EngineOptions()).create(request, 100)
    written = b""
    for _ in range(6 + len(form.closer)):
        metadata = SamplingMetadata(1.0, 1.0, 0.0, 0, 0, 0)
        for rule in state.rules:
            rule.edit(metadata)
        token = metadata.forced or ord("z")
        written += bytes([token])
        state.parser.feed(token, may_stop=True)
        for rule in state.rules:
            rule.observe(TokenEvent(token))
    assert written == f"zzz\n{form.closer}zz".encode()
    assert state.parser.take() == ("zz", "zzz", ())
