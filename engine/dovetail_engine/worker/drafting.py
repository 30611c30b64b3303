"""Runs a model that drafts: a small one with weights of its own, or a multi-token head."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.control import DraftModelInfo
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.model import Model
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY
from dovetail_engine.protocol.step import (
    MAX_DRAFT,
    MAX_DRAFTING,
    DeviceDraft,
    DraftDraw,
    DraftInput,
    DraftTiming,
    ModelOutput,
    Proposal,
    SchedulerOutput,
)
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_engine.sampling.host.sampler import warm_up_metadata
from dovetail_engine.worker import verification
from dovetail_engine.worker.model_runner import ModelRunner, dummy_step
from dovetail_engine.worker.sampler import Pending
from dovetail_engine.worker.split_head import new_head
from dovetail_engine.worker.step_tail import ChosenDraws
from dovetail_kernels.interface import Kernels


class _QueuedPass(NamedTuple):
    rows: int
    start_mark: Any
    end_mark: Any


class DraftRunner:
    def __init__(
        self,
        model: CausalLM,
        kernels: Kernels,
        dtype: torch.dtype,
        capacity: Capacity,
        main: ModelRunner,
        vocab_size: int,
    ) -> None:
        """It drafts for `main`, from the first `vocab_size` rows of the model's head."""
        self._model = model
        self._kernels = kernels
        self._vocab_size = vocab_size
        ranks = main.ranks if model.share else None  # A draft model is whole on the first rank.
        rows = min(capacity.max_batch_size, MAX_DRAFTING)
        self._head = new_head(kernels, model, vocab_size, rows, ranks)
        self.runner = runner = ModelRunner(
            model,
            kernels,
            dtype,
            capacity,
            drafts_for=main,
            head=self._head.for_steps(None),
            ranks=ranks,
        )
        if not (main.buckets and runner.buckets):  # A failed capture has dropped some graphs.
            main.drop_graphs()
            runner.drop_graphs()
        self._untimed: deque[_QueuedPass] = deque(maxlen=MAX_DRAFT)

    def describe(self, main: Model) -> DraftModelInfo:
        model = self._model
        weights_read = (model.mtp or model).weights_read(1) + model.head_weights
        return DraftModelInfo(
            capacity=self.runner.capacity,
            shares_cache=model.mtp is not None,
            relative_size=weights_read / (main.weights_read(1) + main.head_weights),
        )

    def warm_up(self) -> None:
        step = dummy_step(self.runner.capacity, [[0]], 0)
        settings = warm_up_metadata(self._vocab_size)
        self.draft(DraftInput(step, rows=[0], settings=[settings]))
        self.draft(DraftInput(replace(step, draft_draws=[DraftDraw(0, 0, settings.settings)])))
        self.verify([DeviceDraft(slot=0, length=1, after=0)], ModelOutput)()

    def draft(self, inputs: DraftInput) -> ModelOutput:
        try:
            if inputs.rows:
                return ModelOutput(drafts=self._propose(inputs))
            self._queue(inputs.step)
        except torch.OutOfMemoryError:  # Whatever this leaves in the cache can only spoil drafts.
            return ModelOutput(error=OUT_OF_DEVICE_MEMORY)
        return ModelOutput()

    def verify(self, drafted: Sequence[DeviceDraft], draws: Pending) -> Pending:
        """Compare these drafts with the draws that were just started, and add to their output."""
        runtime = self._kernels.runtime
        verified = verification.verify(runtime, self.runner.slots.last_tokens, drafted)
        passes = [*self._untimed]
        self._untimed.clear()

        def finish() -> ModelOutput:
            output = draws()
            output.verified = verified()
            output.draft_timings = [
                DraftTiming(each.rows, runtime.seconds(each.start_mark, each.end_mark))
                for each in passes
            ]
            return output

        return finish

    def _propose(self, inputs: DraftInput) -> list[Proposal]:
        kernels = self._kernels
        hidden = self.runner.forward(inputs.step)
        (rows,) = kernels.runtime.upload([np.array(inputs.rows, np.int64)])
        logits = self._head.logits(hidden.index_select(0, rows))
        batch = SamplingBatch.of(inputs.settings)
        peaks, totals, _ = kernels.sampling.summarise(logits)
        drawn = drawing.draw(kernels, logits, logits, batch._replace(metadata={}))
        tokens, peak, total = kernels.runtime.download([*drawn, peaks, totals])
        confidences = np.nan_to_num(np.exp(peak - total))
        return [*map(Proposal, tokens.tolist(), confidences.tolist())]

    def _queue(self, step: SchedulerOutput) -> None:
        """Start a pass whose tokens, if it has any, stay on the device."""
        runtime = self._kernels.runtime
        start_mark = runtime.mark()
        hidden = self.runner.forward(step)
        if step.draft_draws and not self.runner.draws:
            self._draw(hidden, ChosenDraws.of_drafts(step.draft_draws))
        self._untimed.append(_QueuedPass(len(step.tokens), start_mark, runtime.mark()))

    def _draw(self, hidden: Tensor, draws: ChosenDraws) -> None:
        """What the pass's own tail would have done, if it had one."""
        kernels = self._kernels
        (rows,) = kernels.runtime.upload([draws.rows])
        logits = self._head.logits(hidden.index_select(0, rows))
        settings = drawing.draw_settings(kernels, SamplingBatch(draws.settings, {}))
        counter = settings.counter + self.runner.positions.index_select(0, rows)
        tokens = kernels.sampling.sample(logits, settings._replace(counter=counter))
        self.runner.slots.keep_tokens(draws.cells, tokens)
