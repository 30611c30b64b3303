"""Each family's answers to images, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.images import Size
from tests import backends
from tests.engine.driving import engine_for, run
from tests.engine.vision.chats import (
    chat_request,
    load_reference,
    picture,
    reference_logits,
    user,
)
from tests.tiny_vision import VARIANTS

PICTURES = [picture(90, 41, 1), picture(23, 57, 2), picture(1, 1, 3)]
MESSAGE = user("the quick", PICTURES[0], "brown fox jumps over", *PICTURES[1:], "the lazy dog")


def check_logits(folder, message, pictures, tokens=5, **options):
    engine = engine_for(folder, precision="precise", **options)
    request = chat_request(folder, "a", message, max_tokens=tokens, logit_bias={300: -100})
    result = run(engine, request)["a"]
    model = load_reference(folder)
    expected = reference_logits(model, folder, request.prompt, result.tokens, pictures)
    logits = torch.stack(result.logits)
    torch.testing.assert_close(logits, expected[:, : logits.shape[1]], rtol=0, atol=3e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_those_of_transformers_for_several_images_past_the_window(tiny_vision, variant):
    check_logits(tiny_vision(variant), MESSAGE, PICTURES, max_batch_tokens=50)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_triton_back_end_gives_those_logits_too(tiny_vision, monkeypatch, variant):
    device = backends.select("triton", monkeypatch)
    pictures = [picture(30, 17, 1)] if "gemma4" in variant else [picture(30, 17, 1), picture(5, 9)]
    message = user("a", *pictures, "b")
    options = {"device": device, "dtype": "float32", "kv_cache_gb": 0.01, "max_batch_size": 2}
    check_logits(tiny_vision(variant), message, pictures, 3, max_batch_tokens=96, **options)


@pytest.mark.parametrize("variant", ["qwen3_5", "gemma4"])
def test_a_tile_of_several_pieces_has_transformers_features(tiny_vision, monkeypatch, variant):
    monkeypatch.setattr("dovetail_engine.worker.tower_runner.tower_piece_scores", lambda _: 1)
    check_logits(tiny_vision(variant), user(PICTURES[0]), PICTURES[:1])


PUBLISHED = {
    "idefics3": (
        {"longest_edge": 2048, "tile": 512},
        transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
        ),
    ),
    "qwen3_5": (
        {"cell": 32, "min_pixels": 1 << 16, "max_pixels": 1 << 24},
        transformers.Qwen2VLImageProcessorPil(
            size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24}, patch_size=16
        ),
    ),
}
SIDES = st.integers(1, 40) | st.integers(1, 9000)


@pytest.fixture(scope="module")
def published(tiny_vision):
    """The layouts at the sizes of published checkpoints."""
    sizes = {name: changes for name, (changes, _) in PUBLISHED.items()}
    sizes["gemma4"] = {"cell": 48, "budget": 280}
    return {
        name: replace(Checkpoint(str(tiny_vision(name))).vision.layout, **changes)
        for name, changes in sizes.items()
    }


@given(width=SIDES, height=SIDES)
def test_published_sizes_give_transformers_token_counts(published, width, height):
    size = Size(width, height)
    tiles = PUBLISHED["idefics3"][1].get_number_of_image_patches(height, width)[0]
    assert len(published["idefics3"].grids(size, 0)) == tiles

    pixels = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
    assert published["gemma4"].grids(size, 0) == [(pixels[0] // 48, pixels[1] // 48)]

    if max(size) > 200 * min(size):
        with pytest.raises(ValueError, match="200 times"):
            published["qwen3_5"].grids(size, 0)
    else:
        patches = PUBLISHED["qwen3_5"][1].get_number_of_image_patches(height, width)
        assert published["qwen3_5"].grids(size, 0)[0].tokens == patches // 4


@pytest.fixture(scope="module")
def visions(tiny_vision):
    return [Checkpoint(str(tiny_vision(name))).vision for name in [*PUBLISHED, "gemma3", "gemma4"]]


@given(width=st.integers(1, 200), height=st.integers(1, 200), data=st.data())
def test_tiles_have_the_size_that_was_counted_and_fit_the_longest_run(visions, width, height, data):
    for layout, tower, spec in visions:
        reduction = data.draw(st.integers(0, layout.max_reduction))
        grids = layout.grids(Size(width, height), reduction)
        cell = tower.config.patch_size * tower.config.merge_size
        tiles = layout.tiles(Image.new("RGB", (width, height)), reduction)
        assert [(tile.height / cell, tile.width / cell) for tile in tiles] == grids
        assert 0 < max(grid.tokens for grid in grids) <= spec.longest_run


def test_a_photo_at_the_lowest_detail_takes_few_tokens(published):
    lowest = {
        name: sum(grid.tokens for grid in layout.grids(Size(4032, 3024), layout.max_reduction))
        for name, layout in published.items()
    }
    assert lowest == {"idefics3": 16, "qwen3_5": 13 * 18, "gemma4": 7 * 9}


@pytest.mark.slow
def test_smolvlm_gets_the_pixels_of_transformers_processor(smolvlm):
    layout, tower, _ = Checkpoint(str(smolvlm)).vision
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(smolvlm)
    for image in picture(640, 427), picture(301, 2500):
        expected = processor(image, return_tensors="np").pixel_values[0].transpose(0, 2, 3, 1)
        tiles = np.stack(layout.tiles(image, 0))
        values = tower.config.normalisation.apply(tiles.reshape(len(tiles), -1))
        assert np.array_equal(values.reshape(tiles.shape), expected)
