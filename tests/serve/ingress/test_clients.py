"""The official clients on every generation route: their typed errors, and reasoning."""

import json
import shutil

import anthropic
import httpx
import openai
import pytest

from tests.serve.in_process import served_in_process
from tests.serve.protocols import anthropic_client, call, described, openai_client, script
from tests.serve.waiting import wait_until

KEY = "open-sesame"
HELLO = [{"role": "user", "content": "a"}]
THOUGHT = "<think>\nthe fox.\n</think>\n\n"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture(scope="module")
def thinker(tiny_model, tmp_path_factory):
    """A tiny model that can think, behind a key."""
    folder = tmp_path_factory.mktemp("thinker")
    config = shutil.copytree(tiny_model(), folder / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 640}))
    with served_in_process(
        model=str(config.parent),
        served_model_name="smol",
        device="cpu",
        dtype="bfloat16",
        api_key=KEY,
        chat_template=TEMPLATE,
        thinking_budget=8,
        logits_processors="tests.plugins:spell",
        replay_cache_mb=0,
    ) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


def assert_each_route_raises(error, server, key="none", model="smol", **extra):
    shared, ours = {"model": model, "extra_body": extra}, openai_client(server, key)
    routes = [
        (openai, ours.chat.completions.create, {"messages": HELLO}),
        (openai, ours.completions.create, {"prompt": "a"}),
        (openai, ours.responses.create, {"input": "a"}),
        (anthropic, anthropic_client(server, key).messages.create, {"messages": HELLO}),
    ]
    for stream in (False, True):
        for library, create, fields in routes:
            limit = {"max_tokens": 1} if library is anthropic else {}
            with pytest.raises(getattr(library, error)) as caught:
                create(stream=stream, **fields | shared | limit)
        assert caught.value.body["type"] == "error"
    return caught.value.body["error"]["type"]


def test_a_bad_field_raises_bad_request(server):
    assert assert_each_route_raises("BadRequestError", server, top_p=2) == "invalid_request_error"


def test_a_wrong_key_raises_an_authentication_error(thinker):
    assert assert_each_route_raises("AuthenticationError", thinker) == "authentication_error"


def test_an_unknown_model_raises_not_found(server):
    assert assert_each_route_raises("NotFoundError", server, model="gpt") == "not_found_error"
    with pytest.raises(anthropic.NotFoundError, match="gpt"):
        anthropic_client(server).messages.count_tokens(model="gpt", messages=HELLO)


def test_a_full_queue_raises_a_rate_limit_error(server):
    with server.full_queue():
        assert assert_each_route_raises("RateLimitError", server) == "rate_limit_error"
    wait_until(server.idle)


def test_the_description_needs_no_key_and_says_which_routes_do(thinker):
    for path in ("/docs", "/docs/swagger-ui-bundle.js"):
        assert httpx.get(thinker.url + path).status_code == 200
    for path, methods in httpx.get(f"{thinker.url}/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            refused = httpx.request(method, thinker.url + path).status_code == 401
            assert refused == ("security" in operation) == ("401" in operation["responses"])


def test_a_thought_is_a_block_that_can_be_sent_back(thinker):
    messages, fields = anthropic_client(thinker, KEY).messages, script(thinker, THOUGHT + "dog")
    ask = {"model": "smol", "messages": HELLO, "thinking": {"type": "adaptive"}}
    whole = messages.create(max_tokens=99, extra_body=fields, **ask)
    with messages.stream(max_tokens=99, extra_body=fields, **ask) as stream:
        folded = stream.get_final_message()
    for thought, text in (whole.content, folded.content):
        assert (thought.thinking, bool(thought.signature), text.text) == ("the fox.", True, "dog")
    assert described(thinker, "/v1/messages", stream=True, **ask | fields)

    def count(content):
        history = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
        return messages.count_tokens(**ask | {"messages": history}).input_tokens

    assert count(whole.content) == count("the fox.dog") > count("dog")


def test_a_thought_and_a_call_are_items_that_can_be_sent_back(thinker):
    responses = openai_client(thinker, KEY).responses
    ask = {"model": "smol", "input": HELLO, "tools": [{"type": "function", "name": "f"}]}
    fields = script(thinker, THOUGHT + call("f", "{}"))
    with responses.stream(extra_body=fields, **ask) as stream:
        deltas = [event.delta for event in stream if event.type == "response.reasoning_text.delta"]
        thought, called = stream.get_final_response().output
    assert (thought.content[0].text, "".join(deltas), called.name) == ("the fox.", "the fox.", "f")
    assert described(thinker, "/v1/responses", stream=True, **ask | fields)

    def count(*items):
        history = [*HELLO, *items, {"role": "assistant", "content": "dog"}, *HELLO]
        return responses.create(model="smol", input=history, max_output_tokens=1).usage.input_tokens

    assert count(thought) - count() == thinker.post("/tokenize", prompt="the fox.").json()["count"]


@pytest.mark.parametrize(
    ("path", "fields", "tokens"),
    [
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 5}}, 5),
        ("/v1/messages", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, 4),
        ("/v1/messages", {"thinking_token_budget": 6}, 6),
        ("/v1/messages", {"thinking": {"type": "disabled"}}, 0),
        ("/v1/messages", {}, 0),
        ("/v1/responses", {"reasoning": {"effort": "max"}}, 32),
        ("/v1/responses", {"reasoning": {"effort": "none"}}, 0),
        ("/v1/responses", {"thinking_token_budget": 6}, 6),
    ],
    ids=str,
)
def test_each_protocols_own_fields_limit_the_thought(thinker, path, fields, tokens):
    think, letter = script(thinker, "<think>z", end=False)["logits_processor_args"]["spell"]
    body = {"logits_processor_args": {"spell": [think]}, "logit_bias": {letter: 100}, "stop": "zz"}
    if tokens == 0:  # A plug-in would outrank the mask that keeps a thought from opening.
        body = {"logit_bias": {think: 100, letter: 50}, "stop": "zz", "min_tokens": 1}
    body |= {"messages": HELLO, "input": "a", "stop_sequences": ["zz"]}
    answer = described(thinker, path, **body | fields)
    first = (answer.get("content") or answer["output"])[0]
    thought = first["content"][0]["text"] if first["type"] == "reasoning" else first.get("thinking")
    assert thought == ("z" * tokens or None)
    assert [*answer["usage"]["output_tokens_details"].values()] == [tokens]


def test_a_message_that_fills_the_window_says_so(thinker):
    full = [{"role": "user", "content": "z" * 600}]
    answer = described(thinker, "/v1/messages", messages=full, max_tokens=999, ignore_eos=True)
    assert answer["stop_reason"] == "model_context_window_exceeded"
