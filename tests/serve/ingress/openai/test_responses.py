"""OpenAI's Responses protocol, through its official client."""

import json
import math

import openai
import pytest

from tests.schemas import WEATHER, Owner
from tests.serve.protocols import (
    FAIL_IN_MID_STREAM,
    call,
    described,
    openai_client,
    same_prompt,
    script,
)

PATH = "/v1/responses"
ASK = {"model": "smol", "input": "What is the capital of France?"}
FUNCTION = {"name": "weather", "description": "Today's", "parameters": WEATHER}
TOOL = {"type": "function", **FUNCTION}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]}


@pytest.fixture(scope="module")
def responses(server):
    return openai_client(server).responses


def test_the_stream_helper_rebuilds_the_whole_answer(responses):
    whole = responses.create(temperature=0, **ASK)
    with responses.stream(temperature=0, **ASK) as stream:
        deltas = [event for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert "Paris" in whole.output_text
    assert whole.output_text == streamed.output_text == deltas[-1].snapshot
    assert (whole.status, whole.usage.total_tokens) == ("completed", streamed.usage.total_tokens)


def test_parse_returns_the_pydantic_model(responses):
    answer = responses.parse(text_format=Owner, extra_body={"seed": 1}, **ASK)
    assert isinstance(answer.output_parsed, Owner)


def test_events_are_numbered_and_items_keep_their_ids(server):
    fields = script(server, "Look" + call("weather", '{"city": "Oslo"}'))
    events = described(server, PATH, tools=[TOOL], stream=True, **ASK | fields)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert [kind for kind in kinds if not kind.endswith("delta")] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    text, called = output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == output
    for event in events[2:-1]:
        assert (event.get("item_id") or event["item"]["id"]) == output[event["output_index"]]["id"]
    joined = [
        "".join(e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"])
        for item in output
    ]
    assert joined == [text["content"][0]["text"], called["arguments"]]
    assert joined == ["Look", '{"city": "Oslo"}']


def test_a_named_function_is_called_within_its_schema(responses):
    choice = {"type": "function", "name": "weather"}
    answer = responses.create(tools=[TOOL], tool_choice=choice, extra_body={"seed": 1}, **ASK)
    (called,) = answer.output
    assert (called.name, called.status) == ("weather", "completed")
    assert isinstance(json.loads(called.arguments)["city"], str)


def test_a_namespaces_function_comes_back_with_its_namespace(server, responses):
    fields = script(server, call("sky.weather", "{}") + call("weather", "{}"))
    output = responses.create(tools=[TOOL, NAMESPACE], extra_body=fields, **ASK).output
    assert [(item.namespace, item.name) for item in output] == [
        ("sky", "weather"),
        (None, "weather"),
    ]


def test_an_answer_cut_off_is_incomplete(responses):
    *_, last = responses.create(max_output_tokens=2, temperature=0, stream=True, **ASK)
    answer = last.response
    assert (last.type, answer.output[0].status) == ("response.incomplete", "incomplete")
    assert (answer.incomplete_details.reason, answer.usage.output_tokens) == (
        "max_output_tokens",
        2,
    )


def test_the_seed_header_gives_the_answer_again(responses):
    options = ASK | {"temperature": 2, "max_output_tokens": 12}
    raw = responses.with_raw_response.create(extra_body={"top_k": 50}, **options)
    again = responses.create(
        extra_body={"top_k": 50, "seed": int(raw.headers["x-seed"])}, **options
    )
    assert again.output_text == raw.parse().output_text


def test_a_large_event_is_spread_over_lines_that_the_client_joins(server, responses):
    body = ASK | {"max_output_tokens": 1, "metadata": dict.fromkeys("abc", "x" * 30_000)}
    assert described(server, PATH, stream=True, **body)[0]["response"]["metadata"].keys() == {
        *"abc"
    }
    assert [*responses.create(stream=True, **body)][-1].response.metadata == body["metadata"]


def test_what_is_echoed_is_always_json(server):
    body = ASK | {"max_output_tokens": 1, "metadata": {"a": math.nan}}
    assert described(server, PATH, **body)["metadata"] == {"a": None}


def test_an_agents_history_is_the_chat_that_it_stands_for(server):
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    called = {"type": "function_call", "name": "weather", "arguments": '{"city": "Oslo"}'}
    result = {"type": "function_call_output", "call_id": "1"}
    body = {
        "instructions": "Be",
        "input": [
            message("developer", "input_text", "brief."),
            {"role": "user", "content": "Weather?"},
            {"type": "reasoning", "id": "rs", "summary": [], "content": None},
            message("assistant", "output_text", "Looking.") | {"id": "m", "phase": "commentary"},
            called | {"call_id": "1"},
            called | {"call_id": "2", "namespace": "sky"},
            result | {"output": "Snow"},
            result | {"output": [{"type": "input_text", "text": "Ice"}]},
        ],
        "tools": [NAMESPACE],
        "reasoning": {"effort": None, "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "previous_response_id": None,
        "store": True,
    }
    calls = [{"function": called | {"name": name}} for name in ("weather", "sky.weather")]
    chat = [
        {"role": "system", "content": "Be\nbrief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "content": "Snow"},
        {"role": "tool", "content": "Ice"},
    ]
    tools = [{"type": "function", "function": FUNCTION | {"name": "sky.weather"}}]
    assert same_prompt(server, PATH, body, messages=chat, tools=tools)


BROKEN = TOOL | {"strict": True, "parameters": {"$ref": "#/no"}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "c"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"input": []}, "input", "at least one"),
        ({"input": " a" * 3000}, "input", "maximum context length is 2048 tokens"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "'item_reference'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "This model reads only text",
        ),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1]", "'web_search'"),
        (
            {"tools": [TOOL, NAMESPACE | {"tools": [BROKEN]}]},
            "tools[1].tools[0].parameters",
            "tools[1].tools[0].parameters cannot be compiled",
        ),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "'allowed_tools'"),
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "JSON schema"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater than 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, fields, param, words):
    error = described(server, PATH, 400, stream=True, **ASK | fields)["error"]
    assert error["param"] == param
    assert words in error["message"]


def test_a_failure_in_mid_stream_is_an_error_event_and_then_a_terminal_one(server, responses):
    *_, error, last = described(server, PATH, stream=True, **ASK | FAIL_IN_MID_STREAM)
    assert (error["code"], last["type"]) == ("generation_failed", "response.failed")
    with pytest.raises(openai.APIError, match="on purpose"):
        list(responses.create(stream=True, extra_body=FAIL_IN_MID_STREAM, **ASK))
