"""Batching, pages, limits and the ways in which a sequence ends."""

import functools
import queue

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dovetail_engine import RequestError
from dovetail_engine.core.engine_thread import EngineThread
from tests.engine.driving import engine_for, metric, random_prompt, request, run, submit

TOKEN_GIB = 2 * 2 * 2 * 12 * 4 / 2**30


@pytest.fixture(scope="module")
def engines(tiny_model):
    return functools.cache(lambda **options: engine_for(tiny_model(), **options))


@settings(max_examples=40)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 35)), min_size=1, max_size=8),
    chunk=st.sampled_from([1, 7, 64]),
    batch=st.sampled_from([2, 8]),
    slots=st.sampled_from([96, 1024]),
    aborts=st.dictionaries(st.integers(0, 40), st.integers(0, 7), max_size=3),
)
def test_any_batching_gives_the_same_tokens_and_leaks_no_page(
    engines, shapes, chunk, batch, slots, aborts
):
    requests = [
        request(str(i), random_prompt(length, i % 2), i, max_tokens=wanted)
        for i, (length, wanted) in enumerate(shapes)
    ]
    engine = engines(max_batch_tokens=chunk, max_batch_size=batch, kv_cache_gb=slots * TOKEN_GIB)
    outputs, step, aborted = submit(engine, *requests), 0, set()
    while engine.load:
        if step in aborts:
            aborted.add(str(aborts[step]))
            engine.abort(str(aborts[step]))
        outputs += engine.step()
        step += 1
    assert metric(engine, "kv_cache_usage_perc") == 0
    assert sorted(engine.scheduler.admission.free_slots) == list(range(batch))
    for r in requests:
        actual = [o._replace(cached_tokens=0) for o in outputs if o.request_id == r.id]
        expected = run(engines(prefix_cache=False), r)[r.id].outputs
        assert actual == (expected[: len(actual)] if r.id in aborted else expected)


def test_a_long_prompt_reserves_its_pages_but_all_are_written_in_order(tiny_model):
    engine, written = engine_for(tiny_model(), max_batch_tokens=4), []
    execute, pool = engine.executor.execute, engine.scheduler.cache.pool
    engine.executor.execute = lambda step: (written.extend(step.page_updates[3::4]), execute(step))
    submit(engine, request("stream", [5], max_tokens=90), request("long", random_prompt(300)))
    engine.step()
    assert pool.free == engine.capacity.pages - 1 - engine.capacity.pages_for(300)
    assert written == [0, 1]
    while engine.load:
        engine.step()
    first_uses = [*dict.fromkeys(written)]
    assert first_uses == sorted(first_uses)
    assert pool.free == engine.capacity.pages


def test_a_cached_prefix_is_not_computed_again_and_gives_the_same_logits(tiny_model):
    engine, prefix = engine_for(tiny_model()), random_prompt(64)
    cold, warm, salted = (
        run(engine, request("a", [*prefix, 5], cache_salt=salt))["a"] for salt in ("x", "x", "y")
    )
    assert [r.outputs[0].cached_tokens for r in (cold, warm, salted)] == [0, 64, 0]
    assert torch.equal(torch.stack(cold.logits), torch.stack(warm.logits))
    assert metric(engine, "prefix_cache_hits_total") == 64
    scored = run(engine, request("a", [*prefix, 5], cache_salt="x", prompt_logprobs=0))["a"]
    assert len(scored.outputs[0].prompt_scores) == 64


def test_choices_share_their_prompts_pages(tiny_model):
    engine, prompt = engine_for(tiny_model()), random_prompt(129)
    submit(engine, *(request("a", prompt, index=i, n=4) for i in range(4)))
    engine.step()
    engine.step()
    held = engine.capacity.pages - engine.scheduler.cache.pool.free
    assert (len(engine.scheduler.running), held) == (4, 128 // engine.capacity.page_size + 4)


def test_the_least_recently_used_prefix_is_evicted(tiny_model):
    engine = engine_for(tiny_model(), kv_cache_gb=160 * TOKEN_GIB)

    def cached(seed):
        ask = request("a", random_prompt(65, seed), max_tokens=1)
        return run(engine, ask)["a"].outputs[0].cached_tokens

    assert [cached(seed) for seed in (1, 2, 1, 3, 1)] == [0, 0, 64, 0, 64]
    assert cached(2) < 64


def test_a_long_prompt_does_not_stop_a_running_stream(engines):
    engine = engines(max_batch_tokens=32)
    submit(engine, request("stream", [5], max_tokens=50))
    engine.step()
    submit(engine, request("long", random_prompt(310), max_tokens=1))
    emitted = [[output.request_id for output in engine.step()] for _ in range(10)]
    assert emitted == [["stream"]] * 9 + [["stream", "long"]]
    engine.abort("stream")
    assert engine.load == 0


def test_max_tokens_is_cut_to_fit_the_window(engines):
    engine = engines(max_model_len=40)
    result = run(engine, request("a", random_prompt(33), max_tokens=10**9))["a"]
    assert (len(result.tokens), result.outputs[-1].finish_reason) == (7, "length")
    with pytest.raises(RequestError, match=r"maximum context length is 40 tokens.* 40 tokens"):
        engine.prepare(request("b", random_prompt(40)))


def test_a_stop_token_ends_the_answer_and_is_not_text(engines):
    free = run(engines(), request("a", [5], max_tokens=12))["a"]
    stop = free.tokens[6]
    result = run(engines(), request("a", [5], max_tokens=12, stop_token_ids=[stop]))["a"]
    assert result.tokens == free.tokens[: free.tokens.index(stop) + 1]
    assert (result.outputs[-1].finish_reason, result.outputs[-1].stop_reason) == ("stop", stop)
    assert result.text == run(engines(), request("a", [5], max_tokens=6))["a"].text


def test_ids_past_the_tokenizer_are_never_drawn(engines):
    tokens = run(engines(), request("a", [5], max_tokens=500, temperature=50))["a"].tokens
    assert 295 <= max(tokens) < 300


def test_a_row_of_nan_fails_alone(tiny_model):
    engine = engine_for(tiny_model("mistral"))
    expected = run(engine, request("good", [5], max_tokens=20))["good"].tokens
    forward = engine.executor.worker.runner.forward

    def poison_the_first_row(step, overlap):
        hidden = forward(step)
        if len(step.slots) == 2:
            hidden[0] = float("nan")
        return hidden

    engine.executor.worker.runner.forward = poison_the_first_row
    results = run(engine, request("bad", [6]), request("good", [5], max_tokens=20))
    assert [output.finish_reason for output in results["bad"].outputs] == ["error"]
    assert results["good"].tokens == expected


def test_the_engine_thread_reports_a_failed_step(tiny_model):
    engine = engine_for(tiny_model())
    failures = queue.SimpleQueue()
    engine.executor.worker.runner.forward = lambda step, overlap: 1 / 0
    thread = EngineThread(engine, deliver=print, on_failure=failures.put)
    thread.add([engine.prepare(request("a", [5]))[0]])
    assert isinstance(failures.get(timeout=60), ZeroDivisionError)


def test_drafts_leave_a_row_of_logits_for_each_sequence_that_also_scores_its_prompt(tiny_model):
    engine = engine_for(tiny_model(), speculation="ngram")
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    repeating = {"max_tokens": 99, "allowed_token_ids": [60, 61], "logit_bias": {60: 50}}
    submit(engine, *(request(f"r{i}", [60] * 9, **repeating) for i in range(4)))
    submit(engine, *(request(f"s{i}", [5, 6], max_tokens=1, prompt_logprobs=0) for i in range(20)))
    assert len(engine.step()) == engine.capacity.max_sampled_rows == 64


@pytest.mark.parametrize(("batch", "draft_rows"), [(32, 32), (160, 40)])
def test_a_full_batch_still_drafts(tiny_model, batch, draft_rows):
    engine = engine_for(tiny_model(), speculation="ngram", max_batch_size=batch)
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    repeating = {"max_tokens": 99, "allowed_token_ids": [60, 61], "logit_bias": {60: 50}}
    submit(engine, *(request(str(i), [60] * 4, **repeating) for i in range(batch)))
    while engine.scheduler.waiting or not all(s.generated for s in engine.scheduler.running):
        engine.step()
    assert len(engine.scheduler.running) == batch
    assert len(engine.step()) == batch + draft_rows
