"""The executor for pipeline parallelism, where each stage holds some of the layers."""

import time
from collections import deque
from typing import Any, NamedTuple, Protocol

import numpy as np

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.control import Command, Reply, Result, results_of
from dovetail_engine.protocol.step import (
    DraftInput,
    ModelOutput,
    SamplingInput,
    SchedulerOutput,
    TowerInput,
    TowerOutput,
)
from dovetail_engine.protocol.timings import StageTiming
from dovetail_engine.worker.handlers import run_command
from dovetail_engine.worker.worker import ForwardPass, Worker


class IntermediateTensors(NamedTuple):
    """A step on its way between stages. It has no activations if an earlier stage failed it."""

    step: SchedulerOutput
    sampling: SamplingInput
    activations: np.ndarray | None


class RemoteStages(Protocol):
    """The stages after the first: processes that each have a worker of their own."""

    def capacities(self) -> list[Capacity]:
        """What each has room for, once it has loaded its weights."""

    def start(self, capacity: Capacity) -> None:
        """Have each start its worker."""

    def send(self, tensors: IntermediateTensors) -> None:
        """Return once the second stage has them. Each calls `run_stage`, and hands the step on."""

    def receive(self) -> tuple[ModelOutput, list[StageTiming]]:
        """Wait for the oldest step to come out of the last stage."""

    def control(self, command: Command[Any]) -> list[Reply]:
        """Have each call `run_command`. By then, every step that was sent has been received."""


def run_stage(
    worker: Worker, incoming: IntermediateTensors
) -> tuple[IntermediateTensors | ModelOutput, StageTiming]:
    """Run one stage's layers. The last stage also samples."""
    forward = worker.execute(incoming.step, incoming.activations)
    if worker.sampler:
        output = worker.sample(forward, incoming.sampling)()
        return output, StageTiming(worker.seconds(forward), gather_seconds=output.gather_seconds)
    return _hand_on(worker, forward, incoming.sampling)


def _hand_on(
    worker: Worker, forward: ForwardPass, sampling: SamplingInput
) -> tuple[IntermediateTensors, StageTiming]:
    compute_seconds = worker.seconds(forward)
    started = time.perf_counter()
    activations = forward.activations()
    timing = StageTiming(
        compute_seconds,
        encode_seconds=time.perf_counter() - started,
        activation_bytes=0 if activations is None else activations.nbytes,
        gather_seconds=worker.gathered()(),
    )
    return IntermediateTensors(forward.step, sampling, activations), timing


class PipelineExecutor:
    """This process is the first stage. It starts on the next step while the others finish one."""

    can_resample = False

    def __init__(self, worker: Worker, remote_stages: RemoteStages, stages: int) -> None:
        self.worker = worker
        self.max_in_flight = stages
        self._remote_stages = remote_stages
        self._forward: ForwardPass | None = None
        self._sent: deque[StageTiming] = deque()
        """The first stage's timing of each step that the others have yet to return."""
        self._received: deque[ModelOutput] = deque()
        """The steps that a command had to wait for, until they are collected."""

    def execute(self, step: SchedulerOutput) -> None:
        self._forward = self.worker.execute(step)

    def sample(self, inputs: SamplingInput) -> None:
        assert self._forward is not None
        tensors, timing = _hand_on(self.worker, self._forward, inputs)
        started = time.perf_counter()
        self._remote_stages.send(tensors)
        self._sent.append(timing._replace(send_seconds=time.perf_counter() - started))

    def collect(self) -> ModelOutput:
        return self._received.popleft() if self._received else self._receive()

    def resample(self, inputs: SamplingInput, open_rows: list[int]) -> ModelOutput:
        raise RuntimeError("The last stage has moved on to another step.")

    def draft(self, inputs: DraftInput) -> ModelOutput:
        return self.worker.draft(inputs)

    def run_tower(self, inputs: TowerInput) -> TowerOutput:
        return self.worker.run_tower(inputs)

    def control(self, command: Command[Result]) -> list[Result]:
        first_reply = run_command(command, self.worker)
        # A command goes straight to each stage, so it would overtake a step that is on its way.
        while self._sent:
            self._received.append(self._receive())
        return results_of(command, [first_reply, *self._remote_stages.control(command)])

    def cancel(self, request_id: str) -> None:
        """The last stage is not told, so it finishes the draws that it has been sent."""

    def _receive(self) -> ModelOutput:
        output, remote_timings = self._remote_stages.receive()
        timings: list[StageTiming] = []
        after = sum(t.sample_seconds + t.copy_seconds for t in output.sample_timings.values())
        for timing in reversed([self._sent.popleft(), *remote_timings]):
            timings.append(timing._replace(downstream_wait_seconds=after if timings else 0.0))
            after += timing.own_seconds
        output.forward_seconds = sum(timing.compute_seconds for timing in timings)
        output.gather_seconds = sum(timing.gather_seconds for timing in timings)
        output.stage_timings = timings[::-1]
        return output
