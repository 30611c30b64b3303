"""A model split over stages. test_reuse.py mixes them with everything else."""

import json

import pytest

from dovetail_engine import LLM
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ModelError
from tests import backends
from tests.engine.driving import answers, engine_for, metric, random_prompt, request
from tests.engine.staging import staged_engine

BATCH = [request(str(i), random_prompt(5 + i, i), i, max_tokens=3, logprobs=2) for i in range(3)]


@pytest.mark.parametrize("variant", ["llama", "qwen2", "smollm3"])
def test_two_stages_give_the_bits_of_one(tiny_model, variant):
    split, _ = staged_engine(tiny_model(variant), stages=2)
    assert answers(split, *BATCH) == answers(engine_for(tiny_model(variant)), *BATCH)


def test_two_stages_on_triton(tiny_model, monkeypatch):
    device = backends.select("triton", monkeypatch)
    options = {"device": device, "max_batch_size": 2, "kv_cache_gb": 0.001, "dtype": "float32"}
    split, remote = staged_engine(tiny_model(), stages=2, **options)
    assert remote.workers[0].runner.buckets[:3] == [1, 2, 4]
    monkeypatch.undo()
    expected = answers(engine_for(tiny_model()), BATCH[0])["0"]
    assert answers(split, BATCH[0])["0"].tokens == expected.tokens


def test_every_stage_has_a_step_in_flight_and_reports_on_it(tiny_model, tmp_path):
    trace = tmp_path / "trace.jsonl"
    engine, remote = staged_engine(tiny_model("llama-deep"), stages=3, trace_file=str(trace))
    answers(engine, *BATCH)
    assert remote.most_in_flight == 3
    rows = sum(len(asked.prompt) + 2 for asked in BATCH)
    sent = [metric(engine, "stage_activation_bytes_total", stage=stage) for stage in "012"]
    assert sent == [rows * 48 * 4, rows * 48 * 4, 0]
    first, second, last = json.loads(trace.read_text().splitlines()[0])["stages"]
    assert first["downstream_wait_seconds"] > second["compute_seconds"] + last["compute_seconds"]
    assert last["downstream_wait_seconds"] == 0


@pytest.mark.parametrize("stages", [2, 3, 4, 30])
def test_stages_cover_the_layers_and_hold_about_as_much_as_each_other(smollm2, stages):
    checkpoint = Checkpoint(str(smollm2))
    model, weights = checkpoint.new_model(), checkpoint.open_weights()
    ranges = [model.stage(index, stages) for index in range(stages)]
    assert [layer for layer_range in ranges for layer in layer_range.layers] == list(range(30))
    assert all(layer_range.layers for layer_range in ranges)
    sizes = [model.weight_bytes(layer_range, weights, model.config.dtype) for layer_range in ranges]
    assert stages == 30 or max(sizes) < 1.15 * min(sizes)


def test_impossible_splits_are_refused(tiny_model):
    with pytest.raises(ModelError, match="stages is 3, but this model has only 2 layers"):
        staged_engine(tiny_model(), stages=3)
    with pytest.raises(ModelError, match="needs Ray's actors"):
        LLM(tiny_model(), stages=2)
