"""Structured output, tools and thinking, through the official client."""

import json

import pytest

from dovetail_engine.loader.checkpoint import Checkpoint
from tests.schemas import TOOLS, Owner
from tests.serve.protocols import anthropic_client, call, described, openai_client, script
from tests.serve.running import dovetail_serve

ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]


def test_parse_returns_the_pydantic_model(client):
    answer = client.chat.completions.parse(
        model="smol", messages=ASK, response_format=Owner, seed=1
    )
    assert isinstance(answer.choices[0].message.parsed, Owner)


def test_a_streamed_call_equals_the_whole_one_and_opens_with_its_name(client):
    ask = {"model": "smol", "messages": ASK, "tools": TOOLS[:1], "seed": 1}
    ask |= {"tool_choice": "required", "parallel_tool_calls": False}
    whole = client.chat.completions.create(**ask).choices[0]
    chunks = list(client.chat.completions.create(stream=True, **ask))
    first, *rest = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [])
    (call,) = whole.message.tool_calls
    assert (first.index, first.type, first.function.name) == (0, "function", "weather")
    assert first.id and not any(delta.id for delta in rest)
    assert "".join(delta.function.arguments for delta in (first, *rest)) == call.function.arguments
    assert (whole.message.content, whole.finish_reason) == (None, "tool_calls")
    assert client.chat.completions.create(max_tokens=18, **ask).choices[0].finish_reason == "length"
    assert client.chat.completions.create(**ask).usage.prompt_tokens_details.cached_tokens > 100


def test_adaptive_rows_give_the_same_tokens_inline_and_in_the_pool(server):
    body = {"prompt": "Once upon a time", "seed": 1, "adaptive_sampling": True, "min_tokens": 16}
    pooled = server.metric("sampled_rows_total", path="pool")
    alone, together = (server.stream(n=n, **body)[0] for n in (1, 3))
    assert alone[0] == together[0]
    assert server.metric("sampled_rows_total", path="pool") > pooled


@pytest.fixture(scope="module")
def thinking_server(tmp_path_factory):
    model = ["HuggingFaceTB/SmolLM3-3B", "--served-model-name", "m", "--max-model-len", 2048]
    with dovetail_serve(tmp_path_factory.mktemp("thinker"), *model) as server:
        yield server


@pytest.fixture
def thinker(thinking_server):
    return thinking_server.client.chat.completions


def question(mode):
    system = {"role": "system", "content": f"Be brief. {mode}"}
    return {"model": "m", "messages": [system, {"role": "user", "content": "What is 6 times 7?"}]}


@pytest.mark.slow
def test_thinking_off(thinker):
    answer = thinker.create(**question(""), reasoning_effort="none", temperature=0, max_tokens=20)
    assert "42" in answer.choices[0].message.content
    assert answer.usage.completion_tokens_details.reasoning_tokens == 0


@pytest.mark.slow
def test_thinking_on_stays_reasoning_when_cut_off(thinker):
    chunks = thinker.create(**question("/think"), temperature=0, max_tokens=10, stream=True)
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    assert len("".join(delta.get("reasoning_content", "") for delta in deltas)) > 10
    assert not any(delta["content"] for delta in deltas)


@pytest.mark.slow
def test_a_budget_and_then_a_schema(thinker):
    schema = {"type": "object", "properties": {"product": {"type": "integer"}}}
    schema |= {"required": ["product"], "additionalProperties": False}
    answer = thinker.create(
        **question("/think"),
        temperature=0,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        extra_body={"thinking_token_budget": 24},
    )
    choice = answer.choices[0]
    assert json.loads(choice.message.content) == {"product": 42}
    assert (bool(choice.message.reasoning), choice.thinking_closed_by) == (True, "budget")
    assert 18 <= answer.usage.completion_tokens_details.reasoning_tokens <= 24


@pytest.mark.slow
def test_a_budget_on_the_messages_route(thinking_server):
    with anthropic_client(thinking_server).messages.stream(
        **question(""),
        max_tokens=44,
        thinking={"type": "enabled", "budget_tokens": 16},
        extra_body={"temperature": 0},
    ) as stream:
        message = stream.get_final_message()
    thought, answer = message.content
    assert thought.thinking and "42" in answer.text
    assert 12 <= message.usage.output_tokens_details.thinking_tokens <= 16


@pytest.mark.slow
def test_a_budget_on_the_responses_route(thinking_server):
    answer = openai_client(thinking_server).responses.create(
        model="m",
        input=question("")["messages"],
        max_output_tokens=44,
        temperature=0,
        extra_body={"thinking_token_budget": 16},
    )
    assert answer.output[0].type == "reasoning" and "42" in answer.output_text
    assert 12 <= answer.usage.output_tokens_details.reasoning_tokens <= 16


@pytest.mark.slow
def test_a_tool_loop_of_two_turns(thinker):
    ask = {"model": "m", "tools": TOOLS[:1], "temperature": 0, "reasoning_effort": "none"}
    first = thinker.create(messages=ASK, max_tokens=60, **ask).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)["city"]) == (
        "tool_calls",
        "Oslo",
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, -17 C"}
    second = thinker.create(
        messages=[*ASK, first.message, result],
        max_tokens=40,
        extra_body={"return_token_ids": True},
        **ask,
    ).choices[0]
    prompt = Checkpoint("HuggingFaceTB/SmolLM3-3B").tokenizer.wrapped.decode(
        second.prompt_token_ids
    )
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"' in prompt
    assert "17" in second.message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_with_an_empty_name_is_text(server, stream):
    body = {"messages": [{"role": "user", "content": "Hello"}], "tools": TOOLS, "stream": stream}
    answer = described(server, "/v1/chat/completions", **body | script(server, call("", "{}")))
    parts = (
        [c["choices"][0]["delta"] for c in answer] if stream else [answer["choices"][0]["message"]]
    )
    assert not any("tool_calls" in part for part in parts)
    assert "".join(part["content"] for part in parts) == call("", "{}")
