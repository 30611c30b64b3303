"""What the real server accepts, and how it refuses the rest."""

import math

import openai
import pytest

HELLO = [{"role": "user", "content": "Hello"}]


def chat(server, **fields):
    return server.post("/v1/chat/completions", **{"messages": HELLO, "max_tokens": 2} | fields)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(["temperature", "stop", "n", "stream", "tools", "seed", "stream_options"]),
        {"user": "me", "store": False, "never_heard_of": {"x": 1}},
        {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}},
        {"presence_penalty": 0.0, "logprobs": False, "logit_bias": {}},
        {"max_tokens": None, "max_completion_tokens": 2},
        {"temperature": 1e-30},
        {"temperature": 1e300, "top_k": 10**30, "top_p": 1e-300},
        {"seed": 2**64 - 1, "stop": ""},
        {"seed": -(2**63)},
    ],
    ids=str,
)
def test_harmless_fields_are_accepted(server, fields):
    assert chat(server, ignore_eos=True, **fields).json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": math.inf}, "top_p"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": "many"}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 1025}, "n"),
        ({"logprobs": True, "top_logprobs": 129}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"logits_processor_args": {"os:system": "ls"}}, "logits_processor_args"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": ["x" * 300] * 64}, "stop"),
        ({"cache_salt": "x" * 4097}, "cache_salt"),
        ({"stop_token_ids": [2**61 - 1]}, "stop_token_ids[0]"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"json": {"title": "a" * 2**20}}}, "structured_outputs.json"),
        ({"structured_outputs": {"json": "false"}}, "structured_outputs.json"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"confidence_stop": {"threshold": 2}}, "confidence_stop.threshold"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_a_400_that_names_it(server, fields, param, stream):
    error = refusal(chat(server, stream=stream, **fields))
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    ("kind", "words"), [("image_url", "reads only text"), ("input_audio", "'input_audio'")]
)
def test_an_image_or_audio_is_refused_with_the_cause(server, kind, words):
    messages = [{"role": "user", "content": [{"type": kind, kind: {}}]}]
    assert words in refusal(chat(server, messages=messages))["message"]


@pytest.mark.parametrize("prompt", ["", [], [-1], [49152], [2**70], [1.5], [True], ["a", [""]], 7])
def test_a_bad_prompt_is_a_400(server, prompt):
    assert refusal(server.post("/v1/completions", prompt=prompt))["param"] == "prompt"


def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_match(client):
    words = r"This model's maximum context length is 2048 tokens\..* 3000 tokens"
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.completions.create(model="smol", prompt=" a" * 3000, stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (rb'{"prompt": "\ud800"}', 400, "surrogate pair"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "a", "x": ' + b"[" * 128 + b"]" * 128 + b"}", 400, "128 deep"),
        (b"[" * 100_000, 400, "128 deep"),
        (b'{"prompt": ["a", "b"], "n": 513}', 400, "1024 sequences"),
        (b'{"prompt": "' + b"a " * (7 << 20) + b'"}', 400, "maximum context length"),
        (b'{"prompt": ["a", "' + b"a" * (4 << 20) + b'"]}', 400, "4 MiB of text"),
        (b'{"prompt": "' + b"a" * (16 << 20) + b'"}', 413, "16 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_names_its_fault_or_limit(server, body, status, words):
    assert words in refusal(server.http.post("/v1/completions", content=body), status)["message"]


def test_json_may_be_128_deep_and_start_with_a_bom(server):
    body = b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1, "x": ' + b"[" * 127 + b"]" * 127 + b"}"
    assert server.http.post("/v1/completions", content=body).status_code == 200


def test_unknown_routes_and_methods_get_the_error_object(server):
    refusal(server.http.get("/v1/nothing"), 404)
    refusal(server.http.get("/v1/completions"), 405)


def test_prompts_are_never_logged(server):
    secret = [{"role": "user", "content": "xyzzy-plugh"}]
    assert chat(server, messages=secret).status_code == 200
    refusal(chat(server, messages=secret, stop_token_ids=[-1]))
    assert "xyzzy" not in server.log.read_text() + server.http.get("/metrics").text
