"""What decides a template's variables, and whether the prompt ends with the assistant's header."""

import pytest

from dovetail_engine import ModelError
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.text.chat import Chat, ChatTemplate

ASK = {"role": "user", "content": "a"}
SHOWS_VARIABLES = "{# <think> #}{{ messages[0].content }} {{ mood }} {{ enable_thinking }}"


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return Checkpoint(str(smollm2)).tokenizer


def shown(tokenizer, template, chat, **params):
    ids, _ = template.prompt(chat, SamplingParams(**params), 999)
    return tokenizer.backend.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("header", [True, False])
def test_the_header_is_added_as_transformers_adds_it(tokenizer, header):
    expected = tokenizer.wrapped.apply_chat_template(
        [ASK], tokenize=False, add_generation_prompt=header
    )
    chat = Chat([ASK], {}, add_generation_prompt=header)
    assert shown(tokenizer, ChatTemplate(tokenizer), chat) == expected


@pytest.mark.parametrize("begun", ["", "So"])
def test_a_continued_message_keeps_its_header(tokenizer, begun):
    messages = [ASK, {"role": "assistant", "content": begun}]
    chat = Chat(messages, {}, continue_final_message=True, add_generation_prompt=False)
    text = shown(tokenizer, ChatTemplate(tokenizer), chat)
    assert text.endswith(f"a<|im_end|>\n<|im_start|>assistant\n{begun}")


@pytest.mark.parametrize(
    ("own", "effort", "expected"),
    [
        ({}, None, "a calm False"),
        ({"mood": "glad"}, None, "a glad False"),
        ({}, "low", "a calm True"),
        ({"enable_thinking": False}, "low", "a calm False"),
    ],
)
def test_a_request_outranks_the_default_variables(tokenizer, own, effort, expected):
    defaults = {"mood": "calm", "enable_thinking": False}
    template = ChatTemplate(tokenizer, SHOWS_VARIABLES, variables=defaults)
    assert shown(tokenizer, template, Chat([ASK], own), reasoning_effort=effort) == expected


def test_a_default_variable_with_a_reserved_name_is_refused_at_load(tokenizer):
    with pytest.raises(ModelError, match="cannot set messages, tools"):
        ChatTemplate(tokenizer, variables={"tools": [], "messages": [], "mood": 1})


def test_default_variables_enter_the_fingerprint_only_when_set(tokenizer):
    def parts(variables):
        return ChatTemplate(tokenizer, variables=variables).fingerprint_parts()

    assert parts({}).keys() == {"template"}
    assert parts({}) != parts({"a": 1}) != parts({"a": 2})
    assert parts({"a": 1, "b": 2}) == parts({"b": 2, "a": 1})


def off_by_default(condition, check=""):
    header = "{% if " + condition + " %}<think>{% else %}<think></think>{% endif %}"
    return (
        check + "{{ messages[0].content }}{% if add_generation_prompt %}" + header + "{% endif %}"
    )


TWO_LEVELS = (
    "{% if reasoning_effort | default('none') not in ('none', 'high') %}"
    "{{ raise_exception('no such effort') }}{% endif %}"
)


@pytest.mark.parametrize(
    "source",
    [
        off_by_default("enable_thinking"),
        off_by_default("thinking"),
        off_by_default("reasoning_effort == 'high'", TWO_LEVELS),
    ],
)
def test_any_effort_but_none_switches_thinking_on(tokenizer, source):
    template = ChatTemplate(tokenizer, source)

    def phase(effort, **own):
        params = SamplingParams(reasoning_effort=effort)
        return template.prompt(Chat([ASK], own), params, 999)[1].thinking

    assert phase(None) == phase("none") == phase("high", enable_thinking=False) == "after"
    assert {phase(e) for e in ("minimal", "low", "medium", "high", "xhigh", "max")} == {"inside"}
    assert phase(None, enable_thinking=True) == "inside"


def test_gemma_thinks_though_its_template_never_opens_a_thought(tokenizer):
    template = ChatTemplate(tokenizer, "{{ messages[0].content.split('<channel|>')[0] }}")
    assert (template.thinks, template.thinking_format) == (True, "gemma4")


@pytest.mark.parametrize(
    ("sign", "has_part"),
    [("", False), ("<think>", True), ("<tool_call>", True), ("enable_thinking", True)],
)
def test_only_a_template_with_formats_of_its_own_has_their_version(tokenizer, sign, has_part):
    template = ChatTemplate(tokenizer, "{# " + sign + " #}{{ messages[0].content }}")
    assert ("chat_formats" in template.fingerprint_parts()) == has_part
