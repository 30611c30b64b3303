"""Processed logprobs describe the distribution that was sampled, and change no token."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from dovetail_kernels.reference.sampling import kept
from tests.engine.driving import answers, engine_for, random_prompt, request, run

PROMPT = random_prompt(9)
PROCESSED = {"logprobs": 20, "logprobs_mode": "processed_logprobs"}
KINDS = [
    {"temperature": 0.7},
    {"temperature": 0},
    {"temperature": 1.3, "top_k": 5},
    {"temperature": 0.8, "top_p": 0.6},
    {"temperature": 2.0, "top_k": 100, "top_p": 0.8, "min_p": 0.3},
    {"min_p": 0.2, "frequency_penalty": 1.5, "repetition_penalty": 1.4, "logit_bias": {70: 4.0}},
    {"temperature": 0.5, "allowed_token_ids": [60, 61, 62], "presence_penalty": -1.0},
    {"allowed_token_ids": [60]},
]


def oracle(raw, kind, before):
    """The kept ids and their logprobs, best first, in float64."""
    row, counts = raw.double().clone(), Counter(before)
    for token in {*PROMPT, *before}:
        penalty = kind.get("repetition_penalty", 1)
        row[token] = row[token] / penalty if row[token] > 0 else row[token] * penalty
        row[token] -= counts[token] * kind.get("frequency_penalty", 0)
        row[token] -= bool(counts[token]) * kind.get("presence_penalty", 0)
    for token, bias in kind.get("logit_bias", {}).items():
        row[token] += bias
    if allowed := kind.get("allowed_token_ids"):
        row[[token for token in range(len(row)) if token not in allowed]] = -torch.inf
    temperature = kind.get("temperature", 1)
    ids = kept(row, temperature, kind.get("top_k", 0), kind.get("top_p", 1), kind.get("min_p", 0))
    return dict(
        zip(ids.tolist(), (row[ids] / (temperature or 1)).log_softmax(0).tolist(), strict=True)
    )


def mix(tokens, **params):
    return [
        request(str(n), PROMPT, n, max_tokens=tokens, **own | params) for n, own in enumerate(KINDS)
    ]


@pytest.mark.parametrize("path", ["auto", "host"])
def test_they_match_a_float64_oracle(tiny_model, path):
    engine = engine_for(tiny_model(), sampling_path=path)
    results, plain = run(engine, *mix(12, **PROCESSED)), answers(engine, *mix(12))
    for name, result in results.items():
        assert result.tokens == plain[name].tokens
        for place, (event, raw) in enumerate(zip(result.events, result.logits, strict=True)):
            expected = oracle(raw, KINDS[int(name)], result.tokens[:place])
            assert event.logprob == pytest.approx(expected[event.token], abs=1e-4)
            assert dict(event.top_logprobs) == pytest.approx(
                dict([*expected.items()][:20]), abs=1e-4
            )
            assert event.top1_probability == pytest.approx(float(raw.softmax(0).max()), abs=1e-5)


def test_the_setting_is_a_default_that_a_request_overrides_in_any_batch(tiny_model):
    options = {"speculation": "ngram", "async_scheduling": True, "replay_cache_mb": 1}
    engine = engine_for(tiny_model(), logprobs_mode="processed_logprobs", **options)
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    raw = [replace(r, id=f"raw {r.id}") for r in mix(30, logprobs=20, logprobs_mode="raw_logprobs")]
    got, plain = answers(engine, *mix(30, logprobs=20), *raw), engine_for(tiny_model())
    for asked in [*mix(30, **PROCESSED), *raw]:
        assert got[asked.id].events == answers(plain, asked)[asked.id].events


@pytest.mark.parametrize("size", [33, 5000])
def test_the_kernel_cuts_ties_and_zeros_as_a_sort_does(backend, device, size):
    from dovetail_kernels.backends import new_kernels
    from dovetail_kernels.interface.sampling import DrawSettings
    from dovetail_kernels.reference import sampling

    logits = torch.randint(-2, 2, (4, size), generator=torch.Generator().manual_seed(0)).float()
    logits[2, ::3], logits[3] = torch.nan, -torch.inf
    floats = torch.tensor([[1, 1, 2, 1], [0.771, 0.913, 0.5, 1], [0, 0, 0.5, 0]]).double()
    settings = DrawSettings(*floats, torch.tensor([0, 0, 30, 0]), *torch.ones(2, 4).long())
    kernels, moved = (
        new_kernels(torch.device(device), 1),
        DrawSettings(*(c.to(device) for c in settings)),
    )
    tokens = kernels.sampling.sample(out := logits.to(device, copy=True), moved)
    kernels.sampling.truncate(out, moved, tokens)
    torch.testing.assert_close(out.cpu().double(), sampling.truncate(logits, settings))
