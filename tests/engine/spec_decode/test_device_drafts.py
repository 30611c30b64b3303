"""Under `async_scheduling`, a model's drafts stay on the device, and such steps run ahead too."""

import itertools
import math
from dataclasses import replace
from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dovetail_engine.cache.page_pool import PagePool
from dovetail_engine.protocol.constraints import Turn
from tests import backends, tiny
from tests.adapters import save_adapter
from tests.engine.core import test_long_rope, test_reuse
from tests.engine.core.test_long_rope import phi  # noqa: F401
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.spec_decode.test_model_drafts import counts, eager
from tests.engine.staging import LocalPool
from tests.engine.test_lora import asking

NOISY = {"temperature": 4}
"""The noise outweighs the logits, so two models agree on most tokens and not on all."""
PAIRS = {
    "head": ("qwen3_5", None),
    "model": ("qwen3", "llama"),
    "windows": ("mistral", "qwen2"),
    "hybrids": ("qwen3_5_moe", "qwen3_5"),
}
"""A model and its draft model. With none, the model's own multi-token head drafts."""


@pytest.fixture(scope="module")
def build(tiny_model, with_head):
    def engine(pair, drafts=True, **options):
        main, small = PAIRS[pair]
        folder = tiny_model(main) if small else with_head[main]
        if not drafts:
            return engine_for(folder, prefix_cache=False, threads=1, **options)
        drafting = {"speculation": "auto", "draft_model": small and tiny_model(small)}
        options = {"async_scheduling": True, "threads": 1} | drafting | options
        return eager(engine_for(folder, **options))

    return engine


def watch_verified(engine):
    """For each draft that a step ran ahead with: the tokens before it, its own, and the moves."""
    seen, follow = [], engine._follow_drafts

    def spy(step, timings):
        for sequence, draft in step.verified.items():
            moved = step.batch.sequences.index(sequence) in step.batch.output.inexact
            before = sequence.tokens[: step.draft_starts[sequence]]
            seen.append((before, draft, moved))
        follow(step, timings)

    engine._follow_drafts = spy
    return seen


def after_rejections(seen):
    """Of one sequence's drafts, those that the device made at a place that it had corrected."""
    pairs = itertools.pairwise(seen)
    return [now[:2] for (_, last, _), now in pairs if last.rejected and now[2]]


def drafts_in_order(engine, asked, events, before, length):
    """What an engine drafts after `before`, when the host has read every token and position."""
    done = len(before) - len(asked.prompt)
    sequence, _ = engine.prepare(replace(asked, events=tuple(events[: max(done - 1, 0)])))
    engine.add([sequence])
    speculator = engine.scheduler.speculator
    with mock.patch.object(engine.scheduler, "speculator", None):
        engine.step() if done else engine.scheduler.admission.find_pages([])
    assert sequence.tokens == before
    draft = speculator.model.draft({sequence: length}, lambda hopes, *_: [*hopes])[sequence]
    engine.abort(asked.id)
    return [each.token for each in draft]


def nothing_is_held(engine):
    scheduler = engine.scheduler
    model = scheduler.speculator.model
    caches = [scheduler, model.cache] if hasattr(model.cache, "states") else [scheduler]
    pools = [part.pool for each in caches for part in (each.cache, each.states) if part]
    all_slots = len(scheduler.admission.free_slots) == engine.capacity.max_batch_size
    return all_slots and not model._records and all(pool.usage == 0 for pool in pools)


def watch_the_device(engine):
    """A letter for each thing that the host does: queue a Draft pass or a Step, or Wait."""
    log, worker = [], engine.executor.worker
    runtime = worker.kernels.runtime

    def noting(letter, call):
        def noted(*arguments, **options):
            log.append(letter)
            return call(*arguments, **options)

        return noted

    start_download = runtime.start_download
    download = runtime.download

    def start_unnoted(tensors):
        """A CPU has the values at once. On a GPU, the wait is in the function that is returned."""
        with mock.patch.object(runtime, "download", download):
            return noting("W", start_download(tensors))

    runtime.start_download = start_unnoted
    runtime.download = noting("W", download)
    runtime.seconds = noting("W", runtime.seconds)
    worker.runner.forward = noting("S", worker.runner.forward)
    worker.drafter.runner.forward = noting("D", worker.drafter.runner.forward)
    return log


def phases(log):
    """What was queued between one wait and the next."""
    return [phase for phase in "".join(log).split("W") if phase]


@pytest.mark.parametrize("pair", ["head", "hybrids"])
def test_a_step_and_its_drafts_are_queued_before_the_last_step_is_read(build, no_matches, pair):
    engine = build(pair)
    engine.scheduler.speculator.model.chance = lambda sequence: 0.9
    log = watch_the_device(engine)
    submit(engine, request("a", [5, 6, 7], max_tokens=99, **NOISY))
    tokens = [len(engine.step()) for _ in range(8)]
    # Each call gives the tokens of one step, and by then the next step is already queued.
    first = "S" if pair == "head" else "DDDS"
    assert phases(log) == [first + "DDDS", *["DDDS"] * 7]
    assert min(tokens) >= 1 and len(set(tokens[1:])) > 1


def test_under_a_stateful_rule_steps_run_in_order_but_no_draft_pass_is_waited_for(
    build, no_matches
):
    engine = build("head")
    engine.scheduler.speculator.model.chance = lambda sequence: 0.9
    log = watch_the_device(engine)
    submit(engine, request("a", [5, 6, 7], max_tokens=99, presence_penalty=0.1, **NOISY))
    queued = []
    for _ in range(4):
        engine.step()
        queued.append(engine._queued is not None)
    assert (phases(log), queued) == (["SDDDS", "DDDS", "DDDS"], [True, False, False, False])


def test_one_stateful_row_does_not_hold_up_a_batch(build, no_matches):
    engine = build("head")
    engine.scheduler.speculator.model.chance = lambda sequence: 0.9
    plain = [request(str(i), [5, 6], i, max_tokens=99, **NOISY) for i in range(5)]
    submit(engine, *plain, request("ruled", [5], max_tokens=99, presence_penalty=1))
    for _ in range(5):
        engine.step()
        assert {s.request.id for s in engine._queued.drafts} == {each.id for each in plain}


def test_a_sure_match_still_goes_before_the_model(build):
    engine = build("model")
    asked = request("a", [60] * 40, max_tokens=90, allowed_token_ids=[60])
    assert answers(engine, asked) == answers(build("model", drafts=False), asked)
    assert metric(engine, "forward_seconds_count") < 10


@pytest.mark.parametrize("pair", PAIRS)
def test_after_a_rejection_the_device_drafts_what_the_host_would_have(build, no_matches, pair):
    """So it has corrected the drafting model's positions, tokens, states and noise."""
    engine, in_order = build(pair), build(pair, async_scheduling=False)
    speculator, steps = engine.scheduler.speculator, itertools.count(1)
    drafts_ahead = speculator.drafts_ahead  # Every third step goes without, and must be made up.
    speculator.drafts_ahead = lambda *given: drafts_ahead(*given) if next(steps) % 3 else {}
    speculator._max_model_draft = 3
    seen = watch_verified(engine)
    asked = request("a", random_prompt(20), max_tokens=120, logprobs=1, **NOISY)
    events = answers(engine, asked)["a"].events
    assert events == answers(build(pair, drafts=False), asked)["a"].events
    corrected = after_rejections(seen)
    assert len(corrected) > 3 and any(not draft.rejected for _, draft, _ in seen)
    for before, draft, _ in seen:
        assert draft.tokens == drafts_in_order(in_order, asked, events, before, len(draft.tokens))


@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny_model, no_matches, variant):
    folder = tiny_model(variant)
    drafting = {"speculation": "draft", "draft_model": folder, "async_scheduling": True}
    engine = eager(engine_for(folder, max_batch_tokens=40, **drafting))
    asked = [request(str(i), random_prompt(50 - i), i, max_tokens=70, top_p=0.9) for i in range(2)]
    assert answers(engine, *asked) == answers(engine_for(folder, max_batch_tokens=40), *asked)
    accepted, drafted = counts(engine)
    assert accepted == drafted > 70


def test_a_drafter_that_is_always_wrong_is_seldom_run(build, no_matches):
    engine = build("head")
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0.1
    engine.scheduler.speculator.model.round_cost = lambda *_: 0.3
    seen = watch_verified(engine)
    answers(engine, request("a", [5], max_tokens=400, temperature=0))
    assert 5 < len(seen) < 80


def test_the_cost_of_a_pass_is_learnt_with_no_wait(build, no_matches):
    engine = build("head")
    answers(engine, request("a", [5], max_tokens=9))
    assert engine.scheduler.speculator.model._cost.seconds(1) > 0


KINDS = [
    {},
    {"top_k": 40, "top_p": 0.95},
    {"logprobs": 2},
    {"stop": ["e", "aa"]},
    {"ignore_eos": False, "stop_token_ids": list(range(40, 52))},
    {"logit_bias": {40: 6.0}},
    {"allowed_token_ids": [78]},
    {"prompt_logprobs": 1},
]
"""None of these keeps a step from running ahead. They are drawn as often as all the others."""
SETTINGS = st.fixed_dictionaries(
    {
        "prefix_cache": st.booleans(),
        "max_batch_tokens": st.sampled_from([288, 7, 30]),
        "max_batch_size": st.sampled_from([8, 3]),
        "pages": st.sampled_from([1.3, 8]),
    }
)


@st.composite
def requests(draw):
    prompt = random_prompt(70, draw(st.integers(0, 1)))[: draw(st.sampled_from([1, 31, 70]))]
    kind = draw(st.sampled_from(KINDS) | st.sampled_from(test_reuse.KINDS))
    params = NOISY | {"max_tokens": draw(st.sampled_from([2, 6, 25, 58]))} | kind
    params["max_tokens"] = max(params["max_tokens"], params.get("min_tokens", 0))
    turn = Turn("inside") if "thinking_token_budget" in params else None
    return replace(request("", prompt, draw(st.integers(0, 3)), **params), turn=turn)


EVERY_KIND = [
    request("", random_prompt(70)[: 20 + 7 * i], i, max_tokens=58, **NOISY, **kind)
    for i, kind in enumerate(KINDS)
]
SQUEEZED = {"prefix_cache": True, "max_batch_tokens": 30, "max_batch_size": 8, "pages": 1.3}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("examples", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_any_mix_of_requests_gives_the_plain_engines_events(build, pair, examples, monkeypatch):
    monkeypatch.setattr("dovetail_engine.core.step.MASK_SECONDS", math.inf)
    monkeypatch.setattr("dovetail_engine.cache.states._PAGES_BETWEEN_SNAPSHOTS", 1)
    plain = build(pair, drafts=False, **test_reuse.PLUGINS)
    seen = dict.fromkeys(["prefix_cache_hits", "num_preemptions", "corrections"], 0)

    @given(SETTINGS, st.lists(requests(), min_size=2, max_size=6), st.randoms())
    @example(SQUEEZED, EVERY_KIND, Random(0))
    @settings(max_examples=examples)
    def check(options, mix, random):
        options = options | test_reuse.PLUGINS
        sequences = options.pop("pages")
        pool = LocalPool(options["logits_processors"])
        engine = build(pair, pool=pool, max_model_len=128, kv_cache_gb=0.01, **options)
        # Only so many of the longest sequences fit, whatever the model's layers are.
        pages = engine.scheduler.cache.pool
        unused = pages.free - math.ceil(sequences * engine.capacity.sequence_pages(128))
        pages.reserved += unused
        verified = watch_verified(engine)
        mix = [replace(each, id=str(i)) for i, each in enumerate(mix)]
        arriving, outputs, dropped = list(mix), [], random.choice(mix).id
        while arriving or engine.load:
            if arriving and (random.random() < 0.5 or not engine.load):
                outputs += submit(engine, arriving.pop(0))
            if sum(output.request_id == dropped for output in outputs) > 9:
                engine.abort(dropped)
            outputs += engine.step()
        for asked in mix:
            got = test_reuse.visible(o for o in outputs if o.request_id == asked.id)
            expected = answers(plain, asked)[asked.id].outputs
            assert got == (expected[: max(len(got), 10)] if asked.id == dropped else expected)
        pages.reserved -= unused
        assert nothing_is_held(engine)
        seen["corrections"] += sum(moved for _, _, moved in verified)
        for name in ("prefix_cache_hits", "num_preemptions"):
            seen[name] += metric(engine, f"{name}_total")

    check()
    assert all(seen.values()), seen


@pytest.mark.parametrize("pair", PAIRS)
def test_a_token_that_the_host_refuses_undoes_the_step_that_ran_ahead(build, no_matches, pair):
    """The guard of tool names does that. This one refuses every fifth token once, to no effect."""

    class Guard:
        redrawing = False

        def __init__(self):
            self.refused = set()

        def rejects(self, tokens, token):
            is_new = len(tokens) % 5 == 0 and len(tokens) not in self.refused
            self.refused |= {len(tokens)} if is_new else set()
            return is_new

    engine, asked = build(pair), request("a", [5, 6], max_tokens=70, logprobs=1, **NOISY)
    sequence, _ = engine.prepare(asked)
    sequence.answer.tool_names = guard = Guard()
    engine.add([sequence])
    assert answers(engine) == answers(build(pair, drafts=False), asked)
    assert (len(guard.refused), counts(engine)[0] > 10, nothing_is_held(engine)) == (14, True, True)


@pytest.mark.parametrize("pair", ["head", "model"])
def test_an_answer_goes_on_from_another_replicas_events(build, no_matches, pair):
    engine, asked = build(pair), request("a", random_prompt(20), max_tokens=40, **NOISY)
    events = answers(build(pair, drafts=False), asked)["a"].events
    for done in (1, 12, 38):
        resumed = replace(asked, events=tuple(events[:done]), delivered=done)
        assert answers(engine, resumed)["a"].events == events[done:]
    checked = replace(asked, id="checked", expected=[event.token for event in events])
    both = answers(engine, asked, checked)
    assert both["a"].events == both["checked"].events == events


def test_a_hybrids_answer_still_leaves_a_snapshot(build, no_matches, monkeypatch):
    monkeypatch.setattr("dovetail_engine.cache.states._PAGES_BETWEEN_SNAPSHOTS", 2)
    engine, prompt = build("head"), random_prompt(20)
    interval = 2 * engine.capacity.page_size
    answer = answers(engine, request("a", prompt, max_tokens=2 * interval - 10, **NOISY))["a"]
    asked = request("b", prompt + answer.tokens + [5], max_tokens=3, logprobs=1)
    result = answers(engine, asked)["b"]
    assert result.events == answers(build("head", drafts=False), asked)["b"].events
    assert (result.outputs[0].cached_tokens, counts(engine)[0] > 20) == (2 * interval, True)


def test_drafts_stop_where_a_sliding_window_has_no_more_pages(tiny_model, no_matches, tmp_path):
    """It has pages for the window and one step, and this window leaves none of them spare."""
    folder = tiny.save_random(tmp_path, "mistral", {"sliding_window": 26})
    drafting = {"speculation": "draft", "draft_model": tiny_model(), "async_scheduling": True}
    engine = eager(engine_for(folder, max_batch_tokens=7, **drafting))
    engine.scheduler.cache.pool = PagePool(engine.capacity.sequence_pages(256))
    asked = request("a", [5], max_tokens=200, logprobs=1, **NOISY)
    assert answers(engine, asked) == answers(engine_for(folder), asked)
    assert (counts(engine)[0] > 100, nothing_is_held(engine)) == (True, True)


def test_a_forced_token_confirms_a_draft_token_on_the_device(build, no_matches):
    engine = build("model")
    head = engine.executor.worker.drafter._head
    head.logits = lambda hidden: torch.eye(300)[[78] * len(hidden)]  # It always guesses 78.
    seen = watch_verified(engine)
    submit(engine, request("a", [78], max_tokens=99, temperature=0, allowed_token_ids=[78]))
    tokens = [output.event.token for _ in range(3) for output in engine.step()]
    assert [draft.rejected for _, draft, _ in seen] == [0, 0, 0]
    assert tokens == [78] * sum(1 + len(draft.tokens) for _, draft, _ in seen)


def test_drafts_cross_longropes_window(phi, tiny_model, no_matches):  # noqa: F811
    drafting = {"speculation": "draft", "draft_model": tiny_model(), "async_scheduling": True}
    engine, plain = eager(engine_for(phi, **drafting)), engine_for(phi, prefix_cache=False)
    seen = watch_verified(engine)
    for length in (50, 60, 70):
        asked = request("a", test_long_rope.PROMPT[:length], max_tokens=50, logprobs=1, **NOISY)
        assert answers(engine, asked)["a"].events == answers(plain, asked)["a"].events
    sides = {len(before) > test_long_rope.ORIGINAL for before, _ in after_rejections(seen)}
    assert (sides, nothing_is_held(engine)) == ({False, True}, True)


def test_adapters_keep_their_events(build, tiny_model, no_matches, tmp_path):
    for seed, name in enumerate("xy"):
        save_adapter(tmp_path / name, tiny_model("qwen3"), seed)
    lora = {"lora_dir": str(tmp_path), "max_loras": 1}
    engine = build("model", **lora)
    asked = [asking(tmp_path, name, max_tokens=30, **NOISY) for name in ("x", None, "y")]
    assert answers(engine, *asked) == answers(build("model", drafts=False, **lora), *asked)
    assert 0 < counts(engine)[0] < counts(engine)[1]


@pytest.mark.parametrize("pair", ["head", "model"])
@pytest.mark.parametrize("part", ["drafter", "model"])
def test_running_out_of_memory_loses_no_earlier_token_and_no_page(build, no_matches, pair, part):
    engine = build(pair)
    asked = request("a", random_prompt(20), max_tokens=60, logprobs=1, **NOISY)
    expected = answers(build(pair, drafts=False), asked)["a"].outputs
    worker = engine.executor.worker
    runner = worker.runner if part == "model" else worker.drafter.runner
    outputs = submit(engine, asked) + engine.step() + engine.step()
    with mock.patch.object(runner, "forward", side_effect=torch.OutOfMemoryError) as exhausted:
        for _ in range(20):  # This is far enough to need another page.
            outputs += engine.step()
    outputs += answers(engine)["a"].outputs
    assert exhausted.called and nothing_is_held(engine)
    if part == "drafter":
        assert outputs == expected
    else:
        assert (outputs[:-1], outputs[-1].finish_reason) == (expected[: len(outputs) - 1], "error")


@pytest.mark.parametrize("pair", ["head", pytest.param("windows", marks=pytest.mark.slow)])
def test_the_triton_back_end_drafts_and_draws_inside_its_steps(
    build, no_matches, pair, monkeypatch
):
    """The noise decides these tokens by a wide margin, so the CPU's are the ones to expect."""
    asked = request("a", [5, 6, 7], seed=8, max_tokens=9, **NOISY)
    events = answers(build(pair, drafts=False), asked)["a"].events
    in_order = build(pair, async_scheduling=False)
    device = backends.select("triton", monkeypatch)
    small = {"max_batch_size": 1, "max_batch_tokens": 4, "kv_cache_gb": 0.01, "dtype": "float32"}
    engine = build(pair, device=device, **small)
    engine.scheduler.speculator._max_model_draft = 2
    worker = engine.executor.worker
    worker.sampler._draw = worker.drafter._draw = mock.Mock(side_effect=AssertionError)
    seen, log = watch_verified(engine), watch_the_device(engine)
    assert answers(engine, asked)["a"].events == events
    assert after_rejections(seen) and any(draft.rejected < 2 for _, draft, _ in seen[:-1])
    assert phases(log)[1] == "DDS"
    for before, draft, _ in seen:
        assert draft.tokens == drafts_in_order(in_order, asked, events, before, len(draft.tokens))
