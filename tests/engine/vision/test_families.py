"""Each family's answers to images, against transformers."""

import pytest
import torch
import transformers

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.images import Size
from tests.tiny_vision import VARIANTS
from tests.engine.driving import engine_for, run
from tests.engine.vision.chats import (
    chat_request,
    load_reference,
    picture,
    reference_logits,
    user,
)

PICTURES = [picture(90, 41, 1), picture(23, 57, 2), picture(1, 1, 3)]
MESSAGE = user("the quick", PICTURES[0], "brown fox jumps over", *PICTURES[1:], "the lazy dog")
INTERPRETED = ["qwen3_5", "gemma4-two-way"]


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
