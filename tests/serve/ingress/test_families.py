"""Each family's thoughts and calls, whole and streamed, through the official clients."""

import itertools
import json

import anthropic
import jsonschema
import pytest

from tests.chat_models import save_chat_model
from tests.engine.text.test_channel_formats import SCHEMA, TOOLS
from tests.serve.running import ENGINE, dovetail_serve
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "What is the weather like today, and what about tomorrow?"}]
LETTER_A = 64


@pytest.fixture(scope="module", params=["harmony", "gemma4", "phi4", "qwen3_5"])
def family(request, tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("model"), request.param)
    with dovetail_serve(tmp_path_factory.mktemp("server"), folder, "--device", "cpu") as server:
        server.name, server.thinks = str(folder), request.param != "phi4"
        yield server


def checked(name, arguments):
    assert name == "weather"
    jsonschema.validate(arguments, SCHEMA)
    return arguments


def test_chat_completions(family):
    thoughts = []
    for seed in range(4):
        asked = {"model": family.name, "messages": ASK, "tools": TOOLS, "tool_choice": "required"}
        asked |= {"parallel_tool_calls": False, "seed": seed, "max_tokens": 600}
        asked |= {"reasoning_effort": "low", "extra_body": {"thinking_token_budget": 6}}
        asked |= {"logit_bias": {LETTER_A: 12}}  # Under Harmony, this picks the analysis channel.
        (whole,) = family.client.chat.completions.create(**asked).choices
        with family.client.chat.completions.stream(**asked) as stream:
            (streamed,) = stream.get_final_completion().choices
        calls = [each.message.tool_calls[0].function for each in (whole, streamed)]
        assert whole.finish_reason == streamed.finish_reason == "tool_calls"
        assert calls[0].arguments == calls[1].arguments
        checked(calls[0].name, json.loads(calls[0].arguments))
        reasoning = [getattr(each.message, "reasoning", None) or "" for each in (whole, streamed)]
        assert reasoning[0] == reasoning[1]
        thoughts.append(reasoning[0])
    assert any(thoughts) == family.thinks


def test_responses(family):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
    asked = {"model": family.name, "input": "a", "tools": tools, "tool_choice": "required"}
    asked |= {"parallel_tool_calls": False, "reasoning": {"effort": "none"}, "temperature": 0}
    asked |= {"max_output_tokens": 600}
    whole = family.client.responses.create(**asked).output[-1]
    with family.client.responses.stream(**asked) as stream:
        streamed = stream.get_final_response().output[-1]
    assert checked(whole.name, json.loads(whole.arguments)) == json.loads(streamed.arguments)


def test_messages(family):
    client = anthropic.Anthropic(base_url=family.url, api_key="none", max_retries=0)
    asked = {"model": family.name, "messages": ASK, "max_tokens": 600}
    asked |= {
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "extra_body": {"temperature": 0},
    }
    asked |= {"tool_choice": {"type": "tool", "name": "weather"}}
    whole = client.messages.create(**asked)
    with client.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    call = whole.content[-1]
    assert (whole.stop_reason, checked(call.name, call.input)) == (
        "tool_use",
        streamed.content[-1].input,
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."}
    asked["messages"] = [*ASK, {"role": "assistant", "content": whole.content}]
    asked["messages"].append({"role": "user", "content": [result]})
    assert client.messages.create(**asked).usage.cache_read_input_tokens > 0


def test_a_hybrids_streams_survive_their_replica_while_its_head_drafts(tmp_path):
    folder, replicas = save_chat_model(tmp_path / "model", "qwen3_5"), ("--min-replicas", 2)
    with dovetail_serve(
        tmp_path, folder, *replicas, "--max-replicas", 2, "--device", "cpu"
    ) as pair:
        wait_until(lambda: pair.metric("replicas") == 2, 120)
        body = {
            "prompt": "a" * 100,
            "max_tokens": 1500,
            "temperature": 2,
            "seed": 1,
            "ignore_eos": True,
        }
        expected, _ = pair.stream(**body)
        assert pair.metric("spec_decode_num_accepted_tokens_per_pos_total", position="0") > 0
        engines, chunks = pair.processes(ENGINE), itertools.count()

        def kill_both_at_the_tenth():
            for engine in engines if next(chunks) == 10 else ():
                engine.kill()

        assert pair.stream(kill_both_at_the_tenth, **body)[0] == expected
        assert pair.metric("streams_resumed_total") > 0
