"""Compares an engine with transformers."""

import torch

from tests import tiny
from tests.engine.driving import random_prompt, request, run

SMALL = {"max_batch_size": 1, "max_batch_tokens": 19, "kv_cache_gb": 0.01}


def assert_gives_transformers_logits(engine, folder, error=5e-5):
    prompt, size = random_prompt(25), engine.vocabulary.size
    result = run(engine, request("a", prompt, max_tokens=3))["a"]
    expected = tiny.transformers_logits(folder, prompt + result.tokens[:-1])[24:, :size]
    torch.testing.assert_close(torch.stack(result.logits), expected, rtol=0, atol=error)
