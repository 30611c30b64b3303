"""The screened head changes no token."""

import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.sampling import LogitChange, SamplingMetadata
from dovetail_engine.sampling import drawing
from dovetail_engine.worker.head import SCREENED_ROWS
from dovetail_engine.worker.model_runner import dummy_step
from tests import tiny
from tests.engine.driving import answers, engine_for, random_prompt, request

FIELDS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
    {"temperature": 1.2, "top_k": 0, "top_p": 1},
    {"temperature": 1.0, "top_k": 0, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.1, "repetition_penalty": 1.4, "presence_penalty": 0.5},
    {"temperature": 0, "logit_bias": {70: 5.5, 260: -100}, "frequency_penalty": 1.5},
    {"top_k": 5, "structured_outputs": {"regex": "[a-z ]{200}"}},
    {"top_k": 5, "logprobs": 2},
    {"temperature": 0.3, "top_k": 0, "top_p": 1, "return_sampling_mask": True},
]


@pytest.mark.parametrize("variant", ["qwen3", "gemma4"])
def test_requests_get_the_same_events_with_the_screen_on_and_off(tmp_path, variant):
    kind, shape = (tiny.VARIANTS | tiny.OTHERS)[variant]
    folder = tiny.save_random(tmp_path, kind, shape | {"hidden_size": 64})
    asked = [
        request(str(i), random_prompt(9, i), i, max_tokens=20, **f) for i, f in enumerate(FIELDS)
    ]
    whole, screened = (
        engine_for(folder, dtype="bfloat16", screened_head=on) for on in (False, True)
    )
    expected = answers(whole, *asked)
    sampling = screened.executor.worker.kernels.sampling
    with mock.patch.object(sampling, "linear_marked", wraps=sampling.linear_marked) as marked:
        for size in (1, 3):
            for first in range(0, len(asked), size):
                for name, result in answers(screened, *asked[first : first + size]).items():
                    assert result.events == expected[name].events, name
    assert {len(call.args[0]) for call in marked.call_args_list} == {1, 3}


def random_draw(rng, size, best):
    """`best` holds the row's best tokens, at which the edits are aimed."""
    k, top_p, min_p = rng.choice([(1, 1, 0), (40, 0.95, 0), (3, 1, 0), (0, 1, 0), (0, 0.9, 0.05)])
    draw = SamplingMetadata(
        rng.choice([0.3, 0.8, 1.0, 2.0]), top_p, min_p, k, rng.getrandbits(62), 0
    )
    if rng.random() < 0.3:
        words = np.frombuffer(rng.randbytes(2 * size // 8), np.int32).reshape(2, -1)
        draw.mask = words[0] & words[1]
    if rng.random() < 0.3:
        draw.changes["penalties"] = LogitChange(best, rng.choice([0.7, 1.3]), -rng.random())
    if rng.random() < 0.1:
        draw.ban(best[:3])
    return draw


@pytest.mark.parametrize("draws", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_draws_from_real_hidden_states_give_the_same_tokens(smollm2, draws):
    engine, rng = engine_for(smollm2), random.Random(0)
    worker, size = engine.executor.worker, engine.vocabulary.size
    text = (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")
    tokens = Checkpoint(str(smollm2)).tokenizer.backend.encode(text).ids
    prompts = [
        tokens[start : start + 250] for start in range(0, 1000 if draws > 1000 else 250, 250)
    ]
    steps = (dummy_step(engine.capacity, [prompt], 0) for prompt in prompts)
    states = torch.cat([worker.runner.forward(step).clone() for step in steps])
    states[::50], states[1::50] = 0, states[1::50] * 1e-3  # All of a row is tied, or nearly flat.
    kernels, head, computed = worker.kernels, worker.sampler.logits, []
    for hidden in states[: len(states) // SCREENED_ROWS * SCREENED_ROWS].split(SCREENED_ROWS):
        whole = head(hidden).numpy().copy()
        best = np.argsort(-whole, 1)[:, :20].astype(np.int32)
        for _ in range(-(-draws // (len(states) // SCREENED_ROWS * SCREENED_ROWS))):
            batch = drawing.SamplingBatch.of([random_draw(rng, size, row) for row in best])
            logits = head(hidden, batch)
            computed += np.isfinite(logits.numpy()).mean(1).tolist()
            tokens = drawing.draw(kernels, logits, None, batch)[0]
            assert tokens.equal(
                drawing.draw(kernels, torch.from_numpy(whole.copy()), None, batch)[0]
            )
    assert len(computed) >= draws and max(computed) == 1 and np.median(computed) < 0.05
