"""The engine with an FP8 KV cache: its size, its logits, a checkpoint's scales, and drafts."""

import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.shapes import SHAPES
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.backends import new_kernels
from dovetail_kernels.reference.attention import through_fp8
from tests import backends, tiny
from tests.engine.driving import answers, engine_for, random_prompt, request, run
from tests.engine.spec_decode.test_model_drafts import counts, eager

FP8 = {"kv_cache_dtype": "fp8"}
PROMPT = random_prompt(21)
KEY_SCALE = 2.0**-9
VALUE_SCALE = 3 * 2.0**-10
"""With these, the larger keys and values of a tiny model saturate."""


def logits(folder, **settings):
    engine = engine_for(folder, max_batch_size=2, max_batch_tokens=32, kv_cache_gb=0.01, **settings)
    result = run(engine, request("a", PROMPT, max_tokens=3, temperature=0, logprobs=1))["a"]
    return PROMPT + result.tokens[:-1], torch.stack(result.logits)[:, :300]


def transformers_logits(folder, tokens, key_scales=None, value_scales=None):
    """Its own attention, on keys and values that have been through FP8."""
    update = transformers.DynamicCache.update

    def rounded(x, scales):
        return through_fp8(x[0].transpose(0, 1), scales).transpose(0, 1)[None].float()

    def update_in_fp8(cache, keys, values, *others, **named):
        keys = rounded(keys, key_scales)
        values = rounded(values, value_scales)
        return update(cache, keys, values, *others, **named)

    with mock.patch.object(transformers.DynamicCache, "update", update_in_fp8):
        return tiny.transformers_logits(folder, tokens)[-3:, :300]


def assert_gives_transformers_logits(folder, plain_folder, *scales, **settings):
    tokens, found = logits(folder, **FP8, **settings)
    expected = transformers_logits(plain_folder, tokens, *scales)
    unrounded = tiny.transformers_logits(plain_folder, tokens)[-3:, :300]
    # A value near a tie may get the other code, which moves the logits far less than all do.
    assert (found - expected).norm() < 0.02 * (unrounded - expected).norm()


def with_scales(source, folder, scales, layers=(0, 1)):
    """A copy of a checkpoint, with these tensors in the attention of those layers."""
    shutil.copytree(source, folder)
    added = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer in layers
        for name, scale in scales.items()
    }
    save_file(load_file(source / "model.safetensors") | added, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "Qwen3-8B", "Gemma4-26B-A4B"])
def test_a_token_of_a_published_shape_takes_little_over_half_the_bytes(device, shape):
    specs = model_from_config(SHAPES[shape]).cache_specs

    def token_bytes(**settings):
        attention = new_kernels(torch.device(device), 1, **settings).attention
        return CacheLayout(specs).token_bytes(range(len(specs)), attention, torch.bfloat16)

    assert 1.9 <= token_bytes() / token_bytes(**FP8) < 2


@pytest.mark.slow
def test_smollm2_gets_at_least_1_9_times_the_pages(smollm2):
    usual = engine_for(smollm2, kv_cache_gb=0.25).capacity.pages
    assert 1.9 <= engine_for(smollm2, kv_cache_gb=0.25, **FP8).capacity.pages / usual < 2


FAMILIES = tiny.VARIANTS | tiny.MIXTURES | tiny.HYBRIDS | tiny.OTHERS
QUICK = {"gpt_oss", "gemma4", "gemma4-unified", "qwen3_5"}


@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=[] if v in QUICK else pytest.mark.slow) for v in FAMILIES]
)
def test_each_family_gives_the_logits_of_transformers_with_such_a_cache(tiny_model, variant):
    assert_gives_transformers_logits(tiny_model(variant), tiny_model(variant))


@pytest.mark.parametrize("kernels", ["numba", pytest.param("triton", marks=pytest.mark.slow)])
def test_layers_with_small_heads_share_the_pages_of_one_with_large_heads(
    tmp_path, monkeypatch, kernels
):
    """As in Gemma 4 E2B, a page has more heads, and so more scales, in a sliding layer's group."""
    kind, options = tiny.OTHERS["gemma4"]
    sizes = {"head_dim": 32, "global_head_dim": 64, "num_kv_shared_layers": 0}
    folder = tiny.save_random(tmp_path, kind, options | sizes)
    assert_gives_transformers_logits(folder, folder, device=backends.select(kernels, monkeypatch))


@pytest.mark.parametrize(
    ("scales", "of_keys", "of_values"),
    [
        ({"k_scale": [KEY_SCALE], "v_scale": [VALUE_SCALE]}, KEY_SCALE, VALUE_SCALE),
        ({"k_proj.k_scale": KEY_SCALE, "v_proj.v_scale": VALUE_SCALE}, KEY_SCALE, VALUE_SCALE),
        ({"attn.k_scale": KEY_SCALE, "attn.v_scale": VALUE_SCALE}, KEY_SCALE, VALUE_SCALE),
        ({"k_proj.output_scale": 0.002, "v_proj.output_scale": 0.003}, 0.002, 0.003),
        ({"kv_scale": KEY_SCALE}, KEY_SCALE, KEY_SCALE),
        ({"k_scale": [[[KEY_SCALE]], [[0.5]]]}, [KEY_SCALE, 0.5], None),
    ],
    ids=["compressed-tensors", "ModelOpt", "vLLM", "Quark", "AutoFP8", "for each head"],
)
def test_a_checkpoints_scales_are_used(tiny_model, tmp_path, scales, of_keys, of_values):
    folder = with_scales(tiny_model(), tmp_path / "scaled", scales)
    expected = [each and torch.tensor(each).expand(2) for each in (of_keys, of_values)]
    assert_gives_transformers_logits(folder, tiny_model(), *expected)


@pytest.mark.slow
def test_so_are_they_on_the_triton_back_end(tiny_model, tmp_path, monkeypatch):
    scales = {"k_scale": [KEY_SCALE, 0.5], "v_scale": [0.1, VALUE_SCALE]}
    folder = with_scales(tiny_model(), tmp_path / "scaled", scales)
    device = backends.select("triton", monkeypatch)
    expected = map(torch.tensor, scales.values())
    assert_gives_transformers_logits(folder, tiny_model(), *expected, device=device)


def test_a_layer_that_reads_anothers_pages_has_no_use_for_its_own_scales(tiny_model, tmp_path):
    folder = with_scales(
        tiny_model("gemma4"), tmp_path / "scaled", {"kv_scale": 0.0}, layers=[2, 3]
    )
    assert torch.equal(logits(folder, **FP8)[1], logits(tiny_model("gemma4"), **FP8)[1])


def test_captured_steps_read_scales_that_were_overwritten_in_place(tiny_model, tmp_path):
    asked = request("a", PROMPT, max_tokens=8, logprobs=1)
    before, after = (
        engine_for(
            with_scales(tiny_model(), tmp_path / name, {"kv_scale": scale}),
            prefix_cache=False,
            **FP8,
        )
        for name, scale in [("before", 1.0), ("after", KEY_SCALE)]
    )
    expected = answers(after, asked)["a"].events
    assert answers(before, asked)["a"].events != expected
    for layer in before.executor.worker.model.layers:
        layer.attention._rotary.key_scales.fill_(KEY_SCALE)
        layer.attention._rotary.value_scales.fill_(KEY_SCALE)
    assert answers(before, asked)["a"].events == expected


@pytest.mark.parametrize(
    ("scale", "cause"),
    [
        (0.0, "must be positive and finite"),
        ([1.0, torch.inf], "must be positive and finite"),
        ([1.0] * 3, "it has 3 values, and the layer has 2 KV heads"),
    ],
)
def test_a_bad_scale_is_refused_by_name_and_only_if_the_cache_is_fp8(
    tiny_model, tmp_path, scale, cause
):
    folder = with_scales(tiny_model(), tmp_path / "scaled", {"v_proj.v_scale": scale})
    with pytest.raises(ModelError, match=f"layers.0.self_attn.v_proj.v_scale cannot .*{cause}"):
        engine_for(folder, **FP8)
    assert torch.equal(logits(folder)[1], logits(tiny_model())[1])


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("drafter", ["mtp", "draft"])
def test_rejected_drafts_leave_no_trace(tiny_model, tmp_path, drafter, async_scheduling):
    folder = tiny.add_mtp(shutil.copytree(tiny_model("qwen3_5"), tmp_path / "with_head"))
    drafting = {"speculation": drafter, "draft_model": tiny_model() if drafter == "draft" else None}
    engine = eager(engine_for(folder, async_scheduling=async_scheduling, **drafting, **FP8))
    asked = request("a", PROMPT, max_tokens=50, temperature=4, logprobs=2)
    assert (
        answers(engine, asked)["a"].events == answers(engine_for(folder, **FP8), asked)["a"].events
    )
    accepted, drafted = counts(engine)
    assert 0 < accepted < drafted
