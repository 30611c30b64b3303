"""The step loop knows its executor only by the plain data that they exchange."""

import gc
import types
from array import array
from collections import deque

import pytest
import torch

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.specs import FullAttentionSpec
from dovetail_engine.control import DescribeWorker, WorkerInfo
from dovetail_engine.core.engine import Engine
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.step import ModelOutput
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_kernels.interface.attention import Heads
from tests.engine.driving import PLAIN, answers, engine_for, metric, request
from tests.engine.staging import pickled, staged_engine


class CountingExecutor:
    """It has no model: a row's next token is one more than its own. Messages are pickled."""

    can_resample = False

    def __init__(self, max_in_flight):
        self.max_in_flight = max_in_flight
        self.most_in_flight = 0
        self._step = None
        self._outputs = deque()

    def control(self, command):
        assert command == DescribeWorker()
        sizes = {"max_model_len": 64, "max_batch_size": 4, "max_batch_tokens": 9, "page_size": 4}
        specs = (FullAttentionSpec(Heads(1, 1, 2)),)
        info = WorkerInfo(
            device="none",
            dtype="none",
            queues_work=False,
            capacity=Capacity(**sizes, groups=specs, pages=20),
            kv_bytes=0,
            cache_specs=specs,
            draft_model=None,
        )
        return [pickled(info)]

    def execute(self, step):
        self._step = pickled(step)

    def sample(self, inputs):
        tokens = [self._step.tokens[row] + 1 for row in pickled(inputs).rows]
        self._outputs.append(ModelOutput(array("i", tokens)))
        self.most_in_flight = max(self.most_in_flight, len(self._outputs))

    def collect(self):
        return pickled(self._outputs.popleft())


@pytest.mark.parametrize("max_in_flight", [1, 3])
def test_the_step_loop_runs_on_any_executor_at_any_depth(max_in_flight):
    executor = CountingExecutor(max_in_flight)
    engine = Engine(
        executor,
        EngineOptions(**PLAIN),
        vocabulary=Vocabulary(999, frozenset(), lambda _: b"x"),
        sampling_defaults={},
        metrics=EngineMetrics(),
    )
    starts = range(100, 700, 100)
    results = answers(engine, *(request(str(n), range(n - 12, n), max_tokens=20) for n in starts))
    assert [results[str(n)].tokens for n in starts] == [[*range(n, n + 20)] for n in starts]
    assert executor.most_in_flight == max_in_flight
    assert metric(engine, "num_preemptions_total") > 0


def device_objects(root, but):
    """The types of the tensors and the workers' objects that `root` leads to, except by `but`."""
    seen = {id(but): but}
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType):
            continue
        seen[id(value)] = value
        if isinstance(value, types.FunctionType):  # Its globals would lead to everything.
            pending += value.__closure__ or ()
        else:
            pending += gc.get_referents(value)
    kinds = {type(value) for value in seen.values()}
    return {k for k in kinds if k is torch.Tensor or ".worker." in str(k.__module__)}


def test_the_step_loop_reaches_no_worker_and_no_weight_but_through_the_executor(
    tiny_model, tmp_path
):
    drafting = {"speculation": "draft", "draft_model": tiny_model()}
    engine = engine_for(tiny_model(), paced=True, lora_dir=str(tmp_path), **drafting)
    answers(engine, request("a", [5, 6, 7]))
    assert device_objects(engine, but=engine.executor) == set()
    assert {torch.Tensor, type(engine.executor.worker)} <= device_objects(engine, but=None)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_stage_that_runs_out_of_memory_fails_that_step_alone(tiny_model, monkeypatch, stage):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    engine, remote = staged_engine(tiny_model("llama-deep"), stages=3)
    asked = request("a", [5, 6, 7])
    with monkeypatch.context() as patch:
        patch.setattr([engine.executor.worker, *remote.workers][stage].runner, "forward", exhausted)
        (output,) = answers(engine, asked)["a"].outputs
    assert "GPU ran out of memory" in output.stop_reason
    assert answers(engine, asked) == answers(engine_for(tiny_model("llama-deep")), asked)


def test_an_interrupted_step_leaves_the_engine_usable(tiny_model, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    engine, asked = engine_for(tiny_model()), request("a", [5, 6, 7])
    expected = answers(engine, asked)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.executor.worker.runner, "forward", interrupted)
        answers(engine, asked)
    assert engine.load == 0
    assert answers(engine, asked) == expected
