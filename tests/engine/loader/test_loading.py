"""Checkpoints are read whole, or refused with the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dovetail_engine import LLM, ModelError, SamplingParams, machine
from dovetail_engine.loader.checkpoint import Checkpoint
from tests import tiny
from tests.engine.driving import engine_for, random_prompt, request, run


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama-biased"), tmp_path / "model")


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if v is not None}))


def first_logits(folder):
    return run(engine_for(folder), request("a", random_prompt(90), max_tokens=1))["a"].logits[0]


def test_the_old_rope_layout_reads_like_the_new(folder):
    expected = first_logits(folder)
    scaling = {k: v for k, v in tiny.LLAMA3.items() if k != "rope_theta"}
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert torch.equal(first_logits(folder), expected)


def test_shards_read_like_one_file(folder, tmp_path):
    sharded = tiny.save_model(tmp_path / "sharded", "llama-biased", max_shard_size="40KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert torch.equal(first_logits(sharded), first_logits(folder))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"quantization_config": {"quant_method": "awq", "version": "gemv"}},
            "awq with the layout gemv",
        ),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq with 3 bits"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantisation bitsandbytes"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "nvfp4-pack"}},
            "the format nvfp4-pack",
        ),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": 7}}, "not valid"),
        ({"num_local_experts": 8}, "LlamaForCausalLM .*MoE.*MixtralForCausalLM"),
        ({"model_type": "deepseek_v3", "n_routed_experts": 8}, "MoE"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"mlp_bias": False}, "no place for.*bias"),
        ({"intermediate_size": 71}, r"gate_proj.weight is \(70, 48\)"),
    ],
)
def test_an_unsupported_or_inconsistent_config_is_refused_by_name(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        engine_for(folder)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "Cannot read.*config.json"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", b"\x40" + bytes(20), "cut short"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_missing_or_broken_file_is_named(folder, file, content, cause):
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    with pytest.raises(ModelError, match=cause):
        engine_for(folder)


def test_code_in_a_model_folder_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]})
    assert len(first_logits(folder)) == 300
    assert not (folder / "ran").exists()


def test_a_tied_head_may_also_be_stored(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    assert torch.equal(first_logits(folder), first_logits(tiny_model("llama")))


def test_every_end_token_of_the_three_files_counts(folder):
    edit_json(folder / "config.json", eos_token_id=[7, 8])
    edit_json(folder / "generation_config.json", eos_token_id=9)
    assert Checkpoint(str(folder)).tokenizer.vocabulary.end_tokens == {1, 7, 8, 9}


def test_unset_sampling_fields_take_the_generation_config(folder):
    edit_json(folder / "generation_config.json", top_k=1, do_sample=True)
    params = [SamplingParams(seed=1, **p) for p in ({}, {"temperature": 0}, {"top_k": 0})]
    unset, greedy, free = (r.outputs[0].token_ids for r in LLM(folder).generate(["a"] * 3, params))
    assert unset == greedy != free


def test_a_default_length_is_lowered_to_fit_and_an_explicit_one_refused(folder, caplog):
    small = 128 * 384 / 2**30
    assert engine_for(folder, kv_cache_gb=small).capacity.max_model_len == 128
    assert "max_model_len is lowered" in caplog.text
    with pytest.raises(ModelError, match="memory for 128 tokens"):
        engine_for(folder, kv_cache_gb=small, max_model_len=200)
    with pytest.raises(ModelError, match="only 512 positions"):
        engine_for(folder, max_model_len=513)


def test_the_default_cache_takes_half_the_memory_shared_among_replicas(folder, monkeypatch):
    weights = Checkpoint(str(folder)).open_weights().bytes_of("", torch.float32)
    monkeypatch.setattr(machine, "available_memory", lambda: weights + 6 * 1024 * 384)
    capacity = engine_for(folder, max_replicas=3).capacity
    assert capacity.pages * capacity.page_size == 1024
    monkeypatch.setattr(machine, "available_memory", lambda: weights - 1)
    with pytest.raises(ModelError, match="Not enough memory"):
        engine_for(folder)


def test_container_limits_count(tmp_path):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1200\nfile 3000\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (machine.available_memory(tmp_path), machine.available_cores(tmp_path)) == (3800, 1)
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.available_memory(tmp_path) > 10**8
