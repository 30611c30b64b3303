"""One request cannot keep another out of the slots, the pages or a step's tokens."""

from collections import Counter

import pytest

from dovetail_engine.cache.specs import FullAttentionSpec, SlidingWindowSpec
from dovetail_engine.core.pacing import MIN_PREFILL_ROWS, PREFILL_SECONDS, PrefillPacer
from dovetail_kernels.interface.attention import Heads
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.staging import staged_engine

TOKEN_GIB = 2 * 2 * 2 * 12 * 4 / 2**30


def choices(name, n, length=3, max_tokens=60):
    prompt = random_prompt(length)
    return [request(name, prompt, index=i, n=n, max_tokens=max_tokens) for i in range(n)]


def steps_until(engine, name, outputs):
    for count in range(1, 100):
        outputs += (new := engine.step())
        if any(output.request_id == name for output in new):
            return count
    raise AssertionError(f"{name} never started")


@pytest.mark.parametrize(
    "scarce",
    [{"max_batch_size": 4}, {"kv_cache_gb": 256 * TOKEN_GIB}, {"max_batch_size": 4, "stages": 2}],
    ids=str,
)
def test_a_small_request_starts_at_once_beside_many_choices(tiny_model, scarce):
    engine, _ = staged_engine(tiny_model(), **scarce)
    many = choices("many", 24)
    outputs = submit(engine, *many)
    for _ in range(20):
        outputs += engine.step()
    assert len(engine.scheduler.waiting) > 5
    submit(engine, request("small", random_prompt(40, 1), max_tokens=1))
    assert steps_until(engine, "small", outputs) <= 2 * scarce.get("stages", 1)
    assert metric(engine, "num_preemptions_total") >= 1
    while engine.load:
        outputs += engine.step()

    def by_choice(outputs):
        return sorted((o for o in outputs if o.request_id == "many"), key=lambda o: o.sequence)

    expected = answers(engine_for(tiny_model()), *many)["many"].outputs
    assert [o.event for o in by_choice(outputs)] == [o.event for o in by_choice(expected)]


def test_slots_are_shared_evenly_and_then_stay_put(tiny_model):
    engine = engine_for(tiny_model(), max_batch_size=8)
    for name, n in [("a", 30), ("b", 30), ("c", 2)]:
        submit(engine, *choices(name, n))
        engine.step()
    preemptions = metric(engine, "num_preemptions_total")
    for _ in range(5):
        assert Counter(output.request_id for output in engine.step()) == {"a": 3, "b": 3, "c": 2}
    assert metric(engine, "num_preemptions_total") == preemptions


def test_requests_of_one_sequence_wait_their_turn(tiny_model):
    engine = engine_for(tiny_model(), max_batch_size=2)
    submit(engine, *(request(name, [5], max_tokens=2) for name in "abcde"))
    served = ["".join(output.request_id for output in engine.step()) for _ in range(6)]
    assert served == ["ab", "ab", "cd", "cd", "e", "e"]


def test_a_short_prompt_passes_a_long_one_which_keeps_half_of_the_step(tiny_model):
    engine = engine_for(tiny_model(), max_batch_tokens=32)
    submit(engine, request("long", random_prompt(500)))
    engine.step()
    submit(engine, request("short", random_prompt(30, 1), max_tokens=9))
    assert steps_until(engine, "short", []) == 2
    assert engine.scheduler.running[0].progress.computed == 32 + 16 + 18
    assert steps_until(engine, "short", []) == 1  # It decodes on, though it came later.


def test_a_rows_work_counts_the_positions_that_each_layer_reads():
    heads = Heads(4, 2, 10)
    pacer = PrefillPacer(1000, 500, [FullAttentionSpec(heads), *[SlidingWindowSpec(heads, 8)] * 2])
    assert pacer.row_work(99, needs_logits=False) == 1000 + 80 * (100 + 8 + 8)
    assert pacer.row_work(0, needs_logits=True) == 1000 + 80 * 3 + 500


def test_prefill_is_cut_by_time_only_while_another_request_is_decoding(tiny_model):
    """On a pretend clock, by which 50 rows at position 0 take `PREFILL_SECONDS`."""
    engine = engine_for(tiny_model(), paced=True)
    pacer, counts = engine.scheduler.budget.pacer, []
    price, record = PREFILL_SECONDS / 50.5 / pacer.row_work(0, False), pacer.record
    pacer.record = lambda work, _: record(work, work * price)
    execute = engine.executor.execute
    engine.executor.execute = lambda step: counts.append(list(step.counts)) or execute(step)

    submit(engine, request("stream", random_prompt(200), max_tokens=99))
    engine.step()
    submit(engine, request("long", random_prompt(500, 1), max_tokens=1))
    steps_until(engine, "long", [])
    assert counts[:2] == [[200], [1, 50]]
    chunks = [chunk for _, chunk in counts[1:-1]]
    assert chunks == sorted(chunks, reverse=True)  # Attention makes later rows dearer.
    assert chunks[-1] == MIN_PREFILL_ROWS
