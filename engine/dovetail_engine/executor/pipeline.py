"""The executor for pipeline parallelism, where each stage holds some of the layers."""

import time
from collections import deque
from typing import NamedTuple, Protocol

import numpy as np

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.protocol.step import ModelOutput, SamplingInput, SchedulerOutput
from dovetail_engine.protocol.timings import StageTiming
from dovetail_engine.worker.worker import Worker


class IntermediateTensors(NamedTuple):
    """A step on its way between stages. It has no activations if an earlier stage failed it."""

    step: SchedulerOutput
    sampling: SamplingInput
    activations: np.ndarray | None


class LaterStages(Protocol):
    """Processes that each call `run_stage` on a worker of their own, and hand the result on."""

    def capacities(self) -> list[Capacity]:
        """What each has room for, once it has loaded its weights."""

    def start(self, capacity: Capacity) -> None: ...

    def send(self, tensors: IntermediateTensors) -> None:
        """Return once the next stage has them."""

    def receive(self) -> tuple[ModelOutput, list[StageTiming]]:
        """Wait for the oldest step to come out of the last stage."""


def run_stage(
    worker: Worker, incoming: IntermediateTensors
) -> tuple[IntermediateTensors | ModelOutput, StageTiming]:
    """Run one stage's layers. The last stage also samples."""
    worker.execute(incoming.step, incoming.activations)
    if worker.sampler:
        return worker.sample(incoming.sampling)(), StageTiming(worker.forward_seconds())
    return _hand_on(worker, incoming.step, incoming.sampling)


def _hand_on(
    worker: Worker, step: SchedulerOutput, sampling: SamplingInput
) -> tuple[IntermediateTensors, StageTiming]:
    computed = worker.forward_seconds()
    started = time.perf_counter()
    activations = worker.activations()
    encoded = time.perf_counter() - started
    size = 0 if activations is None else activations.nbytes
    timing = StageTiming(computed, encode_seconds=encoded, activation_bytes=size)
    return IntermediateTensors(step, sampling, activations), timing


class PipelineExecutor:
    """This process is the first stage. It starts on the next step while the others finish one."""

    can_resample = False

    def __init__(self, worker: Worker, later: LaterStages, stages: int) -> None:
        self.worker = worker
        self._later = later
        self.max_in_flight = stages
        self._timings: deque[StageTiming] = deque()

    def execute(self, step: SchedulerOutput) -> None:
        self._step = step
        self.worker.execute(step)

    def sample(self, inputs: SamplingInput) -> None:
        tensors, timing = _hand_on(self.worker, self._step, inputs)
        started = time.perf_counter()
        self._later.send(tensors)
        self._timings.append(timing._replace(send_seconds=time.perf_counter() - started))

    def collect(self) -> ModelOutput:
        output, later = self._later.receive()
        timings: list[StageTiming] = []
        after = sum(t.sample_seconds + t.copy_seconds for t in output.sample_timings.values())
        for timing in reversed([self._timings.popleft(), *later]):
            timings.append(timing._replace(downstream_wait_seconds=after if timings else 0.0))
            after += timing.own_seconds
        output.forward_seconds = sum(timing.compute_seconds for timing in timings)
        output.stage_timings = timings[::-1]
        return output

    def resample(self, inputs: SamplingInput, open_rows: list[int]) -> ModelOutput:
        raise RuntimeError("The last stage has moved on to another step.")

    def cancel(self, request_id: str) -> None:
        """The last stage is not told, so it finishes the draws that it has been sent."""
