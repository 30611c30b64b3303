"""One device's part of a model: its layers and their pages, and on the last stage the sampler."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.model import Model
from dovetail_engine.loader.quantisation_config import QuantisationConfig
from dovetail_engine.loader.updates import open_tower, open_update
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.step import (
    MAX_DRAFTING,
    DraftInput,
    ModelOutput,
    SamplingInput,
    SchedulerOutput,
    TowerInput,
    TowerOutput,
)
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.ranks.orders import EndWarmUp, RunHead, RunLayers
from dovetail_engine.worker.device import is_interpreted
from dovetail_engine.worker.drafting import DraftRunner
from dovetail_engine.worker.model_runner import ModelRunner, dummy_step
from dovetail_engine.worker.pooler import Pooler
from dovetail_engine.worker.sampler import Pending, Sampler
from dovetail_engine.worker.split_head import FollowingHead
from dovetail_engine.worker.step_tail import StepDraws
from dovetail_engine.worker.tower_runner import TowerRunner
from dovetail_engine.worker.updating import LoadedTower, LoadedWeights
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.lora import LoraPair

_PREFILL_ROWS = 80  # This is enough for a GPU to take the kernels that it has for prompts.


class LoadedDraft(NamedTuple):
    """A draft model that has its weights."""

    model: CausalLM
    capacity: Capacity
    cache_bytes: int
    """What a worker is going to take for its pages and states."""


@dataclass(frozen=True, kw_only=True)
class ModelShard:
    """One stage's weights on its device. A `Worker` adds the KV cache, which is sized later."""

    model: Model
    weights: LoadedWeights
    quantisation: QuantisationConfig | None
    kernels: Kernels
    dtype: torch.dtype
    options: EngineOptions
    vocab_size: int
    sampler: Sampler | Pooler | None
    """Only the first rank of the last stage has one."""
    draft: LoadedDraft | None
    ranks: RankGroup | None = None
    tower: LoadedTower | None = None
    """Only the first rank of the first stage has one."""


class ForwardPass(NamedTuple):
    """A step that a worker has started. Its states are valid until the next one starts."""

    step: SchedulerOutput
    states: Tensor | None
    """There are none if it ran out of memory, here or on an earlier stage."""
    start_mark: Any
    end_mark: Any
    draws: StepDraws | None

    def activations(self) -> np.ndarray | None:
        """The states' own bytes, so that nothing is lost on the way to the next stage."""
        return None if self.states is None else self.states.view(torch.uint8).cpu().numpy()


class Worker:
    """A step is `execute`, and on the last stage then `sample`.

    Running out of device memory fails that step alone: its result says so, and nothing is raised.
    Under tensor parallelism that holds only outside the layers and the head. The executor calls the
    first rank's worker, and the others `obey` it.
    """

    def __init__(
        self, shard: ModelShard, capacity: Capacity, warm_up_rows: int | None = None
    ) -> None:
        """It reserves its pages and runs each kernel, so that no request waits for the compiler."""
        self.model = shard.model
        self.weights = shard.weights
        self.open_update = functools.partial(
            open_update, quantisation=shard.quantisation, quantize=shard.options.quantize
        )
        self.tower_weights = shard.tower
        self.open_tower = functools.partial(open_tower, quantisation=shard.quantisation)
        self.tower = _new_tower_runner(shard, capacity)
        self.kernels = shard.kernels
        self.dtype = shard.dtype
        self.options = shard.options
        self.sampler = shard.sampler
        self.ranks = shard.ranks
        self._following_head = _new_following_head(shard, capacity)
        self._gathered = 0.0
        """The seconds in collectives that `gathered` has reported."""
        self._gathered_in_step = 0.0
        head = shard.sampler.plain_head if isinstance(shard.sampler, Sampler) else None
        # These two hold all of the CUDA graphs, and must be dropped together. The graphs of one
        # stream share a cuBLAS workspace, which torch frees when any of them goes.
        self.runner = ModelRunner(
            shard.model,
            shard.kernels,
            shard.dtype,
            capacity,
            head=head,
            ranks=shard.ranks,
            features=self.tower.features if self.tower else None,
        )
        self.drafter = _new_drafter(shard, self.runner)
        if not is_interpreted(shard.kernels.device):
            usual_rows = _PREFILL_ROWS if shard.kernels.runtime.pads_steps else 2
            self.warm_up(warm_up_rows or min(usual_rows, capacity.longest_chunk))

    def execute(
        self, step: SchedulerOutput, activations: np.ndarray | None = None, overlap: bool = False
    ) -> ForwardPass:
        """Start a forward pass. On a GPU, or with `overlap`, this returns once it is queued."""
        runtime = self.kernels.runtime
        start_mark = runtime.mark()
        states = None
        try:
            if self.model.layer_range.first:
                states = self.runner.forward(step, overlap=overlap)
            elif activations is not None:
                states = self.runner.forward(step, torch.from_numpy(activations.copy()))
        except torch.OutOfMemoryError:
            pass
        return ForwardPass(step, states, start_mark, runtime.mark(), self.runner.draws)

    def seconds(self, forward: ForwardPass) -> float:
        """Wait for a forward pass, and return how long it took."""
        return self.kernels.runtime.seconds(forward.start_mark, forward.end_mark)

    def sample(
        self, forward: ForwardPass, inputs: SamplingInput, open_rows: list[int] | None = None
    ) -> Pending:
        """Start the draws. The function returned waits for them, and can follow the next `execute`.

        With `open_rows`, this is a further call for the same step: see `Executor.resample`.
        """
        assert self.sampler is not None
        states = forward.states
        if states is None:
            return _out_of_memory
        slots = self.runner.slots
        try:
            if isinstance(self.sampler, Pooler):
                pending = self.sampler.pool(states, inputs, self._row_adapters(forward.step))
            elif open_rows is None:
                pending = self.sampler.sample(states, inputs, slots, forward.draws)
            else:
                pending = self.sampler.resample(states, inputs, slots, open_rows)
            if self.drafter and inputs.drafted:
                pending = self.drafter.verify(inputs.drafted, pending)
        except torch.OutOfMemoryError:
            return _out_of_memory
        gathered = self.gathered(same_step=open_rows is not None)

        def finish() -> ModelOutput:
            output = pending()
            output.forward_seconds = self.seconds(forward)
            output.gather_seconds = gathered()
            return output

        return finish

    def gathered(self, same_step: bool = False) -> Callable[[], float]:
        """Queue a reading of the time that this step has spent in collectives.

        The function returned raises if a rank has been lost, since the step is then void.
        """
        if self.ranks is None:
            return lambda: 0.0
        ranks = self.ranks
        assert self.kernels.collectives is not None
        read_total = self.kernels.collectives.seconds()

        def read() -> float:
            total = read_total()
            ranks.check()
            self._gathered_in_step = self._gathered_in_step * same_step + total - self._gathered
            self._gathered = total
            return self._gathered_in_step

        return read

    def obey(self, order: RunLayers | RunHead) -> None:
        """Do this rank's part of what the first rank has begun."""
        if isinstance(order, RunHead):
            assert self._following_head is not None
            self._following_head.obey(order)
            return
        runner = self.drafter.runner if order.drafts and self.drafter else self.runner
        incoming = None if order.activations is None else torch.from_numpy(order.activations)
        runner.forward(order.step, incoming)

    def draft(self, inputs: DraftInput) -> ModelOutput:
        assert self.drafter is not None
        return self.drafter.draft(inputs)

    def run_tower(self, inputs: TowerInput) -> TowerOutput:
        assert self.tower is not None
        return self.tower.run(inputs)

    def adaptable(self) -> list[Lora]:
        """The places where a LoRA adapter can add to what this worker holds."""
        loras = self.model.adaptable(self.model.layer_range)
        return [*loras, *(self.tower.tower.loras() if self.tower else ())]

    def cancel(self, request_id: str) -> None:
        if isinstance(self.sampler, Sampler):
            self.sampler.cancelled.add(request_id)

    def _row_adapters(self, step: SchedulerOutput) -> np.ndarray | None:
        """The adapter slot of each row of a step, if the worker has any."""
        if not self.runner.capacity.max_loras:
            return None
        return self.runner.slots.adapters[step.slots].repeat(step.counts)

    def warm_up(self, rows: int) -> None:
        """Run every kernel, on a prompt of this many rows. It overwrites slots and pages."""
        if self.ranks and not self.ranks.leads:
            while not isinstance(order := self.ranks.listen(), EndWarmUp):
                self.obey(order)
        else:
            self._lead_warm_up(rows)
        stacks = (lora.stack for lora in self.adaptable())
        if stack := next(filter(None, stacks), None):
            down = torch.zeros(1, stack.shape.in_features)
            zeros = [LoraPair(down, torch.zeros(width, 1), 0) for width in stack.shape.widths]
            self.kernels.lora.fill(stack, 0, [*zeros])

    def _lead_warm_up(self, rows: int) -> None:
        hidden = self.runner.forward(dummy_step(self.runner.capacity, [[0] * rows], 0))
        if self.sampler:
            self.sampler.warm_up(hidden)
        if self.drafter:
            self.drafter.warm_up()
        if self.tower:
            self.tower.warm_up(rows)
        if self.ranks:
            self.ranks.tell(EndWarmUp())
            self.gathered()()  # Waiting for another rank's compiler is no part of the first step.


def _new_tower_runner(shard: ModelShard, capacity: Capacity) -> TowerRunner | None:
    if shard.tower is None or capacity.images is None:
        return None
    return TowerRunner(shard.tower.tower, shard.kernels, shard.dtype, capacity.images.longest_run)


def _new_following_head(shard: ModelShard, capacity: Capacity) -> FollowingHead | None:
    model = shard.model
    if shard.ranks is None or shard.ranks.leads or not model.layer_range.last:
        return None
    assert isinstance(model, CausalLM)
    rows = capacity.max_sampled_rows
    return FollowingHead(shard.kernels, model, shard.vocab_size, rows, shard.ranks, shard.dtype)


def _new_drafter(shard: ModelShard, main: ModelRunner) -> DraftRunner | None:
    if draft := shard.draft:
        model = draft.model
        capacity = draft.capacity
    elif isinstance(shard.model, CausalLM) and shard.model.mtp:
        model = shard.model
        rows = min(main.capacity.max_batch_size, MAX_DRAFTING)
        capacity = replace(main.capacity, max_batch_tokens=rows)
    else:
        return None
    return DraftRunner(model, shard.kernels, shard.dtype, capacity, main, shard.vocab_size)


def _out_of_memory() -> ModelOutput:
    return ModelOutput(error=OUT_OF_DEVICE_MEMORY)
