"""Logprobs, plug-ins and the pool of Ray actors, on the real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dovetail_engine import SamplingParams
from tests.engine.mixed import MIXED
from tests.serve.running import sse_events
from tests.serve.waiting import wait_until

ROW_BYTES = 4 * 49152
THROUGH_THE_POOL = {"logits_processor_args": {"spell": []}}
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


def complete(server, prompt="Once upon a time", **fields):
    body = {"prompt": prompt, "seed": 1, "return_token_ids": True} | fields
    response = server.post("/v1/completions", **body).json()
    return response["choices"][0] if "choices" in response else response["error"]


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: call(), calls))


def actors(server):
    return server.processes("ray::SamplerActor.serve")


def test_device_host_and_pool_give_identical_tokens_for_every_rule(server, library):
    pooled = server.metric("sampled_rows_total", path="pool")
    mixed = [(p, f) for p, f in MIXED if "return_sampling_mask" not in f]
    device, pool = (
        at_once(*(lambda p=p, f=f, more=more: complete(server, p, **f | more) for p, f in mixed))
        for more in ({}, THROUGH_THE_POOL)
    )
    host = library.generate([p for p, _ in mixed], [SamplingParams(**f) for _, f in mixed])
    assert device == pool
    assert [choice["token_ids"] for choice in device] == [r.outputs[0].token_ids for r in host]
    assert server.metric("sampled_rows_total", path="pool") - pooled > 60


def test_device_host_and_pool_give_identical_sampling_masks(server, library):
    prompt = [504, 3575, 282]
    fields = {"seed": 1, "max_tokens": 6, "top_p": 0.9, "return_sampling_mask": True}
    device, pool = (
        server.post("/inference/v1/generate", token_ids=prompt, sampling_params=fields | more)
        for more in ({}, THROUGH_THE_POOL)
    )
    (host,) = library.generate([prompt], SamplingParams(**fields))
    (choice,) = device.json()["choices"]
    assert [choice] == pool.json()["choices"]
    assert choice["sampling_mask"] == host.outputs[0].sampling_mask.token_ids
    assert max(map(len, choice["sampling_mask"])) > 64


def test_only_the_plugin_row_is_copied_and_the_example_plugin_works(server):
    before = {path: server.metric("copy_bytes_total", path=path) for path in ("host", "pool")}
    looping = {"prompt": "a b a b a b a b", "temperature": 0, "max_tokens": 20}
    plain, guarded = at_once(
        lambda: complete(server, **looping),
        lambda: complete(server, **looping, logits_processor_args={"no_repeats": {"size": 2}}),
    )
    for choice, repeats in [(plain, True), (guarded, False)]:
        pairs = list(zip(choice["token_ids"], choice["token_ids"][1:], strict=False))
        assert (len(set(pairs)) < len(pairs)) == repeats
    copied = server.metric("copy_bytes_total", path="pool") - before["pool"]
    assert copied == len(guarded["token_ids"]) * ROW_BYTES
    assert server.metric("copy_bytes_total", path="host") == before["host"]


def test_killing_an_actor_in_mid_run_changes_no_token(server):
    body = {"prompt": "Once", "n": 6, "seed": 2, "max_tokens": 30, "ignore_eos": True}
    restarts, victims = server.metric("sampler_restarts_total"), actors(server)[:1]
    disturbed = server.stream(lambda: victims and victims.pop().kill(), **body | THROUGH_THE_POOL)
    assert disturbed == server.stream(**body)
    assert server.metric("sampler_restarts_total") == restarts + 1
    wait_until(lambda: len(actors(server)) == 2)


def test_a_row_whose_actor_dies_on_it_is_tried_once_more(server, tmp_path):
    arguments = {"misbehave": {"how": "die", "once": str(tmp_path / "died")}}
    assert complete(server, logits_processor_args=arguments) == complete(server)
    assert (tmp_path / "died").exists()
    wait_until(lambda: len(actors(server)) == 2)


@pytest.mark.parametrize(
    ("how", "words"),
    [("raise", "on purpose"), ("hang", "plugin_timeout_s"), ("die", "actors died")],
)
def test_a_plugin_that_raises_hangs_or_crashes_fails_only_its_request(server, how, words):
    expected = complete(server, max_tokens=24)
    failed, *others = at_once(
        lambda: complete(server, logits_processor_args={"misbehave": {"how": how}}),
        lambda: complete(server, max_tokens=24, **THROUGH_THE_POOL),
        lambda: complete(server, max_tokens=24),
    )
    assert (words in failed["message"], failed["code"]) == (True, "generation_failed")
    assert others == [expected, expected]
    wait_until(lambda: len(actors(server)) == 2)


def test_a_failure_in_mid_stream_is_an_error_event(server):
    arguments = {"misbehave": {"how": "raise"}}
    response = server.post(
        "/v1/completions", prompt="a", stream=True, logits_processor_args=arguments
    )
    *tokens, failure, _ = sse_events(response.text)
    assert (response.status_code, len(tokens)) == (200, 2)
    assert "on purpose" in json.loads(failure)["error"]["message"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": "al of Fr"},
        {"extra_body": {"stop_token_ids": [314]}},
        {"extra_body": {"logits_processor_args": {"spell": [10813, 116, 246, 504, 2]}}},
    ],
    ids=["plain", "stop string", "stop token", "split character"],
)
def test_chat_logprob_bytes_join_to_the_text_streamed_or_not(client, options):
    ask = {"model": "smol", "messages": CAPITAL, "temperature": 0, "logprobs": True} | options
    choice = client.chat.completions.create(top_logprobs=3, **ask).choices[0]
    chunks = client.chat.completions.create(top_logprobs=3, stream=True, **ask)
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    streamed = [e.model_dump() for chunk in chunks for e in chunk.choices[0].logprobs.content]
    assert streamed == [entry.model_dump() for entry in entries]
    assert all(-9999 <= e.logprob <= e.top_logprobs[0].logprob <= 0 for e in entries)
    assert {len(entry.top_logprobs) for entry in entries} == {3}


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_token_id_prompts_as_the_library_does(client, library, max_tokens):
    """tests/engine/models holds the library's scores to transformers'."""
    prompts = [[504, 3575, 282, 4649, 314, 7042], [1, *range(1000, 1340)]]
    answer = client.completions.create(
        model="smol", prompt=prompts, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0
    )
    results = library.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    for prompt, choice, result in zip(prompts, answer.choices, results, strict=True):
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.top_logprobs) == len(prompt) + max_tokens
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        expected = [result.prompt_logprobs[i][prompt[i]].logprob for i in range(1, len(prompt))]
        assert scores.token_logprobs[1 : len(prompt)] == expected
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
