"""The rounded reference notices a rounding that is left out, and a term that is slightly wrong."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dovetail_kernels.reference import attention
from dovetail_kernels.reference.linear import round_to_bf16, round_to_int8
from tests import tiny
from tests.engine.models import rounded as rounded_model
from tests.engine.models.oracle import assert_gives_rounded_logits
from tests.pooling_models import edit


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    kind, options = tiny.VARIANTS["llama-biased"]
    shape = options | {"intermediate_size": 64}
    return tiny.save_random(tmp_path_factory.mktemp("model"), kind, shape, dtype=torch.bfloat16)


def unrounded(x):
    return x


@pytest.mark.parametrize(
    ("rounding", "cause"),
    [
        ({"": unrounded}, "A query in layer 0 is off"),
        ({"layers.1.mlp.down_proj": unrounded}, "The input of lm_head.weight is off"),
        ({"layers.0.mlp.down_proj": round_to_int8}, "The input of model.layers.1.* is off"),
        ({"lm_head": unrounded}, "not close"),
    ],
)
def test_a_product_whose_input_is_rounded_in_another_way_is_noticed(model, rounding, cause):
    with pytest.raises(AssertionError, match=cause):
        assert_gives_rounded_logits(model, rounding=rounding)


@pytest.mark.parametrize("left_out", ["queries", "weights"])
def test_a_factor_of_attention_that_is_not_rounded_is_noticed(model, monkeypatch, left_out):
    def causal(queries, keys, values, window, scale, sinks, rounded):
        keys = round_to_bf16(keys)
        values = round_to_bf16(values)
        if left_out == "weights":
            return attention.causal(round_to_bf16(queries * scale), keys, values, window, 1.0)
        with monkeypatch.context() as patch:
            sound = attention._scores
            patch.setattr(attention, "_scores", lambda q, k, scale, _: sound(q, k, scale, False))
            return attention.causal(queries, keys, values, window, scale, rounded=True)

    monkeypatch.setattr(rounded_model, "causal", causal)
    with pytest.raises(AssertionError, match="Attention's result in layer 0 is off"):
        assert_gives_rounded_logits(model)


@pytest.mark.parametrize(
    "change", [{"rms_norm_eps": 1e-5}, {"rope_parameters": tiny.LLAMA3 | {"rope_theta": 501.0}}]
)
def test_a_constant_that_is_slightly_wrong_is_noticed(model, tmp_path, change):
    twin = shutil.copytree(model, tmp_path / "twin")
    edit(twin / "config.json", **change)
    with pytest.raises(AssertionError, match="is off by"):
        assert_gives_rounded_logits(model, twin)


def test_one_bias_that_is_off_by_a_thousandth_is_noticed(model, tmp_path):
    twin = shutil.copytree(model, tmp_path / "twin")
    tensors = {name: t.float() for name, t in load_file(model / "model.safetensors").items()}
    tensors["model.layers.1.mlp.down_proj.bias"][5] += 1e-3
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    with pytest.raises(AssertionError, match=r"The input of lm_head\.weight is off"):
        assert_gives_rounded_logits(model, twin)
