"""An answer about images has the same bits however it is computed."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests import backends, tiny
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.ranks.splitting import events, split_engine
from tests.engine.spec_decode.test_model_drafts import counts, eager
from tests.engine.staging import staged_engine
from tests.engine.vision.chats import chat_request, picture, user
from tests.tiny_vision import VARIANTS, save_model

QUICK = ["qwen3_5", "gemma3"]
FAMILIES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in VARIANTS
]
SMALL = {"threads": 1, "kv_cache_gb": 0.02, "max_batch_size": 8}
WIDE, TALL, TWIN = picture(90, 41, 1), picture(23, 57, 2), picture(90, 41, 3)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A family's folder in bf16, some requests, and what each gets alone with no cache."""

    @functools.cache
    def serve(variant):
        folder = save_model(tmp_path_factory.mktemp(variant), variant, dtype=torch.bfloat16)
        ask = functools.partial(chat_request, folder, max_tokens=9, temperature=4)
        asked = [
            ask("two", user("the quick brown", WIDE, "fox", TALL, "jumps")),
            ask("twin", user("the quick brown", TWIN, "fox", TALL, "jumps")),
            ask("moved", user("the lazy dog while the", TALL, WIDE)),
            ask("twice", user(WIDE, WIDE), frequency_penalty=0.5),
            request("text", random_prompt(70), max_tokens=30, logprobs=2, temperature=4),
            request("placeholders", [300] * 40, max_tokens=3, logprobs=2),
        ]
        alone = engine_for(folder, prefix_cache=False, max_batch_tokens=1024, **SMALL)
        return folder, asked, [events(alone, [each])[0] for each in asked]

    return serve


@pytest.mark.parametrize("variant", FAMILIES)
def test_batched_chunked_and_cached(served, variant):
    folder, asked, expected = served(variant)
    assert asked[0].prompt == asked[1].prompt and expected[0] != expected[1]
    engine = engine_for(folder, max_batch_tokens=23, **SMALL | {"threads": 2})
    assert events(engine, asked) == expected
    assert events(engine, asked[::-1]) == expected[::-1]
    assert metric(engine, "prefix_cache_hits_total") > 0


@pytest.mark.parametrize("variant", FAMILIES)
@settings(max_examples=8)
@given(data=st.data())
def test_any_arrivals_with_little_memory_and_short_turns(served, monkeypatch, variant, data):
    """Sequences are preempted or aborted, features are dropped, and a tile takes many steps."""
    folder, asked, expected = served(variant)
    monkeypatch.setattr("dovetail_engine.worker.tower_runner._FEATURE_BYTES", 0)
    monkeypatch.setattr("dovetail_engine.images.pixels._KEPT_BYTES", 0)
    monkeypatch.setattr("dovetail_engine.core.tower_scheduler.PREFILL_SECONDS", 0.0005)
    engine = engine_for(
        folder,
        paced=data.draw(st.booleans()),
        async_scheduling=data.draw(st.booleans()),
        prefix_cache=data.draw(st.booleans()),
        max_batch_tokens=data.draw(st.integers(8, 150)),
        **SMALL | {"max_batch_size": data.draw(st.integers(2, 4))},
    )
    outputs = []
    for each in data.draw(st.permutations(asked)):
        urgent = replace(each, params=replace(each.params, priority=data.draw(st.integers(0, 2))))
        outputs += submit(engine, replace(each, id="aborted"), urgent)
        for _ in range(data.draw(st.integers(0, 12))):
            outputs += engine.step()
        engine.abort("aborted")
    while engine.load:
        outputs += engine.step()
    assert [[o.event for o in outputs if o.request_id == each.id] for each in asked] == expected
    tower = engine.executor.worker.tower
    assert sum(map(len, tower.features.values())) <= tower.feature_rows


@pytest.mark.parametrize("variant", FAMILIES)
def test_an_answer_goes_on_from_its_events_on_another_engine(served, variant):
    folder, asked, expected = served(variant)
    resumed = replace(asked[0], events=tuple(expected[0][:4]), delivered=4)
    assert events(engine_for(folder, **SMALL), [resumed]) == [expected[0][4:]]


@pytest.mark.parametrize("variant", FAMILIES)
def test_split_over_ranks_and_stages(served, variant):
    folder, asked, expected = served(variant)
    stages = 1 if variant == "gemma4" else 2  # Its layers share keys and values.
    with split_engine(folder, 2, stages=stages, max_batch_tokens=60) as engine:
        assert events(engine, asked) == expected
    assert events(staged_engine(folder, stages=stages, **SMALL)[0], asked) == expected


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize("ahead", [False, True])
def test_drafted_by_a_model_that_sees_no_image(served, variant, ahead):
    folder, asked, _ = served(variant)
    asked = [replace(each, params=replace(each.params, max_tokens=40)) for each in asked[:2]]
    drafting = {"speculation": "auto", "draft_model": folder, "async_scheduling": ahead}
    engine = eager(engine_for(folder, **SMALL, **drafting))
    assert events(engine, asked) == events(engine_for(folder, **SMALL), asked)
    accepted, drafted = counts(engine)
    assert 0 < accepted <= drafted


@pytest.mark.parametrize("ahead", [False, True])
def test_drafted_by_the_multi_token_head(tmp_path, ahead):
    folder = save_model(tmp_path / "model", "qwen3_5")
    text = tiny.add_mtp(tiny.save_model(tmp_path / "text", "qwen3_5"))
    head = {k: v for k, v in load_file(text / "model.safetensors").items() if k.startswith("mtp.")}
    save_file(load_file(folder / "model.safetensors") | head, tmp_path / "both", {"format": "pt"})
    (tmp_path / "both").replace(folder / "model.safetensors")
    asked = [chat_request(folder, "a", user(WIDE, "fox", TALL), max_tokens=60, temperature=3)]
    engine = eager(engine_for(folder, speculation="mtp", async_scheduling=ahead, **SMALL))
    assert events(engine, asked) == events(engine_for(folder, **SMALL), asked)
    accepted, drafted = counts(engine)
    assert 0 < accepted < drafted


@pytest.mark.parametrize("variant", FAMILIES)
def test_text_has_the_same_bits_without_the_tower(served, variant):
    folder, asked, expected = served(variant)
    engine = engine_for(folder, language_model_only=True, **SMALL)
    assert engine.executor.worker.tower is None
    assert events(engine, asked[-2:]) == expected[-2:]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["idefics3", "qwen3_5", "gemma3", "gemma4-two-way"])
def test_the_triton_back_end_alone_batched_and_cached(served, monkeypatch, variant):
    folder, *_ = served(variant)
    options = SMALL | {"device": backends.select("triton", monkeypatch), "max_batch_size": 2}
    asked = [
        chat_request(folder, "image", user("the", picture(20, 9), "fox"), max_tokens=3),
        request("text", random_prompt(21), max_tokens=3, logprobs=2),
    ]
    expected = events(engine_for(folder, max_batch_tokens=256, **options), asked[:1])
    text_only = engine_for(folder, language_model_only=True, max_batch_tokens=32, **options)
    expected += events(text_only, asked[1:])
    engine = engine_for(folder, max_batch_tokens=30, async_scheduling=True, **options)
    assert events(engine, asked) == expected
    assert answers(engine, asked[0])["image"].events == expected[0]
