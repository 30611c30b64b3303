"""A hybrid's prefix hits start from snapshots of its recurrent state, and warm equals cold."""

import itertools
from unittest import mock

import pytest
import torch

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.page_pool import PagePool
from dovetail_engine.cache.specs import FullAttentionSpec
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface.attention import Heads
from tests.engine.driving import answers, engine_for, random_prompt, request, submit


@pytest.fixture
def engine(tiny_model):
    return engine_for(tiny_model("qwen3_5"))


@pytest.fixture(scope="module")
def cold(tiny_model):
    return engine_for(tiny_model("qwen3_5"), prefix_cache=False)


def cached_tokens(engine, cold, *prompts, max_tokens=3):
    """How much of each prompt was cached, once its answer is seen to be the cold one."""
    asked = [request(str(i), p, max_tokens=max_tokens, logprobs=1) for i, p in enumerate(prompts)]
    warm, expected = answers(engine, *asked), answers(cold, *asked)
    assert [warm[r.id].events for r in asked] == [expected[r.id].events for r in asked]
    return [warm[r.id].outputs[0].cached_tokens for r in asked]


def limit_states(engine, count):
    engine.scheduler.states.pool = PagePool(count)


def test_a_next_turn_hits_although_the_template_drops_the_thought(engine, cold):
    turn, opening = random_prompt(127), [298, 7]  # The thought's marker is in the next page.
    assert cached_tokens(engine, cold, turn + opening, max_tokens=70) == [0]
    assert cached_tokens(engine, cold, turn + random_prompt(50, 1)) == [
        128 - engine.capacity.page_size
    ]


def test_a_turn_that_keeps_the_answer_hits_at_its_last_page(engine, cold):
    prompt = random_prompt(50)
    answer = answers(engine, request("a", prompt, max_tokens=85))["a"].tokens
    assert cached_tokens(engine, cold, prompt + answer + [5, 6]) == [128]


def test_a_long_answer_keeps_one_snapshot_of_itself(engine):
    answers(engine, request("a", random_prompt(50), max_tokens=200))
    assert len(engine.scheduler.states.pool._page_of) == 2


def test_a_shared_system_prompt_is_computed_twice_however_many_come_at_once(engine, cold):
    prompts = [random_prompt(64) + random_prompt(80, seed) for seed in range(1, 7)]
    assert cached_tokens(engine, cold, *prompts) == [0, 0, 64, 64, 64, 64]


def test_a_prompt_that_lacks_a_snapshot_is_admitted_beside_one_that_is_scored(engine, cold):
    """A scored prompt is never looked up, so its pages have no hashes when it is admitted."""
    system = random_prompt(64)
    cached_tokens(engine, cold, system + random_prompt(80, 1))
    scored = request("scored", random_prompt(75, 2), max_tokens=3, prompt_logprobs=0)
    sharing = request("sharing", system + random_prompt(80, 3), max_tokens=3)
    assert answers(engine, scored, sharing) == answers(cold, scored, sharing)


def test_a_reused_state_starts_at_zero_even_for_a_prompt_of_one_token(engine, cold):
    limit_states(engine, 1)
    assert cached_tokens(engine, cold, random_prompt(40), [7], [7, 8]) == [0, 0, 0]


def test_admission_counts_states(engine):
    limit_states(engine, 2)
    submit(engine, *(request(str(i), random_prompt(5, i)) for i in range(3)))
    engine.step()
    assert (len(engine.scheduler.running), len(engine.scheduler.waiting)) == (2, 1)


def test_a_snapshot_that_is_the_last_free_state_is_taken_over(engine, cold):
    limit_states(engine, 2)
    prompt = random_prompt(75)
    cached_tokens(engine, cold, prompt)
    assert cached_tokens(engine, cold, [5, 6], prompt, max_tokens=9) == [0, 64]
    assert engine.scheduler.states.pool.free == 2


def test_a_preempted_sequence_resumes_from_its_last_snapshot(engine, cold):
    asked = request("a", random_prompt(5), max_tokens=80, logprobs=1)
    outputs = submit(engine, asked)
    while len(outputs) < 65:
        outputs += engine.step()
    engine.scheduler.admission._preempt(engine.scheduler.running[-1])
    with mock.patch.object(engine.executor, "execute", wraps=engine.executor.execute) as execute:
        while engine.load:
            outputs += engine.step()
    assert execute.call_args_list[0].args[0].starts.tolist() == [64]
    assert [output.event for output in outputs] == answers(cold, asked)["a"].events


def test_a_step_that_ran_ahead_of_a_failed_one_leaves_no_snapshot(tiny_model, monkeypatch):
    engine = engine_for(tiny_model("qwen3_5"), async_scheduling=True, max_batch_tokens=20)
    runner, calls = engine.executor.worker.runner, itertools.count()
    forward = runner.forward

    def failing_first(step, **options):
        if next(calls) == 0:
            raise torch.OutOfMemoryError
        return forward(step, **options)

    monkeypatch.setattr(runner, "forward", failing_first)
    assert (
        answers(engine, request("a", random_prompt(50)))["a"].outputs[-1].finish_reason == "error"
    )
    assert next(calls) == 2
    assert not engine.scheduler.states.pool._page_of


def test_states_take_half_of_the_memory_or_what_the_pages_leave():
    sizes = {"max_model_len": 64, "max_batch_size": 10, "max_batch_tokens": 64, "page_size": 16}
    wanted = Capacity(**sizes, groups=(FullAttentionSpec(Heads(1, 1, 2)),), states=40)
    tight, roomy = (wanted.within(size, 10, True, state_bytes=1000) for size in (8000, 20_000))
    assert (tight.states, tight.pages, roomy.states, roomy.pages) == (4, 25, 13, 43)
    with pytest.raises(ModelError, match=r"recurrent state needs .* Raise kv_cache_gb"):
        wanted.within(900, 10, True, state_bytes=1000)
