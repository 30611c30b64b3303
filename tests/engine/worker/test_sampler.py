"""A row's settings change neither the head nor the work that is done for the other rows."""

import sys
from collections import defaultdict

import pytest

from tests.engine.driving import answers, engine_for, metric, random_prompt, request
from tests.engine.mixed import MIXED

TAKE_LOGITS = ["mask", "change", "penalise", "sample", "summarise", "top_k"]


@pytest.fixture(scope="module")
def engine(tiny_model):
    return engine_for(tiny_model(), max_batch_size=48, prefix_cache=False)


def watch(engine, monkeypatch, names):
    """The first argument of each call of these kernels, by name."""
    kernels = engine.executor.worker.kernels
    seen = defaultdict(list)
    for name in names:
        part = kernels.linear if name == "matmul" else kernels.sampling

        def spy(first, *rest, name=name, real=getattr(part, name)):  # noqa: B008
            seen[name].append(first)
            return real(first, *rest)

        monkeypatch.setattr(part, name, spy)
    return seen


def plain(count):
    return [request(str(i), [5 + i], i, max_tokens=3, top_k=20) for i in range(count)]


@pytest.mark.parametrize(
    "unusual",
    [
        {"top_k": 20},
        {"top_p": 0.9},
        {"min_tokens": 3},
        {"repetition_penalty": 1.3},
        {"logprobs": 2},
        {"logprobs": 2, "logit_bias": {7: 50.0}},
    ],
    ids=str,
)
def test_one_unusual_row_leaves_the_others_their_head(engine, monkeypatch, unusual):
    odd, others = request("odd", [9], max_tokens=3, **unusual), plain(4)
    apart = answers(engine, *others) | answers(engine, odd)
    answers(engine, *plain(5))  # This captures the layers for so many rows.
    engine.executor.worker.sampler._plain._captures.clear()
    seen = watch(engine, monkeypatch, ["matmul", "head_topk", "summarise", "top_k"])
    assert answers(engine, *others[:2], odd, *others[2:]) == apart
    rows = {name: [len(first) for first in calls] for name, calls in seen.items()}
    # The layers' products are replayed from a capture, so only the head's are seen.
    # If every row is plain, the head too is captured in the first step and then replayed.
    heads = 1 if unusual.keys() <= {"top_k", "top_p"} else 3
    assert rows.pop("matmul") == [5] * heads
    assert rows == ({"summarise": [1] * 3, "top_k": [1] * 3} if "logprobs" in unusual else {})


def test_all_logits_have_one_stride_and_one_alignment(tiny_model, monkeypatch):
    """Triton compiles a kernel for each of these. The head has 307 rows, for 300 ids."""
    engine = engine_for(tiny_model(), speculation="ngram")
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    seen = watch(engine, monkeypatch, TAKE_LOGITS)
    drafted = {"structured_outputs": {"regex": "z+"}, "logprobs": 1, "max_tokens": 30}
    answers(
        engine,
        *(request(str(i), prompt, **params) for i, (prompt, params) in enumerate(MIXED)),
        *(request(name, [5], **drafted) for name in "ab"),
        request("scored", random_prompt(9), prompt_logprobs=1),
    )
    assert metric(engine, "spec_decode_num_accepted_tokens_total") > 0
    assert seen.keys() == {*TAKE_LOGITS}
    layouts = {(x.stride(0), x.data_ptr() % 16) for calls in seen.values() for x in calls}
    assert layouts == {(320, 0)}


def test_plain_rows_cost_the_sampler_no_python(engine, monkeypatch):
    sampler, lines = engine.executor.worker.sampler, []
    sample = sampler.sample

    def count(frame, event, _):
        lines[-1] += 1
        return count

    def traced(*arguments):
        lines.append(0)
        before = sys.gettrace()
        sys.settrace(lambda f, *_: count if "dovetail_engine" in f.f_code.co_filename else None)
        try:
            output = sample(*arguments)()
        finally:
            sys.settrace(before)
        return lambda: output

    def lines_of_a_step(rows):
        forced = request("forced", [9], max_tokens=3, allowed_token_ids=[77], logprobs=1)
        lines.clear()
        answers(engine, forced, *plain(rows))
        return lines[1]

    monkeypatch.setattr(sampler, "sample", traced)
    assert 0 < lines_of_a_step(2) == lines_of_a_step(40)
