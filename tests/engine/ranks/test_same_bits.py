"""Any number of ranks gives the tokens, logprobs and fingerprint of one, for every family."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests import backends, gguf_files, gguf_twins, tiny
from tests.engine import golden_triton
from tests.engine.driving import metric
from tests.engine.loader import test_quantised_safetensors as quantised
from tests.engine.ranks.splitting import (
    FAMILIES,
    events,
    run_triton_rank,
    save_family,
    split_engine,
    whole_engine,
    with_logprobs,
)
from tests.training import changed

BF16 = torch.bfloat16
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def cases(every, quick):
    return [
        each if each in quick else pytest.param(*each, marks=pytest.mark.slow) for each in every
    ]


def assert_same_bits(model, size, asked=None, how=None, **settings):
    asked = asked or with_logprobs()
    whole = whole_engine(model, **settings)
    with split_engine(model, size, **how or {}, **settings) as split:
        assert events(split, asked) == events(whole, asked)
        assert split.device_parts() == whole.device_parts()
        assert split.capacity.max_model_len == whole.capacity.max_model_len
        assert metric(split, "gather_seconds_total") > 0 == metric(whole, "gather_seconds_total")


QUICK = [("llama-biased", 3), ("qwen3_5_moe", 4), ("gpt_oss", 2), ("gemma4", 2), ("phi3", 4)]


@pytest.mark.parametrize(("family", "size"), cases(itertools.product(FAMILIES, [2, 3, 4]), QUICK))
def test_each_family_on_the_cpu(tmp_path, family, size):
    assert_same_bits(save_family(tmp_path, family, size, BF16), size)


@pytest.mark.parametrize(
    ("family", "size"), cases([("llama", 3), ("qwen3_5_moe", 2)], [("llama", 3)])
)
def test_ranks_on_several_machines_gather_through_gloo(tmp_path, family, size):
    how = {"machines": ["first", "second", "second"][:size]}
    assert_same_bits(save_family(tmp_path, family, size, BF16), size, how=how, threads=2)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"precision": "precise"}], ids=str)
def test_other_types_and_precisions(tmp_path, settings):
    assert_same_bits(save_family(tmp_path, "qwen3_5_moe", 2, BF16), 2, **settings)


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "granitemoe"])
def test_weights_that_are_quantised_as_they_load(tmp_path, family):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    assert_same_bits(save_family(tmp_path, family, 2, BF16, **sizes), 2, quantize="q8_0")


@pytest.mark.slow
@pytest.mark.parametrize("name", quantised.FORMATS)
def test_each_format_of_safetensors(tmp_path, name):
    dense = tiny.save_random(tmp_path / "dense", "qwen3", quantised.SHAPE, BF16)
    packed, _ = quantised.save_pair(dense, tmp_path, name)
    assert_same_bits(packed, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "Q3_K"])
@pytest.mark.parametrize("family", ["llama-biased", "mixtral"])
def test_each_type_of_gguf(tmp_path, family, kind):
    twin = gguf_files.save_twin(tmp_path / "twin", family, **gguf_files.WIDE)
    gguf_files.convert(twin, tmp_path / "converted", kind)
    assert_same_bits(tmp_path / "converted/model.gguf", 2)


_GGUF_FAMILIES = ["qwen3_5", "qwen3_5_moe", "gpt_oss", "phi3", "gemma3", "gemma4", "gemma4-experts"]


@pytest.mark.parametrize(
    ("family", "size"), cases(itertools.product(_GGUF_FAMILIES, [2, 4]), [("qwen3_5", 2)])
)
def test_the_families_that_gguf_lays_out_in_its_own_way(tmp_path, family, size):
    """A delta net's value heads are in another order there, and four ranks repeat its key heads."""
    tiny.save_model(tmp_path, family, save_original_format=False)
    gguf_twins.save_gguf(tmp_path)
    assert_same_bits(tmp_path / "model.gguf", size)


@pytest.fixture(scope="module")
def rank_processes():
    """The interpreter patches Triton while it runs, so its ranks cannot be threads."""
    if backends.ON_GPU:
        pytest.skip("Ranks on GPUs need a card each.")
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        yield {"start": lambda *arguments: pool.submit(run_triton_rank, *arguments)}


def assert_same_bits_in_the_interpreter(model, size, how, monkeypatch, **settings):
    golden_triton.exacting_device(monkeypatch)
    sizes = {"max_batch_size": 4, "max_batch_tokens": 32}
    assert_same_bits(model, size, with_logprobs(18, 2), how, **sizes | settings)


@pytest.mark.parametrize(
    ("family", "size"), cases(itertools.product(FAMILIES, [2, 3, 4]), [("mixtral", 2)])
)
def test_each_family_in_the_interpreter(tmp_path, rank_processes, monkeypatch, family, size):
    changes = TWO_LAYERS if family in tiny.HYBRIDS else {}
    if family == "mixtral":
        changes = {"num_hidden_layers": 1}
    model = save_family(tmp_path, family, size, BF16, **changes)
    assert_same_bits_in_the_interpreter(model, size, rank_processes, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8", "awq", "gptq-act-order"])
def test_quantised_formats_in_the_interpreter(tmp_path, rank_processes, monkeypatch, name):
    dense = tiny.save_random(tmp_path / "dense", "qwen3", quantised.SHAPE, BF16)
    packed, _ = quantised.save_pair(dense, tmp_path, name)
    assert_same_bits_in_the_interpreter(packed, 2, rank_processes, monkeypatch)


@pytest.mark.slow
def test_the_screen_and_a_step_ahead_in_the_interpreter(tmp_path, rank_processes, monkeypatch):
    model = save_family(tmp_path, "llama", 2, BF16, hidden_size=64)
    settings = {"screened_head": True, "async_scheduling": True}
    assert_same_bits_in_the_interpreter(model, 2, rank_processes, monkeypatch, **settings)


def with_kv_scales(folder):
    """Each KV head has a scale of its own, so a rank that took another's would round otherwise."""

    def add(tensors):
        tensors["model.layers.0.self_attn.k_scale"] = torch.tensor([0.011, 0.037])
        tensors["model.layers.0.self_attn.v_scale"] = torch.tensor([0.023, 0.007])

    return changed(save_family(folder / "plain", "llama", 2, BF16), folder / "scaled", add)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("scales", ["stored", "of each token"])
def test_an_fp8_cache(tmp_path, rank_processes, monkeypatch, backend, scales, size):
    """Gemma 4's layers have heads of two sizes, which share their pages."""
    if scales == "stored":
        model = with_kv_scales(tmp_path)
    else:
        model = save_family(tmp_path, "gemma4-unified", size, BF16, global_head_dim=64)
    if backend == "numba":
        assert_same_bits(model, size, kv_cache_dtype="fp8")
    else:
        fp8 = {"kv_cache_dtype": "fp8"}
        assert_same_bits_in_the_interpreter(model, size, rank_processes, monkeypatch, **fp8)
