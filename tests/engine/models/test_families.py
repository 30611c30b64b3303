"""Every architecture gives transformers' logits."""

import pytest
import torch

from dovetail_engine import LLM, SamplingParams
from tests import tiny
from tests.engine.driving import engine_for, random_prompt, request, run


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_match_transformers_in_fp32(tiny_model, variant):
    folder = tiny_model(variant)
    engine = engine_for(folder, max_batch_tokens=37)
    prompts = {"long": random_prompt(150), "short": random_prompt(1)}
    results = run(engine, *(request(name, p, max_tokens=20) for name, p in prompts.items()))
    for name, prompt in prompts.items():
        expected = tiny.transformers_logits(folder, prompt + results[name].tokens[:-1])
        actual = torch.stack(results[name].logits)
        expected = expected[len(prompt) - 1 :, : engine.vocabulary.size]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("dtype", "near_tie"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_greedy_tokens_of_smollm2_are_transformers_best(smollm2, dtype, near_tie):
    questions = ["Why is the sky blue?", "Write a Python function that reverses a list."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    llm = LLM(smollm2, dtype=dtype, device="cpu")
    for result in llm.chat(chats, SamplingParams(temperature=0, max_tokens=48)):
        prompt, tokens = result.prompt_token_ids, result.outputs[0].token_ids
        logits = tiny.transformers_logits(smollm2, prompt + tokens[:-1])[len(prompt) - 1 :]
        shortfall = logits.max(-1).values - logits[range(len(tokens)), tokens]
        assert len(tokens) > 20
        assert shortfall.max() <= near_tie
