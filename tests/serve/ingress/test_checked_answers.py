"""Fingerprints, the ids and logprobs of a rollout, and prefill, over HTTP."""

import json

import pytest

from dovetail_engine.protocol.fingerprint import system_fingerprint
from tests.schemas import TOOLS
from tests.serve.running import sse_events

ASKED = [{"role": "user", "content": "Count to ten."}]
BEGUN = [*ASKED, {"role": "assistant", "content": "One, two, three,"}]


def test_every_answer_has_the_fingerprint_whose_parts_version_gives(server):
    model = server.http.get("/version").json()["models"][0]
    assert (model["parts"]["precision"], model["parts"]["dtype"]) == ("fast", "bfloat16")
    found = [card.system_fingerprint for card in server.client.models.list()]
    for path, body in [
        ("/v1/chat/completions", {"messages": ASKED, "max_tokens": 1, "priority": 3}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "priority": 3}),
        ("/v1/messages", {"messages": ASKED, "max_tokens": 1, "priority": 3}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1, "priority": 3}),
    ]:
        found.append(server.post(path, **body).json()["system_fingerprint"])
        assert server.post(path, **body | {"priority": 2**31}).status_code == 400
    events = sse_events(server.post("/v1/completions", prompt="a", max_tokens=2, stream=True).text)
    found += [json.loads(event)["system_fingerprint"] for event in events[:-1]]
    assert set(found) == {model["system_fingerprint"]} == {system_fingerprint(model["parts"])}


def test_a_rollout_has_one_logprob_for_each_id_with_the_end_token(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": question, "seed": 1, "temperature": 0.5, "top_k": 2, "top_p": 1}
    body |= {"logprobs": True, "top_logprobs": 5, "return_token_ids": True, "max_tokens": 200}
    raw, processed = (
        server.post("/v1/chat/completions", **body, logprobs_mode=mode).json()["choices"][0]
        for mode in ("raw_logprobs", "processed_logprobs")
    )
    assert (processed["token_ids"], processed["token_ids"][-1]) == (raw["token_ids"], 2)
    entries = zip(
        raw["logprobs"]["content"], processed["logprobs"]["content"], raw["token_ids"], strict=True
    )
    for before, after, _ in entries:
        best, second = (each["logprob"] for each in before["top_logprobs"][:2])
        one, other = (each["logprob"] for each in after["top_logprobs"])
        assert one - other == pytest.approx((best - second) / 0.5, abs=1e-4)


def test_both_protocols_continue_the_assistants_last_message(server):
    body = {"messages": BEGUN, "temperature": 0, "max_tokens": 4}
    own = {"continue_final_message": True, "add_generation_prompt": False, "return_token_ids": True}
    (choice,) = server.post("/v1/chat/completions", **body | own).json()["choices"]
    (block,) = server.post("/v1/messages", **body).json()["content"]
    assert choice["message"]["content"] == block["text"] == " four, five,"
    assert server.post("/tokenize", **body | own).json()["tokens"] == choice["prompt_token_ids"]
    both = server.post("/v1/chat/completions", **body | own | {"add_generation_prompt": True})
    assert both.json()["error"]["param"] == "add_generation_prompt"


def test_tokenize_gives_the_prompt_of_a_chat_with_tools(server):
    body = {"messages": ASKED, "tools": TOOLS}
    reply = server.post("/v1/chat/completions", **body, max_tokens=1, return_token_ids=True).json()
    assert (
        server.post("/tokenize", **body).json()["tokens"] == reply["choices"][0]["prompt_token_ids"]
    )
    assert [server.post("/tokenize", **b).status_code for b in ({}, body | {"prompt": "a"})] == [
        400
    ] * 2
