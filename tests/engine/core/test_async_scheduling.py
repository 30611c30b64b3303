"""Under `async_scheduling`, a step's forward pass starts before the last step's tokens are read."""

import math

import pytest
import torch

from dovetail_engine.protocol.step import last_token_of
from tests import tiny
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.mixed import MIXED

PLUGINS = {"logits_processors": ["examples.plugins:no_repeats"]}
TOKEN_GIB = 2 * 2 * 2 * 12 * 4 / 2**30


@pytest.fixture(scope="module")
def in_order(tiny_model):
    return engine_for(tiny_model(), prefix_cache=False, **PLUGINS)


@pytest.fixture
def ahead(tiny_model):
    def build(folder=None, **options):
        options = {"async_scheduling": True, "prefix_cache": False} | PLUGINS | options
        return engine_for(folder or tiny_model(), **options)

    return build


def watch(engine):
    """The names of the executor's calls, and what each `execute` is given."""
    calls, steps, executor = [], [], engine.executor

    def noting(name, call):
        def noted(*arguments):
            calls.append(name)
            steps.extend(arguments if name == "execute" else ())
            return call(*arguments)

        return noted

    for name in ("execute", "sample", "collect"):
        setattr(executor, name, noting(name, getattr(executor, name)))
    return calls, steps


def nothing_is_held(engine):
    scheduler, capacity = engine.scheduler, engine.capacity
    slots = sorted(scheduler.admission.free_slots) == [*range(capacity.max_batch_size)]
    return slots and scheduler.cache.pool.free == capacity.pages


def test_the_next_forward_pass_is_queued_before_tokens_are_read(ahead, in_order):
    engine, asked = ahead(), request("a", [5, 6], max_tokens=3)
    calls, steps = watch(engine)
    assert answers(engine, asked) == answers(in_order, asked)
    assert calls == ["execute", *["sample", "execute", "collect"] * 2, "sample", "collect"]
    assert [list(step.tokens) for step in steps] == [[5, 6], *[[last_token_of(0)]] * 2]


def test_it_is_off_on_a_cpu_unless_asked_for(tiny_model):
    engine = engine_for(tiny_model())
    calls, _ = watch(engine)
    answers(engine, request("a", [5, 6], max_tokens=3))
    assert calls == ["execute", "sample", "collect"] * 3


def test_every_rule_sees_the_real_last_token_in_a_mixed_batch(ahead, in_order, monkeypatch):
    monkeypatch.setattr("dovetail_engine.core.step.MASK_SECONDS", math.inf)
    grammar = request("grammar", [5], structured_outputs={"regex": "(ab|cd){4,9}!"}, max_tokens=12)
    asked = [grammar, *(request(str(i), ids, **params) for i, (ids, params) in enumerate(MIXED))]
    engine = ahead()
    _, steps = watch(engine)
    assert answers(engine, *asked) == answers(in_order, *asked)
    assert max(token for step in steps[1:] for token in step.tokens) < 0


@pytest.mark.parametrize("ending", ["stop token", "abort"])
def test_pages_are_freed_only_when_the_extra_row_is_done(ahead, in_order, ending):
    first = answers(in_order, request("a", [5]))["a"].tokens[0]
    engine = ahead()
    submit(engine, request("a", [5], stop_token_ids=[first] if ending == "stop token" else []))
    (output,) = engine.step()
    if ending == "abort":
        engine.abort("a")
    assert (output.event.token, nothing_is_held(engine)) == (first, False)
    assert (engine.step(), engine.load, nothing_is_held(engine)) == ([], 0, True)
    assert metric(engine, "generation_tokens_total") == 1


def test_preempted_requests_repeat_and_lose_no_token(ahead, in_order):
    engine = ahead(kv_cache_gb=128 * TOKEN_GIB, max_model_len=128)
    params = {"max_tokens": 60, "frequency_penalty": 0.5}
    asked = [request(str(i), random_prompt(9, i), i, **params) for i in range(4)]
    assert answers(engine, *asked) == answers(in_order, *asked)
    assert metric(engine, "num_preemptions_total") > 0
    assert nothing_is_held(engine)


def test_a_newcomer_still_displaces_one_of_many_choices(ahead):
    engine = ahead(max_batch_size=4)
    submit(engine, *(request("many", [5], index=i, max_tokens=99) for i in range(4)))
    engine.step()
    submit(engine, request("one", [6]))
    assert "one" in {output.request_id for _ in range(3) for output in engine.step()}


def test_a_host_row_sits_out_every_other_step(ahead, in_order):
    on_host = request("host", [5], max_tokens=5, logits_processor_args={"no_repeats": {"size": 2}})
    asked, engine = [request("device", [6], max_tokens=9), on_host], ahead()
    _, steps = watch(engine)
    assert answers(engine, *asked) == answers(in_order, *asked)
    assert [len(step.slots) for step in steps] == [2, 1] * 4 + [2]


def test_steps_stay_in_order_where_most_rows_are_sampled_on_the_host(ahead):
    engine = ahead(sampling_path="host")
    calls, _ = watch(engine)
    answers(engine, request("a", [5], max_tokens=3), request("b", [6], max_tokens=3))
    assert calls == ["execute", "sample", "collect"] * 3


def test_a_long_prompt_runs_ahead_chunk_by_chunk_and_is_scored(ahead, in_order):
    asked = request("a", random_prompt(30), max_tokens=2, prompt_logprobs=1)
    engine = ahead(max_batch_tokens=8)
    calls, _ = watch(engine)
    assert answers(engine, asked) == answers(in_order, asked)
    assert calls == ["execute", *["sample", "execute", "collect"] * 4, "sample", "collect"]


def test_an_aborted_prompt_is_read_no_further(ahead):
    engine = ahead(max_batch_tokens=8)
    _, steps = watch(engine)
    submit(engine, request("a", random_prompt(90)))
    engine.step()
    engine.abort("a")
    assert (engine.step(), len(steps), nothing_is_held(engine)) == ([], 2, True)


@pytest.mark.parametrize("chunk", [1, 7, 16])
def test_a_sliding_window_has_its_pages_in_time(ahead, tmp_path, chunk):
    folder = tiny.save_random(tmp_path, "mistral", {"sliding_window": 24})
    asked = [request(str(n), random_prompt(n, n), max_tokens=40) for n in (3, 80)]
    engine = ahead(folder, max_batch_tokens=chunk)
    assert answers(engine, *asked) == answers(engine_for(folder, prefix_cache=False), *asked)
    assert nothing_is_held(engine)


def test_a_repeating_answer_drafts_in_place_of_running_ahead(ahead, in_order):
    engine = ahead(speculation="ngram")
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    asked = request("a", [5], max_tokens=90, logit_bias={60: 100})
    assert answers(engine, asked) == answers(in_order, asked)
    assert metric(engine, "forward_seconds_count") < 25


def test_a_forward_pass_that_fails_ahead_loses_no_earlier_token(ahead, in_order, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    engine, asked = ahead(), request("a", [5, 6, 7])
    expected = answers(in_order, asked)["a"].outputs
    submit(engine, asked)
    outputs = engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(engine.executor.worker.runner, "forward", exhausted)
        outputs += engine.step()
    *good, last = outputs + answers(engine)["a"].outputs
    assert (good, last.finish_reason, nothing_is_held(engine)) == (expected[:2], "error", True)
    assert answers(engine, asked)["a"].outputs == expected
