"""A replica's share of a GPU, and a stage that finds no room on one."""

import asyncio
from unittest import mock

import pytest
import ray
import torch

from dovetail_engine import ModelError
from dovetail_serve.cluster import placement
from dovetail_serve.cluster.stages import StageActor, StageActors
from dovetail_serve.settings import Settings


@pytest.mark.parametrize(
    ("given", "share"),
    [
        ({"num_gpus": 1, "gpu_memory_utilization": 0.97}, 0.97),
        ({"num_gpus": 0.5}, 0.45),
        ({"num_gpus": 0.25, "gpu_memory_utilization": 1}, 0.225),
        ({"num_gpus": 0.5, "gpu_memory_utilization": 0.4}, 0.4),
    ],
    ids=str,
)
def test_replicas_that_share_a_gpu_fit_it_together(given, share):
    options = placement.engine_options(Settings(model="any", device="cuda", **given))
    assert options.gpu_memory_utilization == share


def test_a_later_stage_with_no_room_for_its_pages_gives_the_advice(monkeypatch):
    monkeypatch.setattr("dovetail_serve.cluster.stages.log_to_stderr", lambda: None)
    monkeypatch.setattr(ray, "get", lambda calls: [*map(asyncio.run, calls)])
    exhausted = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA"))
    monkeypatch.setattr("dovetail_engine.worker.loading.Worker", exhausted)
    stage = StageActor(Settings(model="any"), 1, None)
    stage._shard = mock.Mock(ranks=None)
    stages = object.__new__(StageActors)
    stages._actors = [mock.Mock(**{"start.remote": stage.start})]
    with pytest.raises(ModelError, match=r"^Stage 1: The GPU ran out of memory"):
        stages.start(mock.sentinel.capacity)
