"""Answers about images keep their bits until a version in the fingerprint is raised."""

import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image

from dovetail_engine.protocol.fingerprint import ARITHMETIC_VERSION, IMAGE_VERSION
from tests.engine.driving import answers, engine_for
from tests.engine.vision.chats import chat_request, user
from tests.training import changed

HASHES = {
    (1, 1): {
        "idefics3": "1d500bedf57d39d7",
        "qwen3_5": "5d2a7c0ae86e8001",
        "gemma3": "6a41da5ae8b3939a",
        "gemma4": "19922adf4de90432",
        "gemma4-unified": "da7e3d6023b95c9b",
    }
}
"""By the versions of the arithmetic and of images. Add to it, and change no hash."""


def fix_weights(tensors):
    """torch's normal numbers depend on the processor, and its integers do not."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(tensors.items()):
        is_gain = tensor.ndim < 2 and not name.endswith(("bias", "A_log"))
        values = torch.randint(-256, 256, tensor.shape, generator=generator) / 1024 + is_gain
        tensors[name] = -values if name.endswith("_min") else values


@pytest.mark.parametrize("variant", ["idefics3", "qwen3_5", "gemma3", "gemma4", "gemma4-unified"])
def test_an_answer_has_the_bits_of_its_versions(tiny_vision, tmp_path, variant):
    folder = changed(tiny_vision(variant), tmp_path, fix_weights)
    image = Image.fromarray((np.arange(37 * 61 * 3) ** 2 % 251).astype(np.uint8).reshape(37, 61, 3))
    asked = chat_request(folder, "a", user("the", image, "fox"), temperature=1.0)
    events = answers(engine_for(folder, dtype="bfloat16"), asked)["a"].events
    found = json.dumps([(event.token, event.logprob) for event in events])
    digest = hashlib.sha256(found.encode()).hexdigest()[:16]
    assert digest == HASHES[ARITHMETIC_VERSION, IMAGE_VERSION][variant]
