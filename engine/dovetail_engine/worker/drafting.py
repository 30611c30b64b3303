"""Runs a model that drafts: a small one with weights of its own, or a multi-token head."""

from collections.abc import Sequence

import numpy as np
import torch

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.protocol.step import MAX_DRAFTING, NO_TOKEN, SchedulerOutput
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.host.sampler import warm_up_metadata
from dovetail_engine.worker.head import Head
from dovetail_engine.worker.model_runner import ModelRunner, dummy_step
from dovetail_kernels.interface import Kernels


class DraftRunner:
    def __init__(self, runner: ModelRunner, kernels: Kernels, size: int) -> None:
        """Tokens are drawn from the first `size` rows of the model's head."""
        self.capacity = runner.capacity
        self._runner = runner
        self._kernels = kernels
        self._size = size
        rows = min(self.capacity.max_batch_size, MAX_DRAFTING)
        assert isinstance(runner.model, CausalLM)
        self._head = Head(kernels, runner.model, size, rows)

    def warm_up(self) -> None:
        self.propose(dummy_step(self.capacity, [[0]], 0), [0], [warm_up_metadata(self._size)])

    def propose(
        self, step: SchedulerOutput, rows: Sequence[int], settings: Sequence[SamplingMetadata]
    ) -> list[tuple[int, float]]:
        try:
            return self._propose(step, rows, settings)
        except torch.OutOfMemoryError:  # Whatever this leaves in the cache can only spoil drafts.
            return [(NO_TOKEN, 0.0)] * len(rows)

    def _propose(
        self, step: SchedulerOutput, rows: Sequence[int], settings: Sequence[SamplingMetadata]
    ) -> list[tuple[int, float]]:
        kernels = self._kernels
        hidden = self._runner.forward(step)
        if not rows:
            return []
        (places,) = kernels.runtime.upload([np.array(rows, np.int64)])
        logits = self._head.logits(hidden.index_select(0, places))
        batch = drawing.SamplingBatch.of(settings)
        peaks, totals, _ = kernels.sampling.summarise(logits)
        drawn = drawing.draw(kernels, logits, logits, batch._replace(metadata={}))
        tokens, peak, total = kernels.runtime.download([*drawn, peaks, totals])
        return [*zip(tokens.tolist(), np.nan_to_num(np.exp(peak - total)).tolist(), strict=True)]
