"""The real SmolVLM gives transformers' answers through each protocol's official client."""

import importlib.util
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from tests.serve.image_requests import PROTOCOLS, answer, asking
from tests.serve.in_process import served_in_process

pytestmark = pytest.mark.slow

TOKENS = 24
QUESTION = "Describe this picture in one sentence."


def packaged(package, path):
    return Path(importlib.util.find_spec(package).origin).parent / path


PICTURES = {
    "china": ("sklearn", "datasets/images/china.jpg"),
    "flower": ("sklearn", "datasets/images/flower.jpg"),
    "grace_hopper": ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
}


@pytest.fixture(scope="module")
def reference(smolvlm):
    processor = transformers.AutoProcessor.from_pretrained(smolvlm)
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )

    def greedy(file):
        inputs = processor(text=prompt, images=[Image.open(file)], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, length:]
        return processor.decode(ids, skip_special_tokens=True).strip(), length

    return greedy


@pytest.fixture(scope="module")
def served(smolvlm):
    with served_in_process(
        model=str(smolvlm),
        served_model_name="m",
        device="cpu",
        dtype="float32",
        precision="precise",
        max_model_len=2048,
        kv_cache_gb=0.25,
        replay_cache_mb=0,
    ) as server:
        yield server


@pytest.mark.parametrize(("name", "first"), zip(PICTURES, range(3), strict=True))
def test_the_greedy_answer_is_that_of_transformers(served, reference, name, first):
    """Only a picture's first request runs the tower, so each protocol is the first for one."""
    file = packaged(*PICTURES[name])
    expected = reference(file)
    assert len(expected[0].split()) > 3
    for path in PROTOCOLS[first:] + PROTOCOLS[:first]:
        body = asking(path, file.read_bytes(), text=QUESTION)
        text, prompt_tokens = answer(served, path, body, TOKENS)
        assert (text.strip(), prompt_tokens) == expected, path
