"""Adapters that a trainer loads and unloads by name."""

import os
import shutil

import pytest

from tests.adapters import save_adapter
from tests.serve.trainer import body_for, seen_in

LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"


@pytest.fixture(autouse=True)
def adapters(trainer):
    for seed, name in enumerate("ab"):
        if not (trainer.root / name).exists():
            save_adapter(trainer.root / name, trainer.root / "base", seed=seed)
    yield
    trainer.server.post(UNLOAD, lora_name="policy")


def names(trainer):
    return [card["id"] for card in trainer.server.http.get("/v1/models").json()["data"]]


def test_an_adapter_is_served_from_its_load_to_its_unload_though_its_files_go(trainer):
    saved = shutil.copytree(trainer.root / "a", trainer.root / ".vllm_lora" / "policy")
    for _ in range(2):
        trainer.call(LOAD, lora_name="policy", lora_path=str(saved), load_inplace=False)
    shutil.rmtree(saved)
    assert names(trainer) == ["tiny", "policy"]
    with trainer.slow_stream(model="policy") as running:
        trainer.call(UNLOAD, lora_name="policy")
    assert seen_in(running.result()) == trainer.fresh("base", adapter="a") != trainer.answer()
    assert names(trainer) == ["tiny"]
    trainer.refusal("/v1/completions", 404, **body_for(1, model="policy"))
    assert "No adapter" in trainer.refusal(UNLOAD, 404, lora_name="policy")


def test_a_name_takes_other_files_only_in_place_and_they_get_no_old_pages(trainer):
    trainer.call(LOAD, lora_name="policy", lora_path="a")
    trainer.answer(model="policy")
    assert "load_inplace" in trainer.refusal(LOAD, lora_name="policy", lora_path="b")
    trainer.call("/load_lora_adapter", lora_name="policy", lora_path="b", load_inplace=True)
    assert trainer.answer(model="policy") == trainer.fresh("base", adapter="b")
    trainer.update(trainer.step(1))
    assert trainer.answer(model="policy") == trainer.fresh(trainer.step(1), adapter="b")


def test_a_bad_adapter_or_name_is_refused_and_the_old_adapter_stays(trainer):
    trainer.call(LOAD, lora_name="policy", lora_path="a")
    cut = shutil.copytree(trainer.root / "b", trainer.root / "cut")
    os.truncate(cut / "adapter_model.safetensors", 5000)
    save_adapter(trainer.root / "wide", trainer.root / "base", r=65)
    copies = trainer.copies("adapters")
    for path, cause in [
        ("cut", "cut short"),
        ("wide", "max_lora_rank is 64"),
        ("base", "adapter_config.json cannot be read"),
    ]:
        assert cause in trainer.refusal(LOAD, lora_name="policy", lora_path=path, load_inplace=True)
    for name, cause in [("tiny", "taken by a model"), ("", "at least 1"), ("a\nb", "one line")]:
        assert cause in trainer.refusal(LOAD, lora_name=name, lora_path="b", load_inplace=True)
    assert trainer.copies("adapters") == copies
    assert trainer.answer(model="policy") == trainer.fresh("base", adapter="a")


def test_a_name_is_never_a_path(trainer):
    trainer.call(LOAD, lora_name="../x/..", lora_path="a")
    assert trainer.answer(model="../x/..") == trainer.fresh("base", adapter="a")
    trainer.call(UNLOAD, lora_name="../x/..")


def test_only_the_last_unloaded_adapters_keep_their_copies(trainer, monkeypatch):
    monkeypatch.setattr("dovetail_serve.ingress.control.controller._RETIRED_ADAPTERS", 1)
    for name in "ab":
        trainer.call(LOAD, lora_name="policy", lora_path=name)
        trainer.call(UNLOAD, lora_name="policy")
    assert len(trainer.copies("adapters")) == 1
