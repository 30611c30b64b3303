"""The output head: from final states to logits, through the screen where that is faster."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.protocol.sampling import SETTINGS
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import Changes
from dovetail_kernels.screening import can_screen

SCREENED_ROWS = 4
"""The most rows that are screened together. More would need most of the head between them."""

_CAP_ERROR = 1e-5  # The soft cap is not monotonic in its last bits. This is a share of the cap.


class Head:
    def __init__(self, kernels: Kernels, model: CausalLM, size: int, max_rows: int) -> None:
        """Logits are of the first `size` ids, and are valid until the next call."""
        assert model.head is not None
        self._kernels = kernels
        self._size = size
        self.max_rows = max_rows
        self._weight = model.head
        self._screen = model.screen
        self._cap = model.logit_cap
        # Triton compiles for a pointer's alignment, so every row has the same.
        width = model.head.out_features
        stride = -(-width // 16) * 16
        self._logits = torch.empty(max_rows, stride, device=kernels.device)[:, :width]
        screened_rows = SCREENED_ROWS if self._screen else 0
        self._bounds = torch.zeros(screened_rows, 2, stride, device=kernels.device)
        """For each row, a lower and an upper bound on every logit."""
        capped_bounds = self._bounds if self._cap else self._bounds[:0]
        self._cap_errors = torch.full_like(capped_bounds, _CAP_ERROR * (self._cap or 0))
        self._cap_errors[:, 0] *= -1

    def logits(self, hidden: Tensor, batch: SamplingBatch | None = None) -> Tensor:
        """Raw logits. With `batch`, those that cannot decide its draws may be too low."""
        logits = self._logits[: len(hidden)]
        if batch and self.screens(batch):
            self._kernels.sampling.linear_marked(
                hidden, self._weight, self._marks(hidden, batch), logits
            )
        else:
            self._kernels.linear.matmul(hidden, self._weight, logits)
        if self._cap:
            self._kernels.rowwise.softcap(logits, self._cap)
        return logits[:, : self._size]

    def screens(self, batch: SamplingBatch) -> bool:
        """Whether every row can be screened. If one needs the whole head, it is read anyway."""
        if not self._screen or len(batch.settings) > SCREENED_ROWS or batch.described:
            return False
        return all(
            can_screen(temperature, top_p, min_p, top_k)
            for temperature, top_p, min_p, top_k, *_ in batch.settings.tolist()
        )

    def _marks(self, hidden: Tensor, batch: SamplingBatch) -> Tensor:
        assert self._screen is not None
        kernels = self._kernels
        bounds = self._bounds[: len(hidden)]
        low, high = bounds[:, :, : self._weight.out_features].unbind(1)
        kernels.sampling.bound_logits(hidden, self._weight, self._screen, low, high)
        if self._cap:
            kernels.rowwise.softcap(both := bounds.flatten(0, 1), self._cap)
            kernels.rowwise.scale(both, 1.0, self._cap_errors[: len(hidden)].flatten(0, 1))
        low, high = bounds[:, :, : self._size].unbind(1)
        for bound in (low, high):
            drawing.apply_edits(kernels, bound, batch)
        return kernels.sampling.contenders(low, high, drawing.draw_settings(kernels, batch))


class LoneDraw:
    """The head and the draw of one plain row, as a single capture.

    Making launches in Python with cold caches would take a tenth of a small model's step.
    """

    def __init__(self, kernels: Kernels, head: Head, suppressed: Changes | None = None) -> None:
        self._kernels = kernels
        self._head = head
        # The kernels read these settings in place, so a replay sees new ones.
        self._batch = SamplingBatch(np.zeros(1, SETTINGS), {}, suppressed=suppressed)
        self._key: tuple[int, bool] | None = None
        """The address of the captured row, and whether the capture screens."""
        self._replay: Callable[[], object] = lambda: None
        self._drawn: list[Tensor] = []

    def takes(self, batch: SamplingBatch) -> bool:
        plain = len(batch.settings) == 1 and not (batch.metadata or batch.penalties)
        return plain and self._kernels.runtime.uploads_in_place

    def draw(self, hidden: Tensor, batch: SamplingBatch) -> list[Tensor]:
        """As `drawing.draw`. The result is valid until the next call."""
        self._batch.settings[:] = batch.settings
        if (key := (hidden.data_ptr(), self._head.screens(batch))) != self._key:
            self._replay = self._kernels.runtime.capture(lambda: self._record(hidden))
            self._key = key
        self._replay()
        return self._drawn

    def _record(self, hidden: Tensor) -> None:
        logits = self._head.logits(hidden, self._batch)
        self._drawn = drawing.draw(self._kernels, logits, None, self._batch)
