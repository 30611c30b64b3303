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
from dovetail_engine.text.formats.registry import THINKING_FORMATS, detect_tool_format
from dovetail_engine.text.vocabulary import Vocabulary

ASK = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return Checkpoint(str(smollm2)).tokenizer


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<tool_call> ipython", "hermes"),
        ("[TOOL_CALLS]{{ name }}[ARGS]", "mistral_args"),
        ("[TOOL_CALLS] [", "mistral"),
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


class Brackets(ThinkingFormat):
    name, opener, closer = "brackets", "((", "))"


def test_a_new_thinking_format_reaches_the_parser_and_the_rules(tokenizer, monkeypatch):
    monkeypatch.setitem(THINKING_FORMATS, Brackets.name, Brackets())
    source = "{{ messages[0].content }}{% if add_generation_prompt %}(({% endif %}"
    params = SamplingParams(thinking_token_budget=3)
    prompt, turn = ChatTemplate(tokenizer, source).prompt(Chat([ASK], {}), params, 999)
    assert json.loads(json.dumps(turn)) == ["inside", None, "brackets"]

    vocabulary = Vocabulary(256, frozenset(), lambda token: bytes([token]))
    request = Request("id", 0, prompt, replace(params, repetition_penalty=1), 0, turn)
    state = RuleFactory(vocabulary, EngineOptions()).create(request, 100)
    written = b""
    for _ in range(8):
        metadata = SamplingMetadata(1.0, 1.0, 0.0, 0, 0, 0)
        for rule in state.rules:
            rule.edit(metadata)
        token = metadata.forced or ord("z")
        written += bytes([token])
        state.parser.feed(token, may_stop=True)
        for rule in state.rules:
            rule.observe(TokenEvent(token))
    assert written == b"zzz\n))zz"
    assert state.parser.take() == ("zz", "zzz", ())
