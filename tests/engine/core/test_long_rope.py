"""Longrope takes its short factors within the original window, and its long ones past it."""

from dataclasses import replace

import pytest
import torch

from dovetail_engine import LLM
from tests import tiny
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, run
from tests.engine.staging import staged_engine

ORIGINAL = 75
"""It is longer than two pages, and ends in the middle of one."""
PROMPT = random_prompt(120)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    shape = {"rope_parameters": dict(tiny.LONGROPE), "original_max_position_embeddings": ORIGINAL}
    return tiny.save_random(tmp_path_factory.mktemp("phi"), "phi3", shape)


def test_each_token_has_transformers_logits_for_the_tokens_before_it(phi, backend, device):
    prompt = PROMPT[: ORIGINAL - 1]
    engine = engine_for(phi, device=device, kv_cache_gb=0.01)
    result = run(engine, request("a", prompt, max_tokens=4))["a"]
    assert len(result.logits) == 4
    for count, logits in enumerate(result.logits):
        expected = tiny.transformers_logits(phi, prompt + result.tokens[:count])[-1]
        torch.testing.assert_close(logits, expected[: len(logits)], rtol=0, atol=2e-4)


def test_a_prompt_is_scored_as_in_one_pass_of_transformers(phi):
    lengths = 10, ORIGINAL, ORIGINAL + 1, 120
    asked = [request(str(n), PROMPT[:n], max_tokens=2, prompt_logprobs=0) for n in lengths]
    results = answers(engine_for(phi, max_batch_tokens=50), *asked)
    for length in lengths:
        scores = [event.logprob for event in results[str(length)].outputs[0].prompt_scores]
        logprobs = tiny.transformers_logits(phi, PROMPT[:length])[:, :300].log_softmax(-1)
        expected = logprobs[range(length - 1), PROMPT[1:length]]
        torch.testing.assert_close(torch.tensor(scores), expected, rtol=0, atol=2e-4)


def crossing_requests():
    """Their prompts share pages' worth of tokens, and repeat themselves so that drafts are made."""
    text = PROMPT[:7] * 20
    kinds = [{"temperature": 0, "logprobs": 1}, {}, {"frequency_penalty": 0.4, "logprobs": 0}]
    return [
        request(f"{length} {seed}", text[:length], seed, max_tokens=14, **kind)
        for length in (58, ORIGINAL - 9, ORIGINAL, ORIGINAL + 1, 90)
        for seed, kind in enumerate(kinds)
    ]


@pytest.fixture(scope="module")
def alone(phi):
    engine = engine_for(phi, prefix_cache=False)
    return {each.id: answers(engine, each)[each.id].events for each in crossing_requests()}


@pytest.mark.parametrize(
    ("options", "counter"),
    [
        ({}, "prefix_cache_hits_total"),
        ({"max_batch_tokens": 23, "max_batch_size": 4}, "prefix_cache_hits_total"),
        ({"kv_cache_gb": 1e-4, "max_model_len": 128}, "num_preemptions_total"),
        ({"async_scheduling": True}, "prefix_cache_hits_total"),
        ({"async_scheduling": True, "sampling_path": "host"}, "prefix_cache_hits_total"),
        ({"stages": 2}, "prefix_cache_hits_total"),
    ],
    ids=str,
)
def test_bits_are_the_same_however_sequences_cross_the_window(phi, alone, options, counter):
    engine, _ = staged_engine(phi, **options)
    for order in (1, -1):
        results = answers(engine, *crossing_requests()[::order])
        assert {name: result.events for name, result in results.items()} == alone
    assert metric(engine, counter) > 0
    assert engine.scheduler.cache.pool.free == engine.capacity.pages


def test_a_draft_model_follows_a_sequence_across_the_window(phi, alone, monkeypatch):
    """The model drafts for itself, so any draft that is rejected had the wrong factors."""
    monkeypatch.setattr("dovetail_engine.spec_decode.step_cost.StepCost.of_next_row", lambda *_: 0)
    monkeypatch.setattr("dovetail_engine.spec_decode.speculator.Speculator._offers", lambda *_: [])
    cost = "dovetail_engine.spec_decode.model_drafter.ModelDrafter.round_cost"
    monkeypatch.setattr(cost, lambda *_: 0)
    engine = engine_for(phi, speculation="draft", draft_model=str(phi))
    for each in crossing_requests()[::3]:
        assert answers(engine, each)[each.id].events == alone[each.id]
    drafted = metric(engine, "spec_decode_num_draft_tokens_total")
    assert metric(engine, "spec_decode_num_accepted_tokens_total") == drafted > 30


def test_an_answer_resumes_and_is_verified_on_either_side_of_the_window(phi, alone):
    asked = crossing_requests()[3]
    events, engine = alone[asked.id], engine_for(phi)
    for done in (8, 9, 10, 11):
        resumed = replace(asked, events=tuple(events[:done]), delivered=done)
        assert answers(engine, resumed)[asked.id].events == events[done:]
    checked = replace(asked, expected=[event.token for event in events])
    assert answers(engine, checked)[asked.id].events == events


def test_only_a_window_that_passes_the_original_one_is_in_the_fingerprint(phi):
    windows = (ORIGINAL, ORIGINAL + 1)
    short, long = (LLM(phi, max_model_len=n)._frontend.engine_parts for n in windows)
    assert long.keys() - short.keys() == {"longrope"}
