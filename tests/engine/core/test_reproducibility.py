"""On a CPU, an answer is a function of its request."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.engine.driving import answers, engine_for, metric, random_prompt, request, run

SUBJECT = request("subject", random_prompt(140, vocab=40000), 7, max_tokens=24, top_p=0.95)


def others(count, length):
    return [
        request(str(i), random_prompt(length + i, i), i, max_tokens=30 + i, top_k=i)
        for i in range(count)
    ]


@pytest.fixture(scope="module")
def engine(smollm2):
    return engine_for(smollm2, threads=2, prefix_cache=False)


@pytest.fixture(scope="module")
def alone(engine):
    return run(engine, SUBJECT)["subject"]


def assert_identical(result, alone):
    assert result.outputs == alone.outputs
    assert torch.equal(torch.stack(result.logits), torch.stack(alone.logits))


def test_among_fifteen_others(engine, alone):
    crowd = others(15, 3)
    assert_identical(run(engine, *crowd[:9], SUBJECT, *crowd[9:])["subject"], alone)


def test_in_small_chunks_on_five_threads(smollm2, alone):
    engine = engine_for(smollm2, max_batch_tokens=13, threads=5)
    assert_identical(run(engine, SUBJECT)["subject"], alone)


def test_after_preemption_on_one_thread(smollm2, alone):
    token_bytes = 2 * 30 * 3 * 64 * 2
    engine = engine_for(smollm2, threads=1, kv_cache_gb=224 * token_bytes / 2**30)
    # The subject is the newest, so it is the one that gives way when the others grow.
    result = run(engine, *others(2, 28), SUBJECT)["subject"]
    assert metric(engine, "num_preemptions_total") >= 1
    assert_identical(result, alone)


@pytest.mark.parametrize(("known", "delivered"), [(1, 1), (10, 4), (23, 23), (24, 20)])
def test_when_resumed_from_its_events(engine, alone, known, delivered):
    resumed = replace(SUBJECT, events=alone.events[:known], delivered=delivered)
    assert run(engine, resumed)["subject"].outputs == alone.outputs[delivered:]


def test_another_seed_or_choice_gives_another_answer(engine, alone):
    second_choice = replace(SUBJECT, index=1, params=replace(SUBJECT.params, n=2))
    results = answers(engine, replace(SUBJECT, id="seed", seed=8), second_choice)
    assert [result.tokens != alone.tokens for result in results.values()] == [True, True]


DIGEST = """
import hashlib, sys, torch
from tests.engine.driving import *
engine = engine_for(sys.argv[1], dtype="bfloat16")
logits = torch.stack(run(engine, request("a", random_prompt(150), max_tokens=9))["a"].logits)
print(engine.capacity.page_size, hashlib.sha256(logits.numpy()).hexdigest())
"""


@pytest.mark.slow
def test_with_the_layout_of_another_vector_width(tiny_model):
    narrow, wide = (
        subprocess.check_output(
            [sys.executable, "-c", DIGEST, tiny_model("mistral")],
            env=os.environ | {"DOVETAIL_CPU_LANES": lanes},
            text=True,
        ).split()
        for lanes in ("8", "16")
    )
    assert (narrow[0], wide[0]) == ("16", "32")
    assert narrow[1] == wide[1]
