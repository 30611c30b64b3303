"""Towers under adapters and updates, and checkpoints whose towers cannot be served."""

import json
import re
import shutil

import peft
import pytest
import torch

from dovetail_engine import LLM, ModelError, SamplingParams
from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.tensor_names import tower_name
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.options import EngineOptions
from tests.engine.driving import answers, engine_for, metric, run
from tests.engine.vision.chats import (
    chat_request,
    load_reference,
    picture,
    reference_logits,
    user,
)
from tests.tiny_vision import VARIANTS
from tests.training import changed, trained

PICTURE = picture(40, 25)
CHAT = [user(PICTURE, "the fox")]
TEXT = [user("the fox")]
PARAMS = SamplingParams(seed=3, logprobs=2, max_tokens=4, ignore_eos=True)


def cases(*quick):
    return [
        pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in VARIANTS
    ]


def save_adapter(folder, base, **config):
    torch.manual_seed(0)
    model = load_reference(base)
    linears = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear]
    config = {"target_modules": [name for name in linears if name != "lm_head"]} | config
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model.base_model.model


def with_adapter(folder, adapter):
    options = {"lora_modules": {"tuned": str(adapter)}, "precision": "precise"}
    processor = InputProcessor.load(Checkpoint(str(folder)), EngineOptions(**options))
    return engine_for(folder, **options), processor.for_adapter("tuned")


@pytest.mark.parametrize(
    "variant",
    [
        "gemma4",
        *(pytest.param(v, marks=pytest.mark.slow) for v in ("idefics3", "qwen3_5", "gemma3")),
    ],
)
def test_an_adapter_on_the_tower_gives_pefts_logits_beside_the_base(tiny_vision, tmp_path, variant):
    folder = tiny_vision(variant)
    tuned_model = save_adapter(tmp_path, folder)
    engine, processor = with_adapter(folder, tmp_path)
    base = chat_request(folder, "base", *CHAT, logit_bias={300: -100})
    tuned = chat_request(folder, "tuned", *CHAT, processor=processor, logit_bias={300: -100})
    results = run(engine, base, tuned)
    for asked, model in (base, load_reference(folder)), (tuned, tuned_model):
        result = results[asked.id]
        logits = torch.stack(result.logits)
        expected = reference_logits(model, folder, asked.prompt, result.tokens, [PICTURE])
        torch.testing.assert_close(logits, expected[:, : logits.shape[1]], rtol=0, atol=5e-4)


def test_an_adapter_for_the_text_model_shares_the_bases_features(tiny_vision, tmp_path):
    save_adapter(tmp_path, folder := tiny_vision(), target_modules=["gate_proj"])
    engine, processor = with_adapter(folder, tmp_path)
    base = answers(engine, chat_request(folder, "a", *CHAT))["a"]
    made = metric(engine, "image_tokens_total")
    tuned = answers(engine, chat_request(folder, "a", *CHAT, processor=processor))["a"]
    assert tuned.events != base.events and metric(engine, "image_tokens_total") == made


def test_an_adapter_that_replaces_a_part_of_the_tower_serves_only_text(tiny_vision, tmp_path):
    folder = tiny_vision()
    save_adapter(tmp_path, folder, target_modules=["gate_proj"], modules_to_save=["connector"])
    engine, processor = with_adapter(folder, tmp_path)
    assert answers(engine, chat_request(folder, "a", *TEXT, processor=processor))["a"].tokens
    with pytest.raises(RequestError, match=r"modules_to_save replaces model\.connector"):
        engine.prepare(chat_request(folder, "a", *CHAT, processor=processor))


def answer(llm, messages=CHAT):
    (result,) = llm.chat(messages, PARAMS)
    return result.outputs[0].logprobs, result.system_fingerprint


def without_tower(base, folder):
    return changed(base, folder, lambda all: [*map(all.pop, [*filter(tower_name, all)])])


def with_trained_tower(base, folder):
    def restore_bounds(tensors):
        tensors |= {name: each for name, each in before.items() if re.search("_m(in|ax)$", name)}

    changed(base, folder / "copy", (before := {}).update)
    return changed(trained(base, folder / "all"), folder / "trained", restore_bounds)


@pytest.mark.parametrize("variant", cases("gemma4-two-way"))
def test_an_update_of_the_tower_gives_a_fresh_engines_answer(tiny_vision, tmp_path, variant):
    base = tiny_vision(variant)
    new = with_trained_tower(base, tmp_path)
    llm = LLM(str(base), device="cpu")
    before = answer(llm)
    llm.update_weights(new)
    assert answer(llm) == answer(LLM(str(new), device="cpu"))
    assert answer(llm)[0] != before[0]


def test_an_update_may_leave_out_the_tower_until_one_has_changed_it(tiny_vision, tmp_path):
    base = tiny_vision()
    other = with_trained_tower(base, tmp_path)
    text_only = without_tower(other, tmp_path / "text")
    llm = LLM(str(base), device="cpu")
    before = answer(llm)
    llm.update_weights(without_tower(base, tmp_path / "same"))
    assert answer(llm)[0] == before[0]

    llm.update_weights(text_only)
    beside_another_tower = LLM(str(other), device="cpu")
    beside_another_tower.update_weights(text_only)
    assert answer(llm, TEXT) == answer(beside_another_tower, TEXT)
    assert answer(llm)[1] != answer(beside_another_tower)[1]

    llm.update_weights(other)
    with pytest.raises(ModelError, match="lack the vision tower"):
        llm.update_weights(text_only)


def test_only_an_answer_with_images_has_another_fingerprint(tiny_vision):
    llm = LLM(str(tiny_vision()), device="cpu")
    text_only = LLM(str(tiny_vision()), device="cpu", language_model_only=True)
    assert answer(llm, TEXT) == answer(text_only, TEXT)
    assert answer(llm)[1] != answer(llm, TEXT)[1]


def with_settings(base, folder, name, change):
    shutil.copytree(base, folder)
    settings = json.loads((folder / name).read_text())
    change(settings)
    (folder / name).write_text(json.dumps(settings))
    return folder


FAULTS = {
    "no tensors": (without_tower, "vision tower"),
    "a tensor is missing": (
        lambda *at: changed(*at, lambda all: all.pop("vision_tower.post_layernorm.bias")),
        "vision tower",
    ),
    "another activation": (
        lambda *at: with_settings(
            *at, "config.json", lambda all: all["vision_config"].update(hidden_act="relu")
        ),
        "The activation relu is not supported",
    ),
    "pan and scan": (
        lambda *at: with_settings(
            *at, "preprocessor_config.json", lambda all: all.update(do_pan_and_scan=True)
        ),
        "do_pan_and_scan",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_checkpoint_whose_tower_cannot_run_still_serves_text(tiny_vision, tmp_path, fault):
    spoil, cause = FAULTS[fault]
    base = tiny_vision("gemma3")
    llm = LLM(str(spoil(base, tmp_path / "model")), device="cpu")
    assert answer(llm, TEXT)[0] == answer(LLM(str(base), device="cpu"), TEXT)[0]
    with pytest.raises(RequestError, match=cause):
        answer(llm)


def test_the_older_names_of_a_tower_and_nested_settings_read_the_same(tiny_vision, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if name.startswith("vision_tower.")]:
            tensors[name.replace("tower.", "tower.vision_model.")] = tensors.pop(name)

    base = tiny_vision("gemma3")
    folder = changed(base, tmp_path, rename)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    nested = json.dumps({"image_processor": settings}, indent=2).replace("\n", "\r\n")
    (folder / "processor_config.json").write_text(nested, encoding="utf-8-sig")
    assert answer(LLM(str(folder), device="cpu"))[0] == answer(LLM(str(base), device="cpu"))[0]
