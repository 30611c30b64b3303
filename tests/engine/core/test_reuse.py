"""Prefix cache, replay, drafts, stages and running ahead save time, and never change an event."""

import math
from dataclasses import replace
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.spec_decode.drafters import DraftToken
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.mixed import MIXED_PARAMS
from tests.engine.staging import LocalPool, staged_engine

TOKEN_BYTES = 2 * 5 * 2 * 12 * 4
KINDS = [
    *MIXED_PARAMS,
    {"allowed_token_ids": [60, 61], "logprobs": 2},
    {"allowed_token_ids": [60, 61, 62], "frequency_penalty": 0.05, "stop": "]]]]"},
    {"stop": ["e", "aa"]},
    {"ignore_eos": False, "temperature": 2},
    {"structured_outputs": {"regex": "(ab|cd){4,9}!"}},
    {"temperature": 0, "thinking_token_budget": 9, "confidence_stop": {"min_thinking_tokens": 2}},
    {"adaptive_sampling": True, "top_k": 3},
    {
        "adaptive_sampling": True,
        "temperature": 0.3,
        "structured_outputs": {"regex": "([a-z]##){9}"},
    },
    {"temperature": 0, "prompt_logprobs": 0, "max_tokens": 1},
    {"temperature": 0, "prompt_logprobs": 1},
    {"top_k": 2, "logits_processor_args": {"no_repeats": {"size": 4}}},
]
PLUGINS = {"logits_processors": ["examples.plugins:no_repeats"]}


@st.composite
def requests(draw):
    """From few enough choices that prefixes, and whole requests, often recur."""
    prompt = random_prompt(70, draw(st.integers(0, 1)))[: draw(st.sampled_from([1, 16, 33, 70]))]
    params = {"max_tokens": draw(st.sampled_from([6, 25, 40]))} | draw(st.sampled_from(KINDS))
    params |= {"seed": draw(st.sampled_from([1, None])), "cache_salt": draw(st.sampled_from("aab"))}
    # Twelve choices of a few requests fill the largest batch.
    params |= {
        "n": draw(st.sampled_from([1, 1, 1, 2, 12])),
        "logprobs": draw(st.sampled_from([None, 2])),
    }
    turn = Turn("inside") if "thinking_token_budget" in params else None
    return replace(request("", prompt, **params), seed=params["seed"] or 2, turn=turn)


SETTINGS = st.fixed_dictionaries(
    {
        "prefix_cache": st.booleans(),
        "replay_cache_mb": st.sampled_from([1, 0, 0.002]),
        "speculation": st.sampled_from(["ngram", "off"]),
        "max_batch_tokens": st.sampled_from([288, 7, 30]),
        "max_batch_size": st.sampled_from([32, 30, 3]),
        "kv_cache_gb": st.sampled_from([n * TOKEN_BYTES / 2**30 for n in (160, 2048)]),
        "stages": st.sampled_from([1, 1, 1, 2, 3]),
        "async_scheduling": st.sampled_from([True, False]),
    }
)

CROWDED = {"speculation": "ngram", "max_batch_size": 30, "kv_cache_gb": 2048 * TOKEN_BYTES / 2**30}
DRAFTING = request("", [60, 61] * 4, n=12, max_tokens=40, allowed_token_ids=[60, 61])
CROWD = [DRAFTING, DRAFTING, request("", [5, 6], n=12, max_tokens=1, prompt_logprobs=1), DRAFTING]
"""A full batch in which some sequences draft while others score their prompts and draw."""

SQUEEZED = {"async_scheduling": True, "speculation": "ngram", "max_batch_size": 8}
SQUEEZED |= {"kv_cache_gb": 256 * TOKEN_BYTES / 2**30}
EVERY_KIND = [
    replace(
        request("", random_prompt(9 + i, i), i, **{"max_tokens": 40} | kind),
        turn=Turn("inside") if "thinking_token_budget" in kind else None,
    )
    for i, kind in enumerate(KINDS)
]
OUTGROWING_THE_CACHE = [
    request("", random_prompt(3, seed), seed, n=2, max_tokens=120, ignore_eos=True)
    for seed in range(4)
]
LONGER_THAN_A_PAGE = [
    request("", random_prompt(70), max_tokens=20, temperature=temperature) for temperature in (1, 0)
]
"""The greedy one is replayed. So the fixed examples reach every feature, whatever is drawn."""


@pytest.fixture(scope="module")
def plain(tiny_model):
    return engine_for(tiny_model("llama-deep"), prefix_cache=False, threads=1, **PLUGINS)


def with_choices(asked):
    return [replace(asked, index=index) for index in range(asked.params.n)]


def without_figures(asked):
    return replace(asked, params=replace(asked.params, logprobs=None))


def by_choice(outputs):
    return [[o for o in outputs if o.sequence == index] for index in range(12)]


def visible(outputs):
    return [output._replace(cached_tokens=0) for output in outputs]


@pytest.mark.parametrize(
    ("variant", "examples"),
    [
        ("llama-deep", 10),
        ("qwen3_5", 5),
        pytest.param("llama-deep", 60, marks=pytest.mark.slow),
        pytest.param("qwen3_5", 30, marks=pytest.mark.slow),
    ],
)
def test_any_mix_of_requests_and_settings_gives_the_plain_engines_events(
    tiny_model, variant, examples
):
    folder = tiny_model(variant)
    plain = engine_for(folder, prefix_cache=False, threads=1, **PLUGINS)
    counts = ["prefix_cache_hits", "replayed_tokens", "num_preemptions"]
    seen = dict.fromkeys([*counts, "spec_decode_num_accepted_tokens"], 0)
    full_steps_with_drafts, beside_running_ahead = [], set()

    @given(
        SETTINGS, st.lists(requests(), min_size=2, max_size=6), st.randoms(use_true_random=False)
    )
    @example(CROWDED, CROWD, Random(0))
    @example(CROWDED | {"max_batch_size": 3, "stages": 2}, CROWD, Random(1))
    @example(SQUEEZED, EVERY_KIND, Random(2))
    @example(SQUEEZED | {"speculation": "off"}, OUTGROWING_THE_CACHE, Random(4))
    @example(SQUEEZED | {"replay_cache_mb": 1}, LONGER_THAN_A_PAGE, Random(3))
    @settings(max_examples=examples)
    def check(options, first, random):
        pool = LocalPool(PLUGINS["logits_processors"])
        engine, _ = staged_engine(folder, pool, max_model_len=128, threads=1, **options | PLUGINS)
        if engine.scheduler.speculator:  # Rows as good as free, whatever this machine's speed.
            engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
        execute, placeholders = engine.executor.execute, []

        def watch(step):
            drafted = engine._queued.drafts
            if len(step.slots) == options["max_batch_size"] and any(drafted.values()):
                full_steps_with_drafts.append(options["max_batch_size"])
            placeholders.extend(token for token in step.tokens if token < 0)
            execute(step)

        engine.executor.execute = watch
        again = [replace(r, params=replace(r.params, max_tokens=30)) for r in first]
        mix = [replace(r, id=str(i)) for i, r in enumerate(first + again)]
        arriving, outputs, dropped = list(mix), [], random.choice(mix).id
        while arriving or engine.load:
            # Requests arrive at any step, but the first repeat waits until the engine is idle.
            early = len(arriving) != len(again) and random.random() < 0.7
            if arriving and (early or not engine.load):
                outputs += submit(engine, *with_choices(arriving.pop(0)))
            if sum(output.request_id == dropped for output in outputs) > 3:
                engine.abort(dropped)
            outputs += engine.step()
        for asked in mix:
            got = by_choice(visible(o for o in outputs if o.request_id == asked.id))
            expected = answers(plain, *with_choices(asked))[asked.id].outputs
            for choice, whole in zip(got, by_choice(expected), strict=True):
                assert choice == (whole[: len(choice)] if asked.id == dropped else whole)
            if asked.params.logprobs is not None:
                bare = answers(plain, without_figures(asked))[asked.id]
                assert bare.tokens == [o.event.token for o in by_choice(expected)[0]]
        assert engine.scheduler.cache.pool.free == engine.capacity.pages
        if states := engine.scheduler.states:
            assert states.pool.free == engine.capacity.states
        assert len(engine.scheduler.admission.free_slots) == options["max_batch_size"]
        for name in seen:
            seen[name] += (count := metric(engine, f"{name}_total"))
            if count and placeholders:
                beside_running_ahead.add(name)
        if placeholders and metric(engine, "sampled_rows_total", path="pool"):
            beside_running_ahead.add("pool")

    check()
    assert all(seen.values()), seen
    assert full_steps_with_drafts
    assert beside_running_ahead == {*seen, "pool"}


@pytest.mark.parametrize("params", KINDS, ids=lambda params: ",".join(params))
def test_right_and_wrong_guesses_under_each_rule(tiny_model, plain, params, monkeypatch):
    turn = Turn("inside") if "thinking_token_budget" in params else None
    asked = replace(request("a", random_prompt(14), **{"max_tokens": 30} | params), turn=turn)
    expected = answers(plain, asked)["a"]
    truth = [*asked.prompt, *expected.tokens, *[0] * 16]

    class WrongEverySeventh:
        def propose(self, tokens, limit):
            places = range(len(tokens), len(tokens) + limit)
            return [DraftToken(truth[place] + (place % 7 == 0), 1.0) for place in places]

    monkeypatch.setattr("dovetail_engine.core.step.MASK_SECONDS", math.inf)
    monkeypatch.setattr("dovetail_engine.spec_decode.speculator.SuffixDrafter", WrongEverySeventh)
    engine = engine_for(tiny_model("llama-deep"), speculation="ngram", threads=1, **PLUGINS)
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    assert answers(engine, asked)["a"].outputs == expected.outputs
    assert metric(engine, "forward_seconds_count") <= len(expected.tokens) // 7 + 3


@pytest.mark.parametrize(
    ("params", "turn"),
    [
        # The grammar forces two tokens in three, whose entropy would count in the warming run.
        ({"adaptive_sampling": True, "structured_outputs": {"regex": "([a-z]##){40}"}}, None),
        # The one allowed token is forced, and its probability would arm the close.
        (
            {
                "allowed_token_ids": [70],
                "confidence_stop": {"min_thinking_tokens": 1, "threshold": 1e-9, "run_length": 2},
            },
            Turn("inside"),
        ),
    ],
    ids=["adaptive", "confidence"],
)
def test_the_figures_of_forced_tokens_move_no_rule(plain, params, turn):
    def final_rules(logprobs):
        asked = replace(request("a", [5], max_tokens=90, logprobs=logprobs, **params), turn=turn)
        events = answers(plain, asked)["a"].events
        # A model that is sure of everything, as a real one is of punctuation.
        sure = [e if e.entropy is None else e._replace(entropy=0.0) for e in events]
        sequence, _ = plain.prepare(replace(asked, events=sure))
        return [event.token for event in events], [
            vars(r).get("_run") for r in sequence.answer.rules
        ]

    assert final_rules(logprobs=1) == final_rules(logprobs=None)
