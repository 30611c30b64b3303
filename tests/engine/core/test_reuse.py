"""Prefix cache, replay, drafts and stages save work, and never change an event."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.spec_decode.drafters import DRAFTERS, DraftToken
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.mixed import MIXED_PARAMS
from tests.engine.staging import staged_engine

TOKEN_BYTES = 2 * 5 * 2 * 12 * 4
KINDS = [
    *MIXED_PARAMS,
    {"allowed_token_ids": [60, 61], "logprobs": 2},
    {"allowed_token_ids": [60, 61, 62], "frequency_penalty": 0.05, "stop": "]]]]"},
    {"structured_outputs": {"regex": "(ab|cd){4,9}!"}},
    {"temperature": 0, "thinking_token_budget": 9, "confidence_stop": {"min_thinking_tokens": 2}},
    {"adaptive_sampling": True, "top_k": 3},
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
    turn = Turn("inside") if "thinking_token_budget" in params else None
    return replace(request("", prompt, **params), seed=params["seed"] or 2, turn=turn)


SETTINGS = st.fixed_dictionaries(
    {
        "prefix_cache": st.booleans(),
        "replay_cache_mb": st.sampled_from([1, 0, 0.002]),
        "speculation": st.sampled_from(["ngram", "off"]),
        "max_batch_tokens": st.sampled_from([288, 7, 30]),
        "max_batch_size": st.sampled_from([32, 3]),
        "kv_cache_gb": st.sampled_from([n * TOKEN_BYTES / 2**30 for n in (160, 2048)]),
        "stages": st.sampled_from([1, 1, 2, 3]),
    }
)


@pytest.fixture(scope="module")
def plain(tiny_model):
    return engine_for(tiny_model("llama-deep"), prefix_cache=False, threads=1, **PLUGINS)


def visible(outputs):
    return [output._replace(cached_tokens=0) for output in outputs]


def test_any_mix_of_requests_and_settings_gives_the_plain_engines_events(tiny_model, plain):
    counts = ["prefix_cache_hits", "replayed_tokens", "num_preemptions"]
    seen = dict.fromkeys([*counts, "spec_decode_num_accepted_tokens"], 0)

    @given(
        SETTINGS, st.lists(requests(), min_size=2, max_size=6), st.randoms(use_true_random=False)
    )
    @settings(max_examples=60)
    def check(options, first, random):
        folder = tiny_model("llama-deep")
        engine, _ = staged_engine(folder, max_model_len=128, threads=1, **options | PLUGINS)
        if engine.scheduler.speculator:  # Rows as good as free, whatever this machine's speed.
            engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
        again = [replace(r, params=replace(r.params, max_tokens=30)) for r in first]
        mix = [replace(r, id=str(i)) for i, r in enumerate(first + again)]
        arriving, outputs, dropped = list(mix), [], random.choice(mix).id
        while arriving or engine.load:
            # Requests arrive at any step, but the first repeat waits until the engine is idle.
            early = len(arriving) != len(again) and random.random() < 0.7
            if arriving and (early or not engine.load):
                outputs += submit(engine, arriving.pop(0))
            if sum(output.request_id == dropped for output in outputs) > 3:
                engine.abort(dropped)
            outputs += engine.step()
        for name, expected in answers(plain, *mix).items():
            got = visible(output for output in outputs if output.request_id == name)
            assert got == (expected.outputs[: len(got)] if name == dropped else expected.outputs)
        assert engine.scheduler.cache.pool.free == engine.capacity.pages
        for name in seen:
            seen[name] += metric(engine, f"{name}_total")

    check()
    assert all(seen.values()), seen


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

    monkeypatch.setitem(DRAFTERS, "ngram", WrongEverySeventh)
    engine = engine_for(tiny_model("llama-deep"), speculation="ngram", threads=1, **PLUGINS)
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    assert answers(engine, asked)["a"].outputs == expected.outputs
    assert metric(engine, "forward_seconds_count") <= len(expected.tokens) // 7 + 3
