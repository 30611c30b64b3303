"""A lower priority goes first, displaces only when that helps, and changes no token."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.staging import staged_engine


def work(name, priority, length=5, max_tokens=60, **params):
    prompt = random_prompt(length, seed=len(name) + length)
    return request(name, prompt, len(name), priority=priority, max_tokens=max_tokens, **params)


def with_pages(folder, pages, **options):
    """An engine whose KV cache has this many pages."""
    probe = staged_engine(folder, kv_cache_gb=2**-7, **options)[0].capacity
    engine, _ = staged_engine(folder, kv_cache_gb=(pages + 0.5) * 2**-7 / probe.pages, **options)
    assert engine.capacity.pages == pages
    return engine, engine.capacity.page_size


def finish(engine, outputs):
    while engine.load:
        outputs += engine.step()
    return outputs


def assert_unchanged(folder, requests, outputs):
    plain = engine_for(folder, prefix_cache=False)
    for asked in requests:
        own = [output.event for output in outputs if output.request_id == asked.id]
        assert own == answers(plain, asked)[asked.id].events


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}, {"stages": 2}], ids=str)
@pytest.mark.parametrize(("short", "batch", "pages"), [("slots", 4, 64), ("pages", 32, 8)])
def test_an_urgent_request_starts_at_once_in_a_full_engine(
    tiny_model, options, short, batch, pages
):
    engine, size = with_pages(tiny_model(), pages, max_batch_size=batch, **options)
    bulk = [work("b" * n, 10, length=size + 1, max_tokens=size - 2) for n in range(1, 13)]
    outputs = submit(engine, *bulk) + engine.step() + engine.step()
    assert (len(engine.scheduler.running), metric(engine, "num_preemptions_total")) == (4, 0)
    outputs += submit(engine, urgent := work("urgent", 0, length=size + 2, max_tokens=4))
    outputs += [output for _ in range(4) for output in engine.step()]
    assert "urgent" in {output.request_id for output in outputs}
    assert metric(engine, "num_preemptions_total") == 1
    assert_unchanged(tiny_model(), [*bulk, urgent], finish(engine, outputs))


def test_the_queue_is_in_order_of_priority_and_then_of_arrival(tiny_model):
    engine = engine_for(tiny_model(), max_batch_size=1)
    priorities = {"a": 3, "b": -2, "c": 3, "d": 0, "e": -2}
    outputs = finish(
        engine, submit(engine, *(work(n, p, max_tokens=2) for n, p in priorities.items()))
    )
    assert "".join(output.request_id for output in outputs) == "bbeeddaacc"


def test_an_urgent_prompt_takes_the_steps_tokens_first(tiny_model):
    engine = engine_for(tiny_model(), max_batch_tokens=8)
    submit(engine, *(work("b" * n, 1, length=1) for n in range(1, 9)), work("long", 1, length=200))
    engine.step()
    submit(engine, work("urgent", 0, length=16))
    assert [output.request_id for output in engine.step() + engine.step()] == ["urgent"]


def test_no_one_is_preempted_unless_that_lets_the_newcomer_in(tiny_model):
    engine, size = with_pages(tiny_model(), 6)
    holding = [work("vip", -1, 3 * size + 1, max_tokens=8), work("bulk", 5, max_tokens=8)]
    outputs = submit(engine, *holding) + engine.step()
    outputs += submit(engine, newcomer := work("newcomer", 0, 2 * size + 1, max_tokens=3))
    assert_unchanged(tiny_model(), [*holding, newcomer], finish(engine, outputs))
    assert metric(engine, "num_preemptions_total") == 0


def test_equal_priorities_never_displace_each_other(tiny_model):
    engine = engine_for(tiny_model(), max_batch_size=2)
    for name in "abcd":
        submit(engine, work(name, 7, max_tokens=9))
        engine.step()
    finish(engine, [])
    assert metric(engine, "num_preemptions_total") == 0


def test_a_growing_sequence_takes_pages_only_from_the_less_urgent(tiny_model):
    engine, size = with_pages(tiny_model(), 4)
    outputs = submit(engine, early := work("early", 1, max_tokens=3 * size)) + engine.step()
    outputs += submit(engine, urgent := work("urgent", 0, max_tokens=3 * size))
    steps = [engine.step() for _ in range(3 * size)]
    assert all("urgent" in {output.request_id for output in step} for step in steps)
    assert metric(engine, "num_preemptions_total") == 1
    outputs += [output for step in steps for output in step]
    assert_unchanged(tiny_model(), [early, urgent], finish(engine, outputs))


@pytest.mark.parametrize("variant", ["qwen2", "qwen3_5"])
def test_any_arrivals_finish_unchanged_and_leak_nothing(tiny_model, variant):
    folder, preempted = tiny_model(variant), []
    arrival = st.tuples(st.integers(0, 3), st.sampled_from([1, 20, 70]), st.integers(0, 6))
    kinds = [{}, {"async_scheduling": True}, {"stages": 2}, {"speculation": "ngram"}]

    @given(st.lists(arrival, min_size=4, max_size=10), st.sampled_from(kinds))
    @settings(max_examples=15)
    def check(arrivals, options):
        sizes = {"max_batch_size": 3, "max_batch_tokens": 24, "max_model_len": 128}
        small = {"kv_cache_gb": 0.0002, "stages": 1} | sizes | options
        (engine, _), outputs, requests = staged_engine(folder, None, **small), [], []
        for number, (priority, length, pause) in enumerate(arrivals, 1):
            requests.append(work("r" * number, priority - number // 2, length, max_tokens=40))
            outputs += submit(engine, requests[-1])
            outputs += [output for _ in range(pause) for output in engine.step()]
        assert_unchanged(folder, requests, finish(engine, outputs))
        assert engine.scheduler.cache.pool.free == engine.capacity.pages
        assert len(engine.scheduler.admission.free_slots) == 3
        preempted.append(metric(engine, "num_preemptions_total"))

    check()
    assert sum(preempted) > 10
