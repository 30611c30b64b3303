"""From a step's final states to vectors or scores. It stands where a sampler would."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.encoder import Encoder
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.module import ForwardContext, Workspace
from dovetail_engine.protocol.step import ModelOutput, SamplingInput
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.linear import Weight


class Pooler:
    def __init__(
        self, kernels: Kernels, model: Model, dtype: torch.dtype, capacity: Capacity
    ) -> None:
        assert model.pooling is not None
        self._kernels = kernels
        self._mode = model.pooling.mode
        self._classifier = model.classifier if isinstance(model, Encoder) else None
        self._labels = model.head if isinstance(model, CausalLM) else None
        """The rows of a decoder's head whose logits make its score."""
        self._logit_cap = model.logit_cap if isinstance(model, CausalLM) else None
        self._workspace = Workspace(kernels, dtype, capacity.max_batch_size)

    def warm_up(self, hidden: Tensor) -> None:
        self.pool(hidden, SamplingInput(pooled=[range(1)]))()

    def pool(
        self, hidden: Tensor, inputs: SamplingInput, adapters: np.ndarray | None = None
    ) -> Callable[[], ModelOutput]:
        """Start on the texts that end in this step. The function returned waits for them.

        `adapters` has each row's adapter slot, or -1.
        """
        if not inputs.pooled:
            return ModelOutput
        part = {"cls": slice(1), "mean": slice(None), "lasttoken": slice(-1, None)}[self._mode]
        ranges = [(rows[part].start, len(rows[part])) for rows in inputs.pooled]
        (spans,) = self._kernels.runtime.upload([np.array(ranges, np.int32)])
        slots = None
        if adapters is not None:
            (slots,) = self._kernels.runtime.upload(
                [adapters[[rows[-1] for rows in inputs.pooled]]]
            )
        context = ForwardContext(self._workspace, spans[:, 0], spans[:, 0], slots)
        has_head = self._classifier is not None or self._labels is not None
        out = context.buffer("pooled", hidden.shape[1], None if has_head else torch.float32)
        self._kernels.rowwise.pool(hidden, spans, out)
        if self._classifier:
            out = self._classifier.forward(context, out)
        elif self._labels is not None:
            out = self._label_logits(context, out, self._labels)
        download = self._kernels.runtime.start_download([out])
        return lambda: ModelOutput(pooled=[row.tobytes() for row in download()[0]])

    def _label_logits(self, context: ForwardContext, states: Tensor, labels: Weight) -> Tensor:
        logits = context.buffer("logits", labels.out_features, torch.float32)
        self._kernels.linear.matmul(states, labels, logits)
        if self._logit_cap:
            self._kernels.rowwise.softcap(logits, self._logit_cap)
        return logits
