"""Each parameter changes the result as its formula says, on every path."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

from dovetail_engine import LLM, ModelError, RequestError, SamplingParams
from dovetail_kernels.reference import sampling as reference
from tests import plugins, tiny
from tests.engine.driving import engine_for, metric, random_prompt, request, run
from tests.engine.mixed import MIXED
from tests.kernels.tensors import settings

PROMPT = random_prompt(30)
END = 1
ROW_BYTES = 4 * 300


@pytest.fixture(scope="module")
def engine(tiny_model):
    return engine_for(tiny_model(), logits_processors=plugins.PATHS, prefix_cache=False)


def mixed_requests():
    return [request(str(i), prompt, **params) for i, (prompt, params) in enumerate(MIXED)]


def by_hand(raw, output, p):
    """The documented order of edits, written out on a dense row."""
    row = raw.double().clone()
    if len(output) < p.get("min_tokens", 0):
        row[[END, *p.get("stop_token_ids", [])]] = -torch.inf
    if "allowed_token_ids" in p:
        row[[t for t in range(len(row)) if t not in p["allowed_token_ids"]]] = -torch.inf
    penalty = p.get("repetition_penalty", 1)
    for token in {*PROMPT, *output}:
        row[token] = row[token] / penalty if row[token] > 0 else row[token] * penalty
    for token, count in Counter(output).items():
        row[token] -= p.get("presence_penalty", 0) + count * p.get("frequency_penalty", 0)
    for token, bias in p.get("logit_bias", {}).items():
        row[token] += bias
    return row


FEW = {"allowed_token_ids": range(20, 28)}


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"temperature": 0.4}),
        ({}, {"temperature": 0}),
        ({}, {"top_k": 7}),
        ({}, {"top_p": 0.4}),
        ({}, {"min_p": 0.2}),
        ({}, FEW),
        ({"temperature": 0}, {"repetition_penalty": 1.8}),
        ({"temperature": 0.5}, {"repetition_penalty": 0.3}),
        (FEW, {"presence_penalty": 2}),
        (FEW, {"frequency_penalty": 0.7}),
        (FEW, {"frequency_penalty": -0.7}),
        ({}, {"logit_bias": {9: 4.5, 10: -3}}),
        ({"logit_bias": {END: 100}, "ignore_eos": False}, {"min_tokens": 9}),
        ({"logit_bias": {60: 100}, "stop_token_ids": [60]}, {"min_tokens": 4}),
        (FEW | {"repetition_penalty": 2, "frequency_penalty": 1}, {"logit_bias": {21: 5}}),
    ],
    ids=str,
)
def test_a_parameter_changes_the_tokens_as_its_formula_says(engine, base, change):
    params = base | change
    without, result = (
        run(engine, request("a", PROMPT, 5, max_tokens=30, **p))["a"] for p in (base, params)
    )
    assert result.tokens != without.tokens
    filters = {k: v for k, v in params.items() if k in ("temperature", "top_k", "top_p", "min_p")}
    for position, (raw, token) in enumerate(zip(result.logits, result.tokens, strict=True)):
        row = by_hand(raw, result.tokens[:position], params)
        draw = settings(1, seed=5, counter=position, **filters)
        assert token == int(reference.sample(row[None], draw))
    if "min_tokens" in change:
        assert len(result.tokens) == change["min_tokens"] + 1


def test_stop_strings_wait_for_min_tokens(engine):
    letter = engine.vocabulary.bytes_of(70).decode()
    params = {"allowed_token_ids": [70], "stop": letter, "min_tokens": 3}
    assert run(engine, request("a", [5], **params))["a"].text == letter * 3


def test_logprobs_describe_the_raw_row_whatever_the_rules_do(engine):
    params = {"logprobs": 4, "temperature": 0.3, "logit_bias": {9: 5}, "frequency_penalty": 2}
    result = run(engine, request("a", PROMPT, allowed_token_ids=range(100), **params))["a"]
    for event, raw in zip(result.events, result.logits, strict=True):
        logprobs = raw.double().log_softmax(0)
        best = logprobs.topk(4)
        assert event.logprob == pytest.approx(logprobs[event.token].item(), abs=1e-5)
        assert event.top1_probability == pytest.approx(best.values[0].exp().item(), abs=1e-6)
        assert event.entropy == pytest.approx(-(logprobs.exp() @ logprobs).item(), abs=1e-5)
        assert [token for token, _ in event.top_logprobs] == best.indices.tolist()
        assert [value for _, value in event.top_logprobs] == pytest.approx(best.values, abs=1e-5)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_transformers_across_chunks_and_preemption(tiny_model, max_tokens):
    engine = engine_for(tiny_model(), max_batch_tokens=40, kv_cache_gb=192 * 384 / 2**30)
    prompt = random_prompt(160, 1)
    scored = request("scored", prompt, max_tokens=max_tokens, prompt_logprobs=2)
    (output,) = run(engine, request("first", random_prompt(31), max_tokens=5), scored)[
        "scored"
    ].outputs
    expected = tiny.transformers_logits(tiny_model(), prompt)[:-1, :300].log_softmax(-1)
    assert metric(engine, "num_preemptions_total") == 1
    assert [event.token for event in output.prompt_scores] == prompt[1:]
    actual = [event.logprob for event in output.prompt_scores]
    assert actual == pytest.approx(expected[range(159), prompt[1:]].tolist(), abs=1e-4)
    assert (output.event is not None) == max_tokens


def test_the_library_returns_logprobs_in_vllms_shape(tiny_model):
    params = SamplingParams(max_tokens=2, logprobs=2, prompt_logprobs=0, temperature=0)
    (result,) = LLM(tiny_model()).generate([5, 6, 7], params)
    choice = result.outputs[0]
    assert [entry and [*entry] for entry in result.prompt_logprobs] == [None, [6], [7]]
    assert [entry[t].rank for entry, t in zip(choice.logprobs, choice.token_ids, strict=True)] == [
        1,
        1,
    ]
    assert len(choice.entropies) == len(choice.top1_probabilities) == 2


def test_device_and_host_give_the_events_that_each_row_gets_alone(engine, tiny_model):
    on_host = engine_for(tiny_model(), sampling_path="host")
    together = [run(e, *mixed_requests()) for e in (engine, on_host)]
    for r in mixed_requests():
        alone = run(engine, r)[r.id]
        assert together[0][r.id].outputs == together[1][r.id].outputs == alone.outputs
        resumed = replace(r, events=alone.events[:3], delivered=3)
        assert run(engine, resumed)[r.id].outputs == alone.outputs[3:]
    assert metric(on_host, "sampled_rows_total", path="device") == 0


def test_a_row_with_nothing_left_fails_alone(engine):
    (letter,) = engine.vocabulary.encode("X")
    impossible = request("bad", [5], allowed_token_ids=[letter], bad_words=["XX"])
    results = run(engine, impossible, request("good", [5]))
    assert "No token can be drawn" in results["bad"].outputs[1].stop_reason
    assert len(results["good"].tokens) == 16


def with_plugin(name, arguments, **params):
    return request(name, PROMPT, logits_processor_args={name: arguments}, **params)


def test_a_plugin_edits_the_row_or_names_the_token(engine):
    results = run(
        engine,
        with_plugin("boost", {"token": 9, "by": 4.5}),
        request("biased", PROMPT, logit_bias={9: 4.5}),
        with_plugin("spell", [7, 8, 9], logprobs=0),
        with_plugin("sharpen", {}, temperature=3.0),
        request("plain", PROMPT),
    )
    assert results["boost"].tokens == results["biased"].tokens != results["plain"].tokens
    assert results["sharpen"].tokens == results["plain"].tokens
    assert results["spell"].tokens[:3] == [7, 8, 9]
    expected = results["spell"].logits[0].log_softmax(0)[7].item()
    assert results["spell"].events[0].logprob == pytest.approx(expected, abs=1e-5)


def test_only_a_plugin_rows_bytes_are_copied(engine):
    before = metric(engine, "copy_bytes_total", path="host")
    greedy = with_plugin("sharpen", {}, temperature=0)  # It is argmax-invariant, so it is skipped.
    run(engine, *mixed_requests(), greedy, with_plugin("spell", [], max_tokens=5))
    assert metric(engine, "copy_bytes_total", path="host") - before == 5 * ROW_BYTES


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [("misbehave", {"how": "raise"}, "raised ValueError"), ("spell", [300], "300, not a token")],
)
def test_a_failing_plugin_fails_only_its_request(engine, name, arguments, words):
    other = with_plugin("boost", {"token": 9, "by": 2})
    results = run(engine, with_plugin(name, arguments), other)
    assert words in results[name].outputs[-1].stop_reason
    assert results["boost"].outputs == run(engine, other)["boost"].outputs


def test_plugins_come_from_the_settings_alone(engine, tiny_model):
    with pytest.raises(RequestError, match="plug-ins here are: boost, spell"):
        engine.prepare(with_plugin("os:system", {}))
    with pytest.raises(ModelError, match=r"Cannot import the plug-in tests\.plugins:absent"):
        engine_for(tiny_model(), logits_processors=["tests.plugins:absent"])


def test_a_failed_copy_fails_its_rows_and_frees_their_pages(engine, monkeypatch):
    def broken(*_):
        raise RuntimeError("no memory")

    monkeypatch.setattr(engine.executor.worker.kernels.runtime, "copy_to_host", broken)
    results = run(engine, with_plugin("spell", []), request("plain", PROMPT))
    assert "could not be copied" in results["spell"].outputs[0].stop_reason
    assert (len(results["plain"].tokens), metric(engine, "kv_cache_usage_perc")) == (16, 0)


def test_the_trace_has_a_line_for_each_token_and_the_dump_its_logits(tiny_model, tmp_path):
    path = tmp_path / "trace.jsonl"
    engine = engine_for(tiny_model(), trace_file=str(path), dump_logits=True)
    biased = request("a", PROMPT, max_tokens=3, logit_bias={9: 50})
    result = run(engine, biased, request("b", [5, 6], max_tokens=1, allowed_token_ids=[4]))["a"]
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    keys = ("request", "position", "token", "path", "origin")
    assert [tuple(map(line.get, keys)) for line in lines] == [
        ("a", 0, 9, "host", "decoded"),
        ("b", 0, 4, "host", "forced"),
        ("a", 1, 9, "host", "decoded"),
        ("a", 2, 9, "host", "decoded"),
    ]
    best = result.logits[0].topk(12)
    assert lines[0]["before"] == {"ids": best.indices.tolist(), "logits": best.values.tolist()}
    assert lines[0]["after"]["logits"][0] == pytest.approx(result.logits[0][9].item() + 50)
    assert lines[0]["copy_bytes"] == 2 * ROW_BYTES
    assert min(lines[0][f"{part}_seconds"] for part in ("forward", "sample", "copy")) > 0
