"""Paging, sizing and prefix reuse follow from each layer's cache spec."""

import functools
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dovetail_engine
from dovetail_engine.models.registry import FAMILIES
from tests import tiny
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, run, submit
from tests.engine.staging import staged_engine

WINDOW = 64
LAYER_GIB = 2 * 2 * 12 * 4 / 2**30  # One token in one layer.
LONG = {"max_position_embeddings": 1024}
MODELS = {
    "sliding": ("mistral", LONG | {"sliding_window": WINDOW}),
    # One full layer and three that slide make four groups, which share one buffer.
    "mixed": (
        "qwen2",
        LONG | tiny.SLIDING | {"num_hidden_layers": 4, "max_window_layers": 1},
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(
        lambda name: tiny.save_random(tmp_path_factory.mktemp(name), *MODELS[name])
    )


def held_tokens(engine):
    """The room in the pages that sequences hold."""
    return (engine.capacity.pages - engine.scheduler.cache.pool.free) * engine.capacity.page_size


def most_held(engine, asked):
    peak, execute = [0], engine.executor.execute
    engine.executor.execute = lambda step: peak.append(held_tokens(engine)) or execute(step)
    answers(engine, asked)
    return max(peak)


@pytest.mark.parametrize(("prompt", "chunk"), [(1, 288), (9 * WINDOW, 16)])
def test_a_sequence_of_ten_windows_holds_about_one(model, prompt, chunk):
    engine = engine_for(model("sliding"), max_batch_tokens=chunk)
    asked = request("a", random_prompt(prompt), max_tokens=10 * WINDOW - prompt)
    spare = engine.capacity.page_size * (1 if prompt == 1 else 2)
    assert WINDOW <= most_held(engine, asked) <= WINDOW + spare


def test_only_the_full_layer_of_a_mixed_model_keeps_every_page(model):
    engine = engine_for(model("mixed"))
    page, peak = engine.capacity.page_size, most_held(engine, request("a", [5], max_tokens=640))
    assert 640 + 3 * page <= peak <= 640 + 3 * 2 * page


@pytest.mark.parametrize(("name", "layer_tokens"), [("sliding", 2 * 160), ("mixed", 1024 + 3 * 64)])
def test_a_cache_smaller_than_the_context_gives_transformers_logits(model, name, layer_tokens):
    options = {"kv_cache_gb": layer_tokens * LAYER_GIB, "max_batch_tokens": 20}
    engine, prompt = engine_for(model(name), max_model_len=1024, **options), random_prompt(600)
    result = run(engine, request("a", prompt, max_tokens=40))["a"]
    expected = tiny.transformers_logits(model(name), prompt + result.tokens[:-1])
    expected = expected[599:, : engine.vocabulary.size]
    torch.testing.assert_close(torch.stack(result.logits), expected, rtol=1e-4, atol=1e-4)


def test_a_prefix_hits_if_just_its_last_window_is_still_cached(model):
    engine = engine_for(model("sliding"), kv_cache_gb=2 * 192 * LAYER_GIB, max_batch_tokens=32)
    asked = request("a", random_prompt(641), max_tokens=1)
    cold, warm = (run(engine, asked)["a"] for _ in range(2))
    assert (cold.outputs[0].cached_tokens, warm.outputs[0].cached_tokens) == (0, 640)
    assert torch.equal(cold.logits[0], warm.logits[0])
    # The pages that a shorter prefix would need have been reused.
    shorter = run(engine, request("a", asked.prompt[:321], max_tokens=1))["a"]
    assert shorter.outputs[0].cached_tokens == 0


def test_freed_pages_change_no_event_under_preemption_drafts_and_stages(model):
    roomy = functools.cache(lambda name: engine_for(model(name), prefix_cache=False, threads=1))
    counts = ["prefix_cache_hits", "num_preemptions", "spec_decode_num_accepted_tokens"]
    seen = dict.fromkeys(counts, 0)

    @settings(max_examples=15)
    @given(
        name=st.sampled_from([*MODELS]),
        shapes=st.lists(
            st.tuples(st.sampled_from([1, 33, 100, 190]), st.sampled_from([3, 60])),
            min_size=3,
            max_size=6,
        ),
        chunk=st.sampled_from([7, 30]),
        stages=st.sampled_from([1, 2]),
    )
    def check(name, shapes, chunk, stages):
        few = {"allowed_token_ids": [60, 61], "logprobs": 2}  # So drafts are often right.
        requests = [
            request(str(i), random_prompt(190, i % 2)[:length], i, max_tokens=wanted, **few)
            for i, (length, wanted) in enumerate(shapes)
        ]
        layer_tokens = 2 * 192 // stages if name == "sliding" else 256 + 3 * 96
        options = {"max_batch_tokens": chunk, "max_model_len": 256, "speculation": "ngram"}
        engine, _ = staged_engine(
            model(name), stages=stages, kv_cache_gb=layer_tokens * LAYER_GIB, threads=1, **options
        )
        engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
        results = answers(engine, *requests)
        for key, expected in answers(roomy(name), *requests).items():
            assert results[key].events == expected.events
        assert held_tokens(engine) == 0
        for count in seen:
            seen[count] += metric(engine, f"{count}_total")

    check()
    assert all(seen.values()), seen


def test_an_aborted_sequence_gives_back_the_pages_of_every_group(model):
    engine = engine_for(model("mixed"), max_batch_tokens=30)
    submit(engine, request("a", random_prompt(200)))
    for _ in range(3):
        engine.step()
    assert held_tokens(engine) > 200
    engine.abort("a")
    assert held_tokens(engine) == 0


def test_nothing_outside_the_models_and_the_text_formats_names_a_family():
    names = re.compile("|".join(family.model_type for family in FAMILIES), re.IGNORECASE)
    root = Path(dovetail_engine.__file__).parent
    files = [
        f for part in ("core", "cache", "executor", "worker") for f in (root / part).glob("*.py")
    ]
    assert len(files) > 20
    assert [file.name for file in files if names.search(file.read_text())] == []
