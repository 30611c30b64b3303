"""The decode tail: from final states to tokens."""

import time

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.metrics import EngineMetrics
from dovetail_engine.request import TokenEvent
from dovetail_engine.scheduling.sequence import Sequence
from dovetail_kernels.draw import DrawSettings, noise_counter
from dovetail_kernels.interface import Kernels, Weight


class Tail:
    def __init__(
        self, kernels: Kernels, head: Weight, vocab_size: int, rows: int, metrics: EngineMetrics
    ) -> None:
        self._kernels, self._head, self._vocab_size = kernels, head, vocab_size
        self._metrics = metrics
        self._logits = torch.empty(rows, head.out_features, device=kernels.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """The raw logits of the tokenizer's ids. They are valid until the next call."""
        logits = self._logits[: len(hidden)]
        self._kernels.linear(hidden, self._head, logits)
        return logits[:, : self._vocab_size]

    def pick(self, hidden: Tensor, sequences: list[Sequence]) -> list[TokenEvent | str]:
        """Each sequence's next event, or what went wrong for it."""
        started = time.perf_counter()
        drawn = self._kernels.sample(self.logits(hidden), self._settings(sequences))
        sampled = time.perf_counter()
        tokens = drawn.tolist()
        self._metrics.copy["device"].observe(time.perf_counter() - sampled)
        self._metrics.copy_bytes["device"].inc(drawn.nbytes)
        self._metrics.sample["device"].observe(sampled - started)
        self._metrics.sampled_rows["device"].inc(len(sequences))
        nothing = "No token can be drawn: every logit is masked or not a number."
        return [TokenEvent(token) if token >= 0 else nothing for token in tokens]

    def _settings(self, sequences: list[Sequence]) -> DrawSettings:
        floats = [(s.params.temperature, s.params.top_p, s.params.min_p) for s in sequences]
        integers = [
            (
                min(s.params.top_k or 0, self._vocab_size),
                (s.request.seed + 2**63) % 2**64 - 2**63,
                noise_counter(s.request.choice, s.generated),
            )
            for s in sequences
        ]
        tables = np.array(floats, np.float64), np.array(integers, np.int64)
        return DrawSettings(*(c for table in tables for c in torch.from_numpy(table.T.copy())))
