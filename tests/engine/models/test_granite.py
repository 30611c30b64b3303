"""Dense Granite gives transformers' logits. Greedy tokens alone could not show its logit scale."""

import pytest
import torch

from tests import tiny
from tests.engine.driving import answers, engine_for, random_prompt, request, run
from tests.engine.staging import staged_engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("granite"), "granite", tiny.GRANITE)


def assert_gives_transformers_logits(engine, folder):
    prompt = random_prompt(25)
    result = run(engine, request("a", prompt, max_tokens=3))["a"]
    expected = tiny.transformers_logits(folder, prompt + result.tokens[:-1])[24:, :300]
    torch.testing.assert_close(torch.stack(result.logits), expected, rtol=0, atol=2e-5)


def test_safetensors_give_transformers_logits(folder, device):
    small = {"max_batch_size": 1, "max_batch_tokens": 19, "kv_cache_gb": 0.01}
    assert_gives_transformers_logits(engine_for(folder, device=device, **small), folder)


def test_gguf_gives_transformers_logits(folder, tmp_path):
    pytest.importorskip("gguf")
    from tests.gguf_files import convert

    assert_gives_transformers_logits(engine_for(convert(folder, tmp_path)), folder)


def test_the_last_residual_of_a_stage_is_scaled_too(folder):
    asked = request("a", random_prompt(9), logprobs=2)
    assert answers(staged_engine(folder, stages=2)[0], asked) == answers(engine_for(folder), asked)
