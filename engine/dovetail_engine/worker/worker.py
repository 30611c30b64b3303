"""One device's part of a model: its layers and their pages, and on the last stage the sampler."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.model import Model
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY
from dovetail_engine.protocol.step import MAX_DRAFTING, ModelOutput, SamplingInput, SchedulerOutput
from dovetail_engine.worker.drafting import DraftRunner
from dovetail_engine.worker.model_runner import ModelRunner, dummy_step
from dovetail_engine.worker.pooler import Pooler
from dovetail_engine.worker.sampler import Sampler
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.lora import LoraPair

_PREFILL_ROWS = 80  # This is enough for a GPU to take the kernels that it has for prompts.


class LoadedDraft(NamedTuple):
    """A draft model that has its weights, and no runner yet."""

    model: CausalLM
    capacity: Capacity
    vocab_size: int


class Runners(NamedTuple):
    """All that holds a worker's CUDA graphs. They are made together, and dropped together.

    The graphs of one stream share a cuBLAS workspace, which torch frees when any of them goes.
    """

    main: ModelRunner
    drafter: DraftRunner | None


class Worker:
    """A step is `execute`, then `sample` or `activations`.

    Running out of device memory fails that step alone: its result says so, and nothing is raised.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        dtype: torch.dtype,
        sampler: Sampler | Pooler | None,
        warms_up: bool,
        draft: LoadedDraft | None = None,
    ) -> None:
        self.model = model
        self.kernels = kernels
        self.sampler = sampler
        self.dtype = dtype
        self._warms_up = warms_up
        self._draft = draft
        self._states: Tensor | None = None
        self.drafter: DraftRunner | None = None

    def start(self, capacity: Capacity) -> None:
        rows = _PREFILL_ROWS if self.kernels.runtime.pads_steps else 2
        self.runner, self.drafter = self.dry_run(capacity, min(rows, capacity.longest_chunk))

    def dry_run(self, capacity: Capacity, rows: int) -> Runners:
        """Reserve pages and run each kernel, so that no request waits for the compiler."""
        runner = ModelRunner(self.model, self.kernels, self.dtype, capacity)
        runners = Runners(runner, self._new_drafter(runner))
        if self._warms_up:
            hidden = runner.forward(dummy_step(capacity, [[0] * rows], 0))
            if self.sampler:
                self.sampler.warm_up(hidden)
            if runners.drafter:
                runners.drafter.warm_up()
            self._warm_up_lora()
        return runners

    def _warm_up_lora(self) -> None:
        stacks = (lora.stack for lora in self.model.adaptable(self.model.layer_range))
        if stack := next(filter(None, stacks), None):
            inputs = stack.shape.in_features
            widths = stack.shape.widths
            zeros = [LoraPair(torch.zeros(1, inputs), torch.zeros(w, 1), 0) for w in widths]
            self.kernels.lora.fill(stack, 0, [*zeros])

    def _new_drafter(self, main: ModelRunner) -> DraftRunner | None:
        has_mtp = isinstance(self.model, CausalLM) and self.model.mtp
        if draft := self._draft:
            runner = ModelRunner(draft.model, self.kernels, self.dtype, draft.capacity)
            vocab_size = draft.vocab_size
        elif has_mtp and isinstance(self.sampler, Sampler):
            rows = min(main.capacity.max_batch_size, MAX_DRAFTING)
            few = replace(main.capacity, max_batch_tokens=rows)
            runner = ModelRunner(self.model, self.kernels, self.dtype, few, main)
            vocab_size = self.sampler.vocab_size
        else:
            return None
        if not (main.buckets and runner.buckets):  # A failed capture has dropped some graphs.
            main.drop_graphs()
            runner.drop_graphs()
        return DraftRunner(runner, self.kernels, vocab_size)

    def execute(self, step: SchedulerOutput, activations: np.ndarray | None = None) -> None:
        """Start a forward pass. On a GPU this returns as soon as it is queued."""
        for slot, adapter in step.new_adapters.items():
            for lora in self.model.adaptable(self.model.layer_range):
                lora.fill(self.kernels, slot, adapter.pairs)
            for layer in self.model.replaceable:
                layer.replace(self.kernels, slot, adapter.whole, self.dtype)
        self._step = step
        self._started = self.kernels.runtime.mark()
        self._states = None
        try:
            if self.model.layer_range.first:
                self._states = self.runner.forward(step)
            elif activations is not None:
                self._states = self.runner.forward(step, torch.from_numpy(activations.copy()))
        except torch.OutOfMemoryError:
            pass
        self._finished = self.kernels.runtime.mark()

    def forward_seconds(self) -> float:
        """Wait for the forward pass, and return how long it took."""
        return self.kernels.runtime.seconds(self._started, self._finished)

    def activations(self) -> np.ndarray | None:
        """The residual stream's own bytes, so that nothing is lost. None if the step has failed."""
        return None if self._states is None else self._states.view(torch.uint8).cpu().numpy()

    def sample(
        self, inputs: SamplingInput, open_rows: list[int] | None = None
    ) -> Callable[[], ModelOutput]:
        """Start the draws. The function returned waits for them, and can follow the next `execute`.

        With `open_rows`, this is a further call for the same step: see `Executor.resample`.
        """
        assert self.sampler is not None
        if self._states is None:
            return _out_of_memory
        slots = self.runner.slots
        forward = (self._started, self._finished)
        try:
            if isinstance(self.sampler, Pooler):
                pending = self.sampler.pool(self._states, inputs, self._row_adapters())
            elif open_rows is None:
                pending = self.sampler.sample(self._states, inputs, slots)
            else:
                pending = self.sampler.resample(self._states, inputs, slots, open_rows)
        except torch.OutOfMemoryError:
            return _out_of_memory

        def finish() -> ModelOutput:
            output = pending()
            output.forward_seconds = self.kernels.runtime.seconds(*forward)
            return output

        return finish

    def _row_adapters(self) -> np.ndarray | None:
        """The adapter slot of each row of the last step, if the worker has any."""
        if not self.runner.capacity.max_loras:
            return None
        return self.runner.slots.adapters[self._step.slots].repeat(self._step.counts)


def _out_of_memory() -> ModelOutput:
    return ModelOutput(error=OUT_OF_DEVICE_MEMORY)
