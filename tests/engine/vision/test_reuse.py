"""What is kept of images, what is never shared, and how the tower leaves room for others."""

import hashlib
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch

from dovetail_engine.images import files
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY, RequestError
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.vision.chats import chat_request, picture, user

FIRST, TWIN = picture(64, 64, 1), picture(64, 64, 2)
TOKENS = 10 * 16
"""Nine tiles and an overview."""


def made(engine):
    return metric(engine, "image_tokens_total")


def text(name="text", tokens=8):
    return request(name, random_prompt(9), max_tokens=tokens)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_later_turn_neither_decodes_nor_runs_the_tower(tiny_vision, prefix_cache):
    folder = tiny_vision()
    engine = engine_for(folder, prefix_cache=prefix_cache)
    answers(engine, chat_request(folder, "first", user(FIRST, "what")))
    assert made(engine) == TOKENS
    later = user(FIRST, "what"), {"role": "assistant", "content": "a fox"}, user("why")
    with mock.patch.object(files, "decode", side_effect=AssertionError):
        result = answers(engine, chat_request(folder, "later", *later))["later"]
    assert len(result.tokens) == 6 and made(engine) == TOKENS
    assert (result.outputs[0].cached_tokens > TOKENS) == prefix_cache


def test_choices_of_one_prompt_share_a_run_of_the_tower(tiny_vision):
    engine = engine_for(folder := tiny_vision(), prefix_cache=False)
    asked = chat_request(folder, "a", user(FIRST), n=3)
    answers(engine, *(replace(asked, index=index) for index in range(3)))
    assert made(engine) == TOKENS


@pytest.mark.parametrize("variant", ["idefics3", "qwen3_5"])
def test_two_images_of_one_size_share_no_page_state_features_or_replay(tiny_vision, variant):
    folder = tiny_vision(variant)
    engine = engine_for(folder, replay_cache_mb=1)
    first, twin = (chat_request(folder, "a", user(each), temperature=0) for each in (FIRST, TWIN))
    assert first.prompt == twin.prompt
    before = answers(engine, first)["a"]
    tokens = made(engine)
    result = answers(engine, twin)["a"]
    assert result.events == answers(engine_for(folder), twin)["a"].events != before.events
    assert result.outputs[0].cached_tokens == 0 and made(engine) == 2 * tokens
    assert answers(engine, first)["a"].events == before.events
    assert metric(engine, "replayed_tokens_total") == 6


def test_another_salt_shares_nothing(tiny_vision):
    engine = engine_for(folder := tiny_vision())
    with mock.patch.object(files, "decode", wraps=files.decode) as decode:
        for salt in "one", "two":
            answers(engine, chat_request(folder, "a", user(FIRST), cache_salt=salt))
    assert (decode.call_count, made(engine)) == (2, 2 * TOKENS)


def test_a_stream_gets_a_token_after_every_turn_of_the_tower(tiny_vision):
    engine = engine_for(folder := tiny_vision(), paced=True)
    submit(engine, text(tokens=400))
    engine.step()
    submit(engine, chat_request(folder, "image", user(FIRST)))
    clock = iter(range(10**6))
    ticking = mock.Mock(monotonic=lambda: 0.05 * next(clock))
    steps = []
    with (
        mock.patch("dovetail_engine.core.tower_scheduler.time", ticking),
        mock.patch("dovetail_engine.worker.tower_runner.time", ticking),
    ):
        while "image" not in (names := [output.request_id for output in engine.step()]):
            steps.append(names)
    assert len(steps) >= 30 and all(names == ["text"] for names in steps)


def test_requests_take_turns_with_the_tower_an_image_at_a_time(tiny_vision, monkeypatch):
    monkeypatch.setattr("dovetail_engine.core.tower_scheduler.PREFILL_SECONDS", 0.0005)
    engine = engine_for(folder := tiny_vision())
    many = chat_request(folder, "many", user(*(picture(64, 64, seed) for seed in range(3, 7))))
    submit(engine, many, chat_request(folder, "one", user(FIRST)))
    while not (outputs := engine.step()):
        pass
    assert outputs[0].request_id == "one" and made(engine) < 4 * TOKENS


def test_steps_go_on_while_an_image_is_decoded_again(tiny_vision, monkeypatch):
    monkeypatch.setattr("dovetail_engine.images.pixels._KEPT_BYTES", 0)
    engine = engine_for(folder := tiny_vision())
    submit(engine, chat_request(folder, "image", user(FIRST)), text())
    release, decode = threading.Event(), files.decode
    monkeypatch.setattr(files, "decode", lambda *given: release.wait(60) and decode(*given))
    assert [o.request_id for _ in range(10) for o in engine.step()] == ["text"] * 8
    release.set()
    assert len(answers(engine)["image"].tokens) == 6


def test_a_file_that_is_cut_off_is_refused_each_time_by_its_own_field(tiny_vision):
    engine = engine_for(folder := tiny_vision())
    whole = chat_request(folder, "a", user(FIRST))
    data = whole.images[0].data[:-400]
    cut = replace(whole.images[0], data=data, digest=hashlib.sha256(data).digest())
    for param in "here", "there":
        with pytest.raises(RequestError, match=param):
            engine.prepare(replace(whole, images=[replace(cut, param=param)]))
    assert len(answers(engine, whole)["a"].tokens) == 6


def test_an_engine_with_no_tower_refuses_an_image(tiny_vision):
    engine = engine_for(folder := tiny_vision(), language_model_only=True)
    with pytest.raises(RequestError, match="no vision tower is loaded"):
        engine.prepare(chat_request(folder, "a", user(FIRST)))


@pytest.mark.parametrize("beside", [[], [text()]], ids=["alone", "beside a stream"])
def test_a_tower_that_runs_out_of_memory_fails_only_its_request(tiny_vision, beside):
    engine = engine_for(folder := tiny_vision())
    asked = chat_request(folder, "image", user(FIRST))
    tower = engine.executor.worker.tower.tower
    with mock.patch.object(tower, "project", side_effect=torch.OutOfMemoryError):
        results = answers(engine, asked, *beside)
    (output,) = results.pop("image").outputs
    assert (output.finish_reason, output.stop_reason) == ("error", OUT_OF_DEVICE_MEMORY)
    assert [len(result.tokens) for result in results.values()] == [8] * len(beside)
    expected = answers(engine_for(folder), asked)["image"].events
    assert answers(engine, asked)["image"].events == expected
