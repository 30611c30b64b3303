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
