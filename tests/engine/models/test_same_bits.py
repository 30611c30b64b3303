"""On a CPU, each family gives the same bits however a request is run."""

from dataclasses import replace
from functools import partial

import pytest

from tests import tiny
from tests.engine import driving
from tests.engine.driving import answers, metric, random_prompt, request
from tests.engine.staging import staged_engine

FAMILIES = ["mixtral", "qwen3_moe", "granitemoe", *tiny.HYBRIDS, *tiny.OTHERS]
QUICK_IN_FP8 = ["gpt_oss", "gemma4-unified", "qwen3_5"]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


CASES = [(variant, "bfloat16", "auto") for variant in FAMILIES]
CASES += [slow(variant, "float32", "auto") for variant in FAMILIES]
CASES += [(variant, "bfloat16", "fp8") for variant in QUICK_IN_FP8]
CASES += [slow(v, "bfloat16", "fp8") for v in [*tiny.VARIANTS, *FAMILIES] if v not in QUICK_IN_FP8]


@pytest.mark.parametrize(("variant", "dtype", "kv_cache_dtype"), CASES)
def test_logprobs_have_the_same_bits_however_a_request_is_run(
    tiny_model, variant, dtype, kv_cache_dtype
):
    types = {"dtype": dtype, "kv_cache_dtype": kv_cache_dtype}
    engine_for = partial(driving.engine_for, **types)
    folder = tiny_model(variant)
    params = {"max_tokens": 40, "logprobs": 3}
    asked = request("a", [60, 61] * 20, allowed_token_ids=[60, 61], **params)
    others = [request(str(i), random_prompt(30 + i, i), i, **params) for i in range(5)]
    plain = engine_for(folder, threads=1)
    alone = answers(plain, asked)["a"].events

    drafting = engine_for(folder, speculation="ngram")
    drafting.scheduler.speculator.cost.of_next_row = lambda rows: 0
    squeezed = engine_for(folder, max_model_len=96)
    pool = squeezed.scheduler.cache.pool
    pool.reserved = pool.free - 2 * squeezed.capacity.sequence_pages(96)
    engines = {
        "cached": plain,
        "chunked": engine_for(folder, max_batch_tokens=7, threads=3),
        "overlapped": engine_for(folder, async_scheduling=True),
        "preempted": squeezed,
    }
    if variant != "gemma4":
        engines["staged"] = staged_engine(folder, stages=2, **types)[0]
    for way, engine in engines.items():
        assert answers(engine, *others, asked)["a"].events == alone, way
    assert answers(drafting, asked)["a"].events == alone
    resumed = answers(engine_for(folder), replace(asked, events=tuple(alone[:13])))
    assert resumed["a"].events[-27:] == alone[13:]
    assert metric(plain, "prefix_cache_hits_total") > 0
    assert metric(squeezed, "num_preemptions_total") > 0
    assert metric(drafting, "spec_decode_num_accepted_tokens_total") > 0
