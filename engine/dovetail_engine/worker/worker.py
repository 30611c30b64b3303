"""A run of a model's layers, with their pages and, after the last layer, the tail."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.models.decoder import Decoder
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import Draw, SampledToken, SampleTiming
from dovetail_engine.worker.model_runner import Chunk, ModelRunner
from dovetail_engine.worker.sampler import Sampler

_PROMPT_ROWS = 80  # Enough that a GPU takes the kernels that it has for prompts.


class Scoring(NamedTuple):
    """Prompt tokens to describe, the first of which follows `row`."""

    row: int
    targets: Sequence[int]
    top: int


class Order(NamedTuple):
    """What the tail is to do with a step's final states."""

    draws: list[Draw]
    scorings: list[Scoring]


class Drawn(NamedTuple):
    """The tail's answer to an order."""

    picks: list[SampledToken | None]
    scores: list[list[TokenEvent]]
    timings: dict[str, SampleTiming]


class Worker:
    def __init__(self, decoder: Decoder, tail: Sampler | None, warms_up: bool) -> None:
        self.decoder, self.kernels, self.tail = decoder, decoder.kernels, tail
        self._warms_up = warms_up

    def start(self, capacity: Capacity) -> None:
        rows = _PROMPT_ROWS if self.kernels.pads_decode_steps else 2
        self.runner = self.rehearse(capacity, min(rows, capacity.longest_chunk))

    def rehearse(self, capacity: Capacity, rows: int) -> ModelRunner:
        """Reserve pages and run each kernel, so that no request waits for the compiler."""
        runner = ModelRunner(self.decoder, capacity)
        if self._warms_up:
            pages = array("i", range(capacity.pages_for(rows)))
            hidden = runner.forward([Chunk([0] * rows, 0, pages)])
            if self.tail:
                self.tail.warm_up(hidden)
        return runner

    def finish(
        self, hidden: Tensor, order: Order, wanted: Callable[[Draw], bool] = lambda _: True
    ) -> Drawn:
        tail = self.tail
        assert tail is not None
        scores = [tail.score(hidden[row:], targets, top) for row, targets, top in order.scorings]
        return Drawn(tail.pick(hidden, order.draws, wanted), scores, tail.timings)
