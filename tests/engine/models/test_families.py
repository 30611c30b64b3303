"""Every architecture gives transformers' logits."""

import pytest
import torch
import transformers

from dovetail_engine import LLM, SamplingParams
from tests import backends, tiny
from tests.engine.driving import engine_for, random_prompt, request, run
from tests.engine.models.oracle import (
    SMALL,
    assert_gives_rounded_logits,
    assert_gives_transformers_logits,
)

DECODERS = tiny.VARIANTS | tiny.MIXTURES | tiny.HYBRIDS | tiny.OTHERS
DECODERS |= {"granite": ("granite", tiny.GRANITE)}
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list."]


@pytest.mark.parametrize("variant", DECODERS)
def test_on_the_defaults_a_bf16_model_gives_transformers_logits(tmp_path, variant):
    folder = tiny.save_random(tmp_path, *DECODERS[variant], dtype=torch.bfloat16)
    prompts = [random_prompt(1), random_prompt(150)]
    assert_gives_rounded_logits(folder, prompts=prompts, max_batch_tokens=37)


def test_on_the_defaults_smollm2_gives_transformers_logits(smollm2):
    prompt = transformers.AutoTokenizer.from_pretrained(smollm2).encode(" ".join(QUESTIONS))
    # Its activations differ far more in size than a random model's. The error seen is 1.8e-5.
    assert_gives_rounded_logits(smollm2, prompts=[prompt], error=2e-4, max_model_len=64)


# test_triton.py runs the dense families of `tiny.VARIANTS`.
ON_TRITON = ["granitemoe", "qwen3_5_moe", "gpt_oss", "phi3", "gemma4", "gemma4-experts"]


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(variant, marks=() if variant in ON_TRITON else pytest.mark.slow)
        for variant in DECODERS
        if variant not in tiny.VARIANTS
    ],
)
def test_the_triton_kernels_give_transformers_logits_in_fp32(tmp_path, monkeypatch, variant):
    folder = tiny.save_random(tmp_path, *DECODERS[variant])
    engine = engine_for(folder, device=backends.select("triton", monkeypatch), **SMALL)
    error = 2e-4 if variant in tiny.OTHERS else 2e-5 if variant == "granite" else 5e-5
    assert_gives_transformers_logits(engine, folder, error)


def test_an_fp32_model_gives_transformers_logits_with_nothing_rounded(tiny_model):
    folder = tiny_model("qwen2")
    engine = engine_for(folder, max_batch_tokens=37)
    prompts = {"long": random_prompt(150), "short": random_prompt(1)}
    results = run(engine, *(request(name, p, max_tokens=20) for name, p in prompts.items()))
    for name, prompt in prompts.items():
        expected = tiny.transformers_logits(folder, prompt + results[name].tokens[:-1])
        actual = torch.stack(results[name].logits)
        expected = expected[len(prompt) - 1 :, : engine.vocabulary.size]
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "near_tie"), [("float32", 1e-3), ("auto", 0.05)])
def test_greedy_tokens_of_smollm2_are_transformers_best(smollm2, dtype, near_tie):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    llm = LLM(smollm2, dtype=dtype, device="cpu")
    for result in llm.chat(chats, SamplingParams(temperature=0, max_tokens=48)):
        prompt = result.prompt_token_ids
        tokens = result.outputs[0].token_ids
        logits = tiny.transformers_logits(smollm2, prompt + tokens[:-1])[len(prompt) - 1 :]
        shortfall = logits.max(-1).values - logits[range(len(tokens)), tokens]
        assert len(tokens) > 20
        assert shortfall.max() <= near_tie
