"""Qwen3.5 is read in its published layout, and shapes that the kernels lack are refused."""

import json
import shutil

import pytest
import torch

from dovetail_engine.protocol.errors import ModelError
from tests import tiny
from tests.engine.driving import engine_for, random_prompt, request, run


@pytest.mark.parametrize("variant", tiny.HYBRIDS)
def test_a_multimodal_checkpoint_serves_its_text_model(tiny_model, tmp_path, variant):
    stacked = tiny.save_model(tmp_path / "text", variant, save_original_format=False)
    vision = {"model.visual.blocks.0.attn.proj.weight": torch.ones(3, 3)}
    published = tiny.save_multimodal(tmp_path / "published", stacked, extra=vision)
    asked = request("a", random_prompt(9), max_tokens=1)
    ours, saved = (run(engine_for(f), asked)["a"] for f in (published, tiny_model(variant)))
    assert torch.equal(ours.logits[0][:300], saved.logits[0][:300])


def test_a_tensor_outside_the_known_prefixes_stops_the_load(tiny_model, tmp_path):
    extra = {"model.depth_tower.weight": torch.ones(3)}
    with pytest.raises(ModelError, match=r"no place for, such as model\.depth_tower"):
        engine_for(tiny.save_multimodal(tmp_path, tiny_model("qwen3_5"), extra=extra))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_conv_kernel_dim": 3}, "4 taps, not 3"),
        ({"linear_num_value_heads": 5}, "counts must divide"),
        ({"layer_types": ["linear_attention"] * 4}, "no attention layer"),
    ],
)
def test_a_shape_that_the_kernels_lack_is_refused(tiny_model, tmp_path, change, message):
    folder = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        engine_for(folder)
