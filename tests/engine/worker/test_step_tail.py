"""A step of plain rows draws by itself, and gets the tokens that the sampler would."""

import json
import shutil
from unittest import mock

import pytest

from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.gpu.sampling.step import TritonStep
from tests import backends
from tests.engine.driving import answers, engine_for, metric, random_prompt, request
from tests.engine.staging import staged_engine

FILTERS = [{"temperature": 0}, {"temperature": 1.5}, {"top_k": 20, "top_p": 0.95}, {"top_p": 0.9}]
SUPPRESSED = range(0, 290, 2)


@pytest.fixture
def on_triton(monkeypatch):
    return {"device": backends.select("triton", monkeypatch), "kv_cache_gb": 0.01}


def plain_requests():
    return [
        request(str(i), random_prompt(1 + 2 * i, i), i, max_tokens=2, **filters)
        for i, filters in enumerate(FILTERS)
    ]


def tokens_and_second_parts(engine, *requests):
    """Each request's tokens, and the number of steps for which the sampler read the head."""
    sampler = engine.executor.worker.sampler
    with mock.patch.object(sampler, "logits", wraps=sampler.logits) as logits:
        results = answers(engine, *requests)
    ends = [result.outputs[-1] for result in results.values()]
    assert {(end.finish_reason, end.stop_reason) for end in ends} == {("length", None)}
    return {name: result.tokens for name, result in results.items()}, logits.call_count


def test_plain_rows_get_the_same_tokens_beside_a_row_with_a_rule(on_triton, tiny_model, tmp_path):
    """The model caps its logits and suppresses tokens, and the first step cuts a prompt."""
    folder = shutil.copytree(tiny_model("gemma4"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*SUPPRESSED]}))
    options = {"max_batch_size": 5, "max_batch_tokens": 12, "async_scheduling": True}
    engine = engine_for(folder, prefix_cache=False, **options | on_triton)
    fused, second_parts = tokens_and_second_parts(engine, *plain_requests())
    assert second_parts == 0
    assert not {token for tokens in fused.values() for token in tokens} & {*SUPPRESSED}

    penalised = request("penalised", [5], max_tokens=3, presence_penalty=1)
    written, second_parts = tokens_and_second_parts(engine, penalised, *plain_requests())
    assert second_parts == 3
    assert written.pop("penalised") and written == fused


def test_drafts_and_a_preempted_sequence_draw_at_their_own_positions(on_triton, tiny_model):
    repeating = request("a", [5, 6] * 4, 1, max_tokens=5, temperature=1.5)
    options = {"max_batch_size": 2, "speculation": "ngram", "async_scheduling": False}
    engine = engine_for(tiny_model(), **options | on_triton)
    speculator = engine.scheduler.speculator
    with mock.patch.object(speculator, "affords_drafts", return_value=False):
        expected, _ = tokens_and_second_parts(engine, repeating)

    def true_drafts(ready, *_):
        return {s: expected["a"][s.generated :][:2] for s in ready if s.generated == 1}

    def preempt_once(*arguments, schedule=engine.scheduler.schedule):
        for sequence in [*engine.scheduler.running]:
            if sequence.generated == 4 and not sequence.progress.in_flight:
                engine.scheduler.admission.requeue(sequence)
                preempted.append(sequence)
        return schedule(*arguments)

    preempted = []
    with (
        mock.patch.multiple(speculator, affords_drafts=lambda _: True, drafts=true_drafts),
        mock.patch.object(engine.scheduler, "schedule", preempt_once),
    ):
        assert tokens_and_second_parts(engine, repeating) == (expected, 0)
    assert metric(engine, "spec_decode_num_accepted_tokens_total") == 2
    assert len(preempted) == 1


def test_the_last_stage_of_a_pipeline_draws_in_its_steps(on_triton, tiny_model):
    asked = plain_requests()[1]
    expected, _ = tokens_and_second_parts(engine_for(tiny_model(), **on_triton), asked)
    engine, stages = staged_engine(tiny_model(), stages=2, **on_triton)
    stages.workers[-1].sampler.logits = lambda *_: pytest.fail("The sampler read the head.")
    assert answers(engine, asked)[asked.id].tokens == expected[asked.id]


def test_a_graph_that_replays_no_draws_is_dropped(on_triton, tiny_model, monkeypatch, caplog):
    def capture_without_the_tail(runtime, operations):
        def replay():
            with mock.patch.object(TritonStep, "draw"):
                operations()

        return replay

    monkeypatch.setattr(TritonRuntime, "capture", capture_without_the_tail)
    monkeypatch.setattr("dovetail_engine.worker.model_runner.graph_buckets", lambda _: [1])
    engine = engine_for(tiny_model(), max_batch_size=1, **on_triton)
    assert engine.executor.worker.runner.buckets == []
    assert "a replay of 1 rows differs" in caplog.text
