"""Equal fingerprints, requests and seeds mean equal answers."""

import dataclasses
import json
import shutil
from functools import partial

import pytest

from dovetail_engine.fingerprint import ANSWER_SETTINGS, engine_parts
from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.models.registry import FAMILIES
from dovetail_engine.protocol.fingerprint import ARITHMETIC_VERSION
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.worker.device import device_parts
from dovetail_kernels.quantised import SCHEMES
from tests import backends, tiny
from tests.engine import golden

DATED = "{{ strftime_now('%Y') }}" + tiny.TEMPLATE
CHANGING = {
    **{"dtype": "bfloat16", "quantize": "q8_0", "precision": "precise", "max_model_len": 100},
    **{"chat_template": tiny.TEMPLATE + " ", "thinking_budget": 5, "confidence_stop": True},
    **{"thinking_watchdogs": False, "adaptive_sampling": True},
    **{"logits_processors": ["examples.plugins:no_repeats"], "logprobs_mode": "processed_logprobs"},
    "kv_cache_dtype": "fp8",
    "override_generation_config": {"top_k": 3},
    "default_chat_template_kwargs": {"enable_thinking": False},
}
HARMLESS = {
    **{"threads": 1, "max_batch_size": 3, "max_batch_tokens": 9, "kv_cache_gb": 0.1, "stages": 2},
    **{"gpu_memory_utilization": 0.5, "screened_head": True, "prefix_cache": False},
    **{"replay_cache_mb": 0, "speculation": "draft", "draft_model": "any", "max_replicas": 2},
    **{"async_scheduling": True, "sampling_path": "host", "trace_file": "t", "dump_logits": True},
    **{"lora_modules": ["a=b"], "lora_dir": ".", "max_loras": 1, "max_lora_rank": 1},
    "truncate_embeddings": True,
    "return_sampling_mask": True,
    "tuning_dir": "tiles",
    "weight_update_dir": ".",
    "tensor_parallel_size": 2,
    "language_model_only": True,
    "allowed_media_domains": ["example.com"],
    "max_images": 1,
}
DEPENDING = {"revision", "device", "batch_invariant", "chat_template_date", "max_image_tokens"}


def fingerprint(folder, **settings):
    options = EngineOptions(**{"device": "cpu"} | settings)
    checkpoint = Checkpoint(str(folder), None, options.chat_template)
    processor = InputProcessor.load(checkpoint, dataclasses.replace(options, lora_modules=()))
    of_device = device_parts(options, checkpoint.dtype)
    parts = engine_parts(checkpoint, options, processor.max_model_len, of_device)
    return processor.fingerprint(parts)


def golden_case(case):
    """Under `precise` each scheme compiles a kernel of its own, so a few stand for all."""
    _, weights, precision, *_ = case.split()
    repeats = precision == "precise" and weights in SCHEMES.keys() - {"Q8_0", "Q4_K", "UINT4"}
    return pytest.param(case, marks=pytest.mark.slow if repeats else [])


@pytest.mark.parametrize("case", [*map(golden_case, golden.CASES)])
def test_no_bit_changes_unless_the_arithmetics_version_does(case):
    advice = "If this is meant, raise ARITHMETIC_VERSION and run python -m tests.engine.golden."
    assert golden.digest(case) == golden.recorded()[str(ARITHMETIC_VERSION)][case], advice


def test_every_family_has_golden_answers():
    assert {kind for kind, _ in golden.DECODERS.values()} == {f.model_type for f in FAMILIES}


def test_a_setting_changes_it_if_and_only_if_it_can_change_an_answer(tiny_model):
    assert {*CHANGING, *HARMLESS, *DEPENDING} == {f.name for f in dataclasses.fields(EngineOptions)}
    assert set(ANSWER_SETTINGS) <= CHANGING.keys()
    plain = fingerprint(tiny_model())
    changed = {fingerprint(tiny_model(), **{name: value}) for name, value in CHANGING.items()}
    assert len(changed - {plain}) == len(CHANGING)
    idle = {"batch_invariant": True, "chat_template_date": "2001-01-01", "dtype": "float32"}
    assert fingerprint(tiny_model(), **HARMLESS | idle) == plain


def test_the_date_counts_if_the_template_prints_it(tiny_model):
    days = ("2001-01-01", "2001-01-02", None)
    assert (
        len({fingerprint(tiny_model(), chat_template=DATED, chat_template_date=d) for d in days})
        == 3
    )


def test_it_follows_the_files_content_and_not_their_place(tiny_model, tmp_path):
    folder, seen = shutil.copytree(tiny_model(), tmp_path / "copy"), [fingerprint(tiny_model())]
    assert fingerprint(folder) == seen[0]
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    seen.append(fingerprint(folder))
    for name, change in [
        ("config.json", {"rms_norm_eps": 0.1}),
        ("generation_config.json", {"top_k": 5}),
        ("generation_config.json", {"eos_token_id": [1, 9]}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
    ]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
        seen.append(fingerprint(folder))
    assert len(set(seen)) == 6


def test_the_triton_kernels_promise_the_same_bits_unless_told_not_to(tiny_model, monkeypatch):
    on_triton = partial(fingerprint, tiny_model(), device=backends.select("triton", monkeypatch))
    assert "nondeterministic" not in on_triton()
    assert on_triton(batch_invariant=False).endswith("_nondeterministic")
    assert on_triton(precision="precise") != on_triton()
    assert on_triton(kv_cache_dtype="fp8") != on_triton()


def test_each_back_end_follows_its_own_version_alone(tiny_model, monkeypatch):
    def both():
        with monkeypatch.context() as patch:
            on_triton = fingerprint(tiny_model(), device=backends.select("triton", patch))
        return fingerprint(tiny_model()), on_triton

    cpu, triton = both()
    for name, moved in [
        ("ARITHMETIC_VERSION", [True, False]),
        ("TRITON_ARITHMETIC_VERSION", [False, True]),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(f"dovetail_engine.worker.device.{name}", 1000)
            new_cpu, new_triton = both()
        assert [new_cpu != cpu, new_triton != triton] == moved
