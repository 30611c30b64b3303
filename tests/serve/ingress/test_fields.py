"""Fields and headers that mean the same on every route of the real server."""

import json

import pytest

from dovetail_engine import SamplingParams
from dovetail_engine.text.messages import UNREADABLE_PART_NOTE
from tests.serve.protocols import call, described, openai_client, same_prompt, script

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HELLO = {"role": "user", "content": "Hello"}
BODIES = {
    CHAT: {"messages": [HELLO], "max_tokens": 1},
    TEXT: {"prompt": "Hello", "max_tokens": 1},
    MESSAGES: {"messages": [HELLO], "max_tokens": 1},
    RESPONSES: {"input": "Hello", "max_output_tokens": 1},
}

# Each field with vLLM's default, and a value that would change the answer.
SAMPLING = {
    "best_of": (1, 2),
    "length_penalty": (1.0, 2.0),
    "logprob_token_ids": (None, [1]),
    "prompt_embeds": (None, "AAAA"),
    "repetition_detection": (None, {"min_count": 2}),
    "return_sampling_mask": (False, True),
    "use_beam_search": (False, True),
    "vllm_xargs": (None, {"a": 1}),
}
TEMPLATE = {
    "add_special_tokens": (False, True),
    "chat_template": (None, "{{ messages }}"),
    "documents": (None, [{"text": "a"}]),
}
SCORING = {"prompt_logprobs": (None, 1), "return_tokens_as_token_ids": (False, True)}
PREFILL = {"add_generation_prompt": (True, False), "continue_final_message": (False, True)}


@pytest.mark.parametrize("path", BODIES)
def test_a_field_of_vllms_is_refused_by_name_unless_it_is_neutral(server, path):
    fields = SAMPLING if path == TEXT else SAMPLING | TEMPLATE | ({} if path == CHAT else PREFILL)
    fields = fields if path in (CHAT, TEXT) else fields | SCORING
    described(server, path, **BODIES[path], **{name: pair[0] for name, pair in fields.items()})
    changing = {name: pair[1] for name, pair in fields.items()}
    changing["structured_outputs"] = {"json": {}, "whitespace_pattern": " "}
    for name, value in changing.items():
        message = server.post(path, **BODIES[path], **{name: value}).json()["error"]["message"]
        assert message.startswith(name) and "not supported" in message


@pytest.mark.parametrize("path", BODIES)
def test_a_seed_of_minus_one_is_no_seed(server, path):
    seeds = {server.post(path, **BODIES[path], seed=-1).headers["x-seed"] for _ in range(2)}
    assert len(seeds) == 2 and SamplingParams(seed=-1).seed is None


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_every_route_takes_every_effort(server, effort):
    for path, field in {
        CHAT: {"reasoning_effort": effort},
        RESPONSES: {"reasoning": {"effort": effort}},
        MESSAGES: {"output_config": {"effort": effort}, "thinking": {"type": "adaptive"}},
    }.items():
        assert server.post(path, **BODIES[path], **field).status_code == 200


def test_a_schema_beside_json_object_is_enforced(server):
    schema = {"const": 70}
    for form in ({"schema": schema}, {"json_schema": {"schema": schema}}):
        form = {"type": "json_object", **form}
        answer = described(server, TEXT, prompt="a", response_format=form)
        assert json.loads(answer["choices"][0]["text"]) == 70
    text = {"format": {"type": "json_object", "schema": schema}}
    (message,) = described(server, RESPONSES, input="a", text=text, max_output_tokens=16)["output"]
    assert json.loads(message["content"][0]["text"]) == 70


def test_an_offer_of_http2_is_ignored(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    reply = server.http.post(TEXT, json=BODIES[TEXT], headers=offer)
    assert reply.json()["usage"]["completion_tokens"] == 1


def test_the_chunk_that_finishes_a_completion_holds_no_text(server):
    fields = script(server, "one two", end=False)
    chunks = described(server, TEXT, prompt="a", max_tokens=2, stream=True, **fields)
    choices = [(c["text"], c["finish_reason"]) for chunk in chunks for c in chunk["choices"]]
    assert choices == [("one", None), (" two", None), ("", "length")]


def tool_loop(arguments, result):
    made = {"id": "c1", "function": {"name": "edit", "arguments": arguments}}
    answered = {"role": "tool", "tool_call_id": "c1", "content": result}
    return [HELLO, {"role": "assistant", "tool_calls": [made]}, answered]


def test_an_image_in_a_tools_result_becomes_a_note(server):
    chat = tool_loop({}, f"Look\n{UNREADABLE_PART_NOTE}")
    parts = [{"type": "text", "text": "Look"}, {"type": "image", "source": {}}]
    messages = [
        HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "edit"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": parts}],
        },
    ]
    assert same_prompt(server, MESSAGES, {"messages": messages}, messages=chat)
    parts = [{"type": "input_text", "text": "Look"}, {"type": "input_file", "file_id": "f"}]
    items = [
        HELLO,
        {"type": "function_call", "call_id": "c1", "name": "edit"},
        {"type": "function_call_output", "call_id": "c1", "output": parts},
    ]
    assert same_prompt(server, RESPONSES, {"input": items}, messages=chat)


def test_a_past_call_of_a_custom_tool_is_shown_as_a_function_of_one_string(server):
    items = [
        HELLO,
        {"type": "custom_tool_call", "call_id": "c1", "name": "edit", "input": "+a\n"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done"},
    ]
    chat = tool_loop({"input": "+a\n"}, "Done")
    assert same_prompt(server, RESPONSES, {"input": items}, messages=chat)


def test_a_custom_tool_is_called_with_plain_text(server):
    text, grammar = '+print("é")\n', {"type": "grammar", "syntax": "regex", "definition": ".*"}
    ask = {"input": "Hi", "tools": [{"type": "custom", "name": "edit", "format": grammar}]}
    fields = script(server, call("edit", json.dumps({"input": text}, ensure_ascii=False)))
    events = described(server, RESPONSES, stream=True, **ask, **fields)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [(e["type"], e.get("delta") or e["input"]) for e in events if "item_id" in e] == [
        ("response.custom_tool_call_input.delta", text),
        ("response.custom_tool_call_input.done", text),
    ]
    ask["tool_choice"] = {"type": "custom", "name": "edit"}
    (item,) = openai_client(server).responses.create(model="smol", extra_body=fields, **ask).output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "edit", text)
