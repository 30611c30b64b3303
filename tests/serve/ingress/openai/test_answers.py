"""What the official client gets from the real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from dovetail_engine import SamplingParams
from tests.serve.running import sse_events

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a long story."}]


def chat(client, messages=STORY, **options):
    return client.chat.completions.create(model="smol", messages=messages, **options)


def streamed_texts(chunks):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        piece = choice.text if hasattr(choice, "text") else choice.delta.content
        texts[choice.index] = texts.get(choice.index, "") + (piece or "")
    return [texts[index] for index in sorted(texts)]


def test_a_chat_is_answered(client):
    answer = chat(client, QUESTION, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    assert (answer.model, answer.choices[0].finish_reason) == ("smol", "stop")
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_many_at_once_get_what_each_gets_alone_from_the_library(client, library):
    def ask(seed):
        if seed % 2:
            return streamed_texts(chat(client, seed=seed, max_tokens=20, stream=True))[0]
        return chat(client, seed=seed, max_tokens=20).choices[0].message.content

    with ThreadPoolExecutor(20) as threads:
        texts = list(threads.map(ask, range(20)))
    params = [SamplingParams(seed=seed, max_tokens=20) for seed in range(20)]
    results = library.chat([STORY] * 20, params)
    assert texts == [result.outputs[0].text for result in results]
    assert len(set(texts)) > 15


def test_a_stream_has_role_first_then_one_finish_then_usage_then_done(server):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    response = server.post("/v1/chat/completions", messages=STORY, max_tokens=5, seed=1, **options)
    *events, done = sse_events(response.text)
    *chunks, usage = map(json.loads, events)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [c["delta"].get("role") for c in choices] == ["assistant", *[None] * 5]
    assert choices[0]["delta"]["content"]
    assert [c["finish_reason"] for c in choices] == [*[None] * 5, "length"]
    assert choices[-1]["delta"] == {"content": ""}
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 5, "[DONE]")
    assert len({chunk["id"] for chunk in [*chunks, usage]}) == 1


def test_the_clients_stream_helper_rebuilds_the_whole_answer(client):
    options = {"seed": 5, "n": 2, "max_tokens": 30, "stop": [" and", ","]}
    with client.chat.completions.stream(model="smol", messages=STORY, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    whole = chat(client, **options)
    for one, other in zip(streamed.choices, whole.choices, strict=True):
        assert one.message.content == other.message.content
        assert (one.message.role, one.finish_reason) == ("assistant", other.finish_reason)


def test_characters_split_over_tokens_arrive_whole(client):
    options = {"model": "smol", "prompt": "one 🦜, " * 8 + "one", "temperature": 0, "max_tokens": 9}
    (streamed,) = streamed_texts(client.completions.create(stream=True, **options))
    assert streamed == client.completions.create(**options).choices[0].text
    assert streamed.startswith(" 🦜, one")


def test_a_stop_string_across_tokens_is_cut_out(client):
    options = {"temperature": 0, "stop": "al of Fr"}
    choice = chat(client, QUESTION, **options).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capit", "stop")
    assert streamed_texts(chat(client, QUESTION, stream=True, **options)) == ["The capit"]


def test_the_seed_header_gives_the_answer_again(client):
    raw = client.chat.completions.with_raw_response.create(
        model="smol", messages=STORY, max_tokens=12, extra_headers={"X-Request-Id": "mine"}
    )
    seed = int(raw.headers["x-seed"])
    assert 0 <= seed < 2**53
    assert chat(client, max_tokens=12, seed=seed).choices == raw.parse().choices
    assert raw.headers["x-request-id"] == "mine"


def test_callers_who_share_a_request_id_do_not_meet(client):
    def ask(tokens):
        headers = {"X-Request-Id": "same"}
        answer = chat(client, max_tokens=tokens, seed=1, extra_headers=headers)
        return answer.usage.completion_tokens

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(ask, [9, 10, 11])) == [9, 10, 11]


def test_choices_are_numbered_by_prompt_and_seeded_within_it(client):
    options = {"model": "smol", "n": 2, "seed": 4, "max_tokens": 8}
    both = client.completions.create(prompt=["One day", "My dog"], **options)
    second = client.completions.create(prompt="My dog", **options)
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert [c.text for c in both.choices[2:]] == [c.text for c in second.choices]
    assert second.choices[0].text != second.choices[1].text
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (4, 32)


def test_token_id_prompts_are_used_as_they_are(server):
    body = {"prompt": [1, 1, 504], "max_tokens": 3, "ignore_eos": True, "return_token_ids": True}
    choice = server.post("/v1/completions", **body).json()["choices"][0]
    assert (choice["prompt_token_ids"], len(choice["token_ids"])) == ([1, 1, 504], 3)


def test_a_long_echo_is_split_below_the_line_limit(server):
    prompt = ("\n" + " " * 40) * 1900
    body = {"prompt": prompt, "echo": True, "max_tokens": 0}
    *events, _ = sse_events(server.post("/v1/completions", stream=True, **body).text)
    assert max(map(len, events)) < 65536 < len(prompt)
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == prompt
    assert server.post("/v1/completions", **body).json()["choices"][0]["text"] == prompt


def test_models_are_listed_under_each_name(client):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [
        ("smol", 2048),
        ("alias", 2048),
    ]
    assert client.completions.create(model="alias", prompt="a", max_tokens=1).model == "alias"
    assert client.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        client.completions.create(model="gpt-4", prompt="a")
