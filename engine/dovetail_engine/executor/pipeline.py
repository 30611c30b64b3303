"""Getting steps through the model: whole in this process, or split over several stages."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.core.step import Step
from dovetail_engine.protocol.sampling import Draw, SampledToken
from dovetail_engine.telemetry.metrics import StageTiming
from dovetail_engine.worker.model_runner import Chunk
from dovetail_engine.worker.worker import Drawn, Order, Worker


class Result(NamedTuple):
    drawn: Drawn
    forward_seconds: float
    stages: Sequence[StageTiming] = ()


class Pipeline(Protocol):
    depth: int
    """How many steps can be in flight."""

    def submit(self, step: Step) -> None: ...

    def collect(self) -> Result:
        """Wait for the oldest step."""

    def revisit(self, rows: list[int]) -> Callable[[list[Draw]], list[SampledToken | None]]:
        """A way to draw again from some rows of the step just collected. Needs a depth of 1."""


class Unsplit:
    depth = 1

    def __init__(self, stage: Worker) -> None:
        self._stage = stage

    def submit(self, step: Step) -> None:
        self._step = step

    def collect(self) -> Result:
        stage, step = self._stage, self._step
        started = stage.kernels.mark()
        self._hidden = stage.runner.forward(step.chunks)
        forwarded = stage.kernels.mark()
        # On a GPU the pass has only been queued, so writing the order overlaps it.
        drawn = stage.finish(self._hidden, step.order(), step.wanted)
        return Result(drawn, stage.kernels.seconds(started, forwarded))

    def revisit(self, rows: list[int]) -> Callable[[list[Draw]], list[SampledToken | None]]:
        assert self._stage.tail is not None
        return self._stage.tail.revisit(self._hidden, rows, self._step.wanted)


class Parcel(NamedTuple):
    """A step on its way between stages."""

    chunks: list[Chunk]
    order: Order
    activations: np.ndarray | None = None
    """The residual stream's own bytes, so that nothing is lost."""


def pass_through(stage: Worker, parcel: Parcel) -> tuple[Parcel | Drawn, StageTiming]:
    """Run one stage's layers, giving the next stage's parcel or, at the end, the tail's answer."""
    kernels = stage.kernels
    started, incoming = kernels.mark(), parcel.activations
    states = stage.runner.forward(
        parcel.chunks, None if incoming is None else torch.from_numpy(incoming.copy())
    )
    computed = kernels.seconds(started, kernels.mark())
    if stage.tail:
        return stage.finish(states, parcel.order), StageTiming(computed)
    started = time.perf_counter()
    activations = states.view(torch.uint8).cpu().numpy()
    encoded = time.perf_counter() - started
    timing = StageTiming(computed, encode_seconds=encoded, activation_bytes=activations.nbytes)
    return parcel._replace(activations=activations), timing


class LaterStages(Protocol):
    """Processes that each run `pass_through` on a stage of their own, and hand the parcel on."""

    def affordable(self) -> list[Capacity]:
        """What each has room for, once it has loaded its weights."""

    def start(self, capacity: Capacity) -> None: ...

    def send(self, parcel: Parcel) -> None:
        """Returns once the next stage has the parcel."""

    def receive(self) -> tuple[Drawn, list[StageTiming]]:
        """Wait for the oldest parcel to come out at the end."""


class Split:
    """This process is the first stage. It starts on the next step while the others finish one."""

    def __init__(self, first: Worker, later: LaterStages, depth: int) -> None:
        self._first, self._later, self.depth = first, later, depth
        self._timings: list[StageTiming] = []

    def submit(self, step: Step) -> None:
        parcel, timing = pass_through(self._first, Parcel(step.chunks, step.order()))
        assert isinstance(parcel, Parcel)
        started = time.perf_counter()
        self._later.send(parcel)
        self._timings.append(timing._replace(send_seconds=time.perf_counter() - started))

    def collect(self) -> Result:
        drawn, later = self._later.receive()
        timings: list[StageTiming] = []
        after = sum(t.sample_seconds + t.copy_seconds for t in drawn.timings.values())
        for timing in reversed([self._timings.pop(0), *later]):
            timings.append(timing._replace(downstream_wait_seconds=after if timings else 0.0))
            after += timing.own_seconds
        return Result(drawn, sum(timing.compute_seconds for timing in timings), timings[::-1])

    def revisit(self, rows: list[int]) -> Callable[[list[Draw]], list[SampledToken | None]]:
        raise RuntimeError("The last stage has moved on to another step.")
