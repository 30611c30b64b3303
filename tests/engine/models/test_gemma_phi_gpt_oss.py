"""What is peculiar to gpt-oss, Phi and Gemma, and the layouts in which they are published."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.reference.linear import round_to_int8
from tests import backends, tiny
from tests.engine.driving import engine_for, random_prompt, request, run
from tests.engine.models.oracle import (
    SMALL,
    assert_gives_rounded_logits,
    assert_gives_transformers_logits,
)
from tests.engine.staging import staged_engine


def first_logits(folder, **options):
    engine = engine_for(folder, **options)
    return run(engine, request("a", random_prompt(13), max_tokens=1))["a"].logits[0][:300]


@pytest.mark.parametrize("window", [16, 17, None])
def test_phi_takes_its_short_factors_for_a_short_prompt(tiny_model, window):
    folder = tiny_model("phi3")
    expected = tiny.transformers_logits(folder, random_prompt(13))[-1, :300]
    torch.testing.assert_close(
        first_logits(folder, max_model_len=window), expected, rtol=0, atol=5e-5
    )


@pytest.mark.parametrize(
    ("variant", "prefix", "tower"),
    [
        ("gemma3", "language_model.model.", "vision_tower.encoder.weight"),
        ("gemma4", "model.language_model.", "model.audio_tower.layers.0.weight"),
        ("gemma4-unified", "model.language_model.", "model.vision_embedder.patch_dense.weight"),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text_model(
    tiny_model, tmp_path, variant, prefix, tower
):
    extra = {tower: torch.ones(3)}
    if variant == "gemma4":  # Published E2B and E4B have tensors that their sharing layers lack.
        extra[f"{prefix}layers.3.self_attn.k_proj.weight"] = torch.ones(64, 48)
    published = tiny.save_multimodal(tmp_path, tiny_model(variant), prefix, extra)
    assert torch.equal(first_logits(published), first_logits(tiny_model(variant)))


def test_gemma_4s_published_keys_for_its_full_layers_are_read(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gemma4-experts"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(first_logits(folder), first_logits(tiny_model("gemma4-experts")))


def test_heads_of_512_give_transformers_logits(tmp_path):
    kind, options = tiny.OTHERS["gemma4-unified"]
    folder = tiny.save_random(tmp_path, kind, options | {"global_head_dim": 512}, torch.bfloat16)
    assert_gives_rounded_logits(folder)


def test_a_layer_that_shares_keys_and_values_takes_no_cache(tiny_model):
    engine = engine_for(tiny_model("gemma4"), kv_cache_gb=1e-3)
    token_bytes = 2 * 2 * (16 + 32) * 4
    assert engine.capacity.pages == int(1e-3 * 2**30) // (token_bytes * engine.capacity.page_size)
    with pytest.raises(ModelError, match="cannot be split"):
        staged_engine(tiny_model("gemma4"), stages=2)


def save_mxfp4(source, packed, floats):
    """gpt-oss's published layout with random codes, and its twin as transformers decodes it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(source / "model.safetensors")
    ours = dict(tensors)
    theirs = dict(tensors)
    options = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = ours.pop(name).shape
        shape = (experts, rows, columns // 32)
        ours[f"{name}_blocks"] = blocks = torch.randint(256, (*shape, 16), **options)
        ours[f"{name}_scales"] = scales = torch.randint(121, 125, shape, **options)
        theirs[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    for folder, stored in [(packed, ours), (floats, theirs)]:
        shutil.copytree(source, folder)
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (packed / "config.json").write_text(json.dumps(config))


def test_mxfp4_experts_stay_packed_and_give_transformers_logits(tmp_path):
    source = tiny.save_model(tmp_path / "source", "gpt_oss", dtype=torch.bfloat16)
    save_mxfp4(source, tmp_path / "packed", tmp_path / "floats")
    rounding = {"experts": round_to_int8}
    assert_gives_rounded_logits(tmp_path / "packed", tmp_path / "floats", rounding=rounding)


def test_so_do_they_on_the_triton_kernels(tiny_model, tmp_path, monkeypatch):
    save_mxfp4(tiny_model("gpt_oss"), tmp_path / "packed", tmp_path / "floats")
    engine = engine_for(tmp_path / "packed", device=backends.select("triton", monkeypatch), **SMALL)
    (stack,) = engine.executor.worker.model.layers[0].mlp._gate_up
    assert stack.scheme.code == "e2m1"
    assert_gives_transformers_logits(engine, tmp_path / "floats", 1e-3)
