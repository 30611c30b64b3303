"""Runs a model that drafts: a small one with weights of its own, or a multi-token head."""

import numpy as np
import torch

from dovetail_engine.control import DraftModelInfo
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.model import Model
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY
from dovetail_engine.protocol.step import MAX_DRAFTING, DraftInput, ModelOutput, Proposal
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.host.sampler import warm_up_metadata
from dovetail_engine.worker.head import Head
from dovetail_engine.worker.model_runner import ModelRunner, dummy_step
from dovetail_kernels.interface import Kernels


class DraftRunner:
    def __init__(self, runner: ModelRunner, kernels: Kernels, vocab_size: int) -> None:
        """Tokens are drawn from the first `vocab_size` rows of the model's head."""
        assert isinstance(runner.model, CausalLM)
        self._model = runner.model
        self._runner = runner
        self._kernels = kernels
        self._vocab_size = vocab_size
        rows = min(runner.capacity.max_batch_size, MAX_DRAFTING)
        self._head = Head(kernels, runner.model, vocab_size, rows)

    def describe(self, main: Model) -> DraftModelInfo:
        model = self._model
        weights_read = (model.mtp or model).weights_read(1) + model.head_weights
        return DraftModelInfo(
            capacity=self._runner.capacity,
            shares_cache=model.mtp is not None,
            relative_size=weights_read / (main.weights_read(1) + main.head_weights),
        )

    def warm_up(self) -> None:
        step = dummy_step(self._runner.capacity, [[0]], 0)
        self.draft(DraftInput(step, rows=[0], settings=[warm_up_metadata(self._vocab_size)]))

    def draft(self, inputs: DraftInput) -> ModelOutput:
        try:
            return ModelOutput(drafts=self._propose(inputs))
        except torch.OutOfMemoryError:  # Whatever this leaves in the cache can only spoil drafts.
            return ModelOutput(error=OUT_OF_DEVICE_MEMORY)

    def _propose(self, inputs: DraftInput) -> list[Proposal]:
        kernels = self._kernels
        hidden = self._runner.forward(inputs.step)
        if not inputs.rows:
            return []
        (rows,) = kernels.runtime.upload([np.array(inputs.rows, np.int64)])
        logits = self._head.logits(hidden.index_select(0, rows))
        batch = drawing.SamplingBatch.of(inputs.settings)
        peaks, totals, _ = kernels.sampling.summarise(logits)
        drawn = drawing.draw(kernels, logits, logits, batch._replace(metadata={}))
        tokens, peak, total = kernels.runtime.download([*drawn, peaks, totals])
        confidences = np.nan_to_num(np.exp(peak - total))
        return [*map(Proposal, tokens.tolist(), confidences.tolist())]
