"""A request that would come out the same again is answered from the replay cache."""

import dataclasses
import json
from dataclasses import replace

import pytest

from dovetail_engine import SamplingParams
from dovetail_engine.core.replay import ReplayCache
from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.outputs import TokenEvent
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit

BASE = request("a", random_prompt(40), max_tokens=12, top_k=20, logprobs=1)
BASE = replace(BASE, seed=5, params=replace(BASE.params, seed=5), turn=Turn("inside"))

CHANGES = {
    "temperature": 0.9,
    "top_k": 21,
    "top_p": 0.99,
    "min_p": 0.001,
    "stop": "no such text",
    "stop_token_ids": [3],
    "ignore_eos": False,
    "min_tokens": 1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {4: 1.0},
    "allowed_token_ids": list(range(200)),
    "logprobs": 2,
    "prompt_logprobs": 0,
    "logits_processor_args": {"no_repeats": {"size": 3}},
    "structured_outputs": {"regex": ".*"},
    "thinking_token_budget": 5,
    "reasoning_effort": "low",
    "confidence_stop": True,
    "loop_stop": True,
    "adaptive_sampling": True,
    "logprobs_mode": "processed_logprobs",
    "return_sampling_mask": True,
    "cache_salt": "other",
    "bad_words": ["X"],
    "include_reasoning": False,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "truncate_prompt_tokens": 99,
    "truncation_side": "right",
}


def changed(asked, **params):
    return replace(asked, params=replace(asked.params, **params))


@pytest.fixture
def engine(tiny_model):
    plugins = ["examples.plugins:no_repeats"]
    return engine_for(tiny_model(), replay_cache_mb=1, logits_processors=plugins, threads=1)


def replayed(engine, asked):
    """A request's result, and how many of its tokens came from the cache."""
    before = metric(engine, "replayed_tokens_total")
    result = answers(engine, asked)[asked.id]
    return result, metric(engine, "replayed_tokens_total") - before


def test_a_repeat_runs_no_forward_pass(engine):
    first, _ = replayed(engine, BASE)
    steps = metric(engine, "forward_seconds_count")
    second, count = replayed(engine, changed(replace(BASE, id="b"), priority=3))
    assert (second.events, second.text, count) == (first.events, first.text, 12)
    assert metric(engine, "forward_seconds_count") == steps
    assert second.outputs[-1].cached_tokens == 40
    assert metric(engine, "time_to_first_token_seconds_count") == 2
    assert metric(engine, "inter_token_latency_seconds_count") == 11
    assert metric(engine, "request_success_total", finished_reason="length") == 2


def test_changing_any_one_field_misses(engine):
    fields = {field.name for field in dataclasses.fields(SamplingParams)}
    assert fields - CHANGES.keys() == {"max_tokens", "n", "priority", "seed"}
    replayed(engine, BASE)
    variants = {name: changed(BASE, **{name: value}) for name, value in CHANGES.items()} | {
        "seed": replace(changed(BASE, seed=6), seed=6),
        "choice": replace(changed(BASE, n=2), index=1),
        "prompt": replace(BASE, prompt=[*BASE.prompt[:-1], 1]),
        "turn": replace(BASE, turn=Turn("after")),
    }
    assert [name for name, asked in variants.items() if replayed(engine, asked)[1]] == []
    missed = [name for name, asked in variants.items() if not replayed(engine, asked)[1]]
    assert missed == ["prompt_logprobs"]  # A prompt's scores are not kept.


def test_an_unseeded_request_hits_only_if_it_is_greedy(engine):
    replayed(engine, BASE)
    unseeded = changed(BASE, seed=None)  # By luck, it was even given the same seed.
    assert [replayed(engine, unseeded)[1] for _ in range(2)] == [0, 0]
    greedy = changed(unseeded, temperature=0)
    assert [replayed(engine, replace(greedy, seed=seed))[1] for seed in range(2)] == [0, 12]


def test_a_hit_stops_at_a_smaller_limit_and_goes_on_past_a_larger(engine, tiny_model):
    whole = answers(engine_for(tiny_model()), changed(BASE, max_tokens=30))["a"]
    replayed(engine, BASE)
    for limit, from_cache in [(5, 5), (30, 12), (20, 20)]:
        result, count = replayed(engine, changed(BASE, max_tokens=limit))
        assert (result.events, count) == (whole.events[:limit], from_cache)
        assert result.outputs[-1].finish_reason == "length"


def test_a_limit_that_lowers_the_thinking_budget_misses(engine):
    thinking = changed(BASE, thinking_token_budget=20)
    counts = [replayed(engine, changed(thinking, max_tokens=n))[1] for n in (40, 50, 15)]
    assert counts == [0, 40, 0]


def test_two_salts_share_neither_pages_nor_events(engine):
    for salt in ("one", "two", None):
        result, count = replayed(engine, changed(BASE, cache_salt=salt))
        assert (count, result.outputs[-1].cached_tokens) == (0, 0)


def test_an_abandoned_answer_is_kept_and_joins_up_with_a_resumed_one(engine):
    outputs = submit(engine, BASE)
    while len(outputs) < 8:
        outputs += engine.step()
    engine.abort("a")
    events = [output.event for output in outputs]
    result, count = replayed(engine, replace(BASE, events=events[:3], delivered=2))
    assert (result.events[:6], len(result.events), count) == (events[2:], 10, 5)
    # Events that the cache does not begin with, as a GPU's may be, are followed instead.
    assert replayed(engine, replace(BASE, events=[TokenEvent(events[0].token + 1)]))[1] == 0


def test_the_least_recently_used_answer_makes_room():
    cache, events = ReplayCache(7000), [TokenEvent(token) for token in range(100)]
    for key in (b"a", b"b", b"c"):
        cache.keep(key, events)
    cache.find(b"a")
    cache.keep(b"d", events)
    cache.keep(b"too large", events * 10)
    kept = [key for key in (b"a", b"b", b"c", b"d", b"too large") if cache.find(key) == events]
    assert kept == [b"a", b"c", b"d"]
    assert cache.used_bytes <= 7000


def test_the_trace_tells_where_each_token_came_from(tiny_model, tmp_path):
    trace = tmp_path / "trace.jsonl"
    engine = engine_for(tiny_model(), replay_cache_mb=1, speculation="ngram", trace_file=str(trace))
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    asked = request("a", [60, 61] * 4, max_tokens=40, allowed_token_ids=[60, 61])
    asked = changed(asked, seed=0)
    tokens = answers(engine, asked)["a"].tokens
    answers(engine, asked)
    lines = [json.loads(line) for line in trace.read_text().splitlines()]
    assert [(line["position"], line["token"]) for line in lines] == [*enumerate(tokens)] * 2
    labels = [(line["origin"], line["verification"]) for line in lines]
    assert {("draft", "accepted"), ("decoded", "rejected")} <= set(labels[:40])
    accepted = metric(engine, "spec_decode_num_accepted_tokens_total")
    assert labels.count(("draft", "accepted")) == accepted
    assert set(labels[40:]) == {("replayed", "none")}
