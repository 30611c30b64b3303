"""vLLM's request fields, and the seeds of a list of prompts, on the real server."""

import json
import re

import pytest

from tests.serve.protocols import described, script

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
STORY = {"prompt": ["Once upon a time"] * 3, "max_tokens": 12, "temperature": 1.5}


def texts(server, **body):
    return [choice["text"] for choice in described(server, TEXT, **body)["choices"]]


def test_unseeded_prompts_are_independent_and_each_can_be_had_again(server):
    reply = server.post(TEXT, **STORY, n=2)
    choices = reply.json()["choices"]
    first = [choice["text"] for choice in choices]
    seeds = [choice["seed"] for choice in choices[::2]]
    assert len(set(first)) == 6
    assert int(reply.headers["x-seed"]) == seeds[0]
    assert texts(server, **STORY, n=2, seed=seeds) == first
    assert texts(server, **STORY | {"prompt": STORY["prompt"][0]}, n=2, seed=seeds[2]) == first[4:]


def test_a_stream_reports_each_prompts_seed(server):
    chunks = described(server, TEXT, **STORY, seed=[7, 8, 7], stream=True)
    last = {c["index"]: c["seed"] for chunk in chunks for c in chunk["choices"] if "seed" in c}
    assert last == {0: 7, 1: 8, 2: 7}


def test_one_seed_gives_each_prompt_what_it_would_get_alone(server):
    alone = texts(server, **STORY | {"prompt": STORY["prompt"][0]}, seed=5)
    assert texts(server, **STORY, seed=5) == alone * 3


@pytest.mark.parametrize("seed", [[], [1, 2], [1, 2, -1], [1, 2, None], [1, 2, 2**64]], ids=str)
def test_a_list_of_seeds_needs_a_seed_for_each_prompt(server, seed):
    assert described(server, TEXT, 400, **STORY, seed=seed)["error"]["param"].startswith("seed")


@pytest.mark.parametrize(
    ("field", "value", "pattern"),
    [
        ("guided_json", {"const": {"a": 1}}, r'\{"a": ?1\}'),
        ("guided_json", '{"const": 7}', "7"),
        ("guided_regex", "[0-9]{3}", "[0-9]{3}"),
        ("guided_choice", ["north", "south"], "north|south"),
        ("guided_grammar", 'root ::= "up" | "down"', "up|down"),
    ],
)
def test_a_guided_field_constrains_the_answer(server, field, value, pattern):
    (text,) = texts(server, prompt="a", **{field: value})
    assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "("},
        {"guided_choice": []},
        {"guided_json": {"uniqueItems": True}},
        {"guided_regex": "a", "structured_outputs": {"regex": "b"}},
    ],
    ids=str,
)
def test_a_bad_guided_field_is_named_as_it_was_sent(server, fields):
    error = described(server, TEXT, 400, prompt="a", **fields)["error"]
    assert error["param"].startswith(next(iter(fields)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "Onetwo three"),
        ({"skip_special_tokens": False}, "One<|im_start|>two three"),
        ({"include_stop_str_in_output": True}, "Onetwo three"),
        ({"include_stop_str_in_output": True, "stop": "o th"}, "Onetwo th"),
        ({"include_stop_str_in_output": True, "stop_token_ids": [1296]}, "Onetwo three"),
        ({"stop_token_ids": [1296]}, "Onetwo"),
        (
            {"include_stop_str_in_output": True, "skip_special_tokens": False},
            "One<|im_start|>two three<|im_end|>",
        ),
    ],
    ids=str,
)
def test_stops_and_special_tokens_are_kept_on_request(server, fields, expected):
    body = {"messages": HELLO, "logprobs": True, **script(server, "One<|im_start|>two three")}
    (whole,) = described(server, CHAT, **body, **fields)["choices"]
    chunks = described(server, CHAT, **body, **fields, stream=True)
    assert whole["message"]["content"] == expected
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == expected
    assert b"".join(bytes(e["bytes"]) for e in whole["logprobs"]["content"]) == expected.encode()


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": 500}, slice(None)),
    ],
)
def test_a_prompt_is_cut_on_request(server, fields, kept):
    for path, prompt in [(TEXT, {"prompt": "a b c d e f"}), (CHAT, {"messages": HELLO})]:
        whole = server.post("/tokenize", **prompt).json()["tokens"]
        reply = described(server, path, **prompt, **fields, max_tokens=1, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == whole[kept]


def test_minus_one_cuts_a_prompt_to_leave_room_for_the_answer(server):
    body = {"prompt": "a b c d e f" * 500, "truncate_prompt_tokens": -1, "echo": True}
    reply = described(server, TEXT, **body, max_tokens=2045, **script(server, ""))
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (" d e f", 3)
    assert described(server, TEXT, 400, **body, max_tokens=2048)["error"]["param"] == "max_tokens"


def test_a_bad_word_is_not_written(server):
    body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 1}
    (choice,) = described(server, TEXT, **body, logprobs=2)["choices"]
    best, second = choice["logprobs"]["top_logprobs"][0]
    assert texts(server, **body, bad_words=[best.strip()]) == [second]


def test_each_chunk_can_carry_the_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a b", "max_tokens": 3, "ignore_eos": True, "temperature": 0}
    chunks = described(server, TEXT, **body, stream=True, stream_options=options)
    counts = [(c["usage"]["prompt_tokens"], c["usage"]["completion_tokens"]) for c in chunks]
    assert counts == [(2, 1), (2, 2), (2, 3), (2, 3), (2, 3)]


def test_a_chat_can_be_tokenised_without_the_answers_header(server):
    body = {"messages": HELLO, "return_token_strs": True}
    whole = described(server, "/tokenize", **body)["token_strs"]
    bare = described(server, "/tokenize", **body, add_generation_prompt=False)["token_strs"]
    assert whole == [*bare, "<|im_start|>", "ass", "istant", "Ċ"]


@pytest.mark.parametrize(
    "text", ["cut \ud83d", "\ude00 cut", "\ud83d\ud83d", "\ud83d\n"], ids=ascii
)
def test_half_of_a_surrogate_pair_is_named(server, text):
    reply = server.http.post(TEXT, content=json.dumps({"prompt": text}))
    assert reply.status_code == 400
    assert "surrogate pair, at line 1 column" in reply.json()["error"]["message"]
