"""The output head: from final states to logits, through the screen where that is faster."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.protocol.sampling import SETTINGS
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_engine.worker.suppression import Suppression
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import DrawSettings
from dovetail_kernels.interface.step import OutputHead
from dovetail_kernels.screening import can_screen

SCREENED_ROWS = 4
"""The most rows that are screened together. More would need most of the head between them."""

_MAX_CAPTURES = 512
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
        self._width = width = model.config.vocab_size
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
        with self.running(len(hidden), batch):
            return self.launch(hidden, batch)

    def running(self, rows: int, batch: SamplingBatch | None) -> AbstractContextManager[None]:
        """The launches of `launch`, or a replay of them, must run inside this."""
        return contextlib.nullcontext()

    def launch(self, hidden: Tensor, batch: SamplingBatch | None) -> Tensor:
        """`logits`, in a form that can be captured."""
        logits = self._logits[: len(hidden)]
        if batch and self.screens(batch):
            self._multiply_marked(hidden, self._marks(hidden, batch), logits)
        else:
            self._multiply(hidden, logits)
        if self._cap:
            self._kernels.rowwise.softcap(logits, self._cap)
        return logits[:, : self._size]

    def for_steps(self, allowed: Tensor | None) -> OutputHead | None:
        """What a step needs to draw by itself. Screening is left to the sampler."""
        if self._screen:
            return None
        return OutputHead(self._weight, self._size, self._cap, allowed, self._logits)

    def screens(self, batch: SamplingBatch) -> bool:
        """Whether every row can be screened. If one needs the whole head, it is read anyway."""
        if not self._screen or len(batch.settings) > SCREENED_ROWS:
            return False
        if batch.metadata and (batch.described or batch.truncated):
            return False
        return all(
            can_screen(temperature, top_p, min_p, top_k)
            for temperature, top_p, min_p, top_k, *_ in batch.settings.tolist()
        )

    def _multiply(self, hidden: Tensor, logits: Tensor) -> None:
        self._kernels.linear.matmul(hidden, self._weight, logits)

    def _multiply_marked(self, hidden: Tensor, marks: Tensor, logits: Tensor) -> None:
        self._kernels.sampling.linear_marked(hidden, self._weight, marks, logits)

    def _bound(self, hidden: Tensor, low: Tensor, high: Tensor) -> None:
        assert self._screen is not None
        self._kernels.sampling.bound_logits(hidden, self._weight, self._screen, low, high)

    def _marks(self, hidden: Tensor, batch: SamplingBatch) -> Tensor:
        kernels = self._kernels
        bounds = self._bounds[: len(hidden)]
        self._bound(hidden, *bounds[:, :, : self._width].unbind(1))
        if self._cap:
            kernels.rowwise.softcap(both := bounds.flatten(0, 1), self._cap)
            kernels.rowwise.scale(both, 1.0, self._cap_errors[: len(hidden)].flatten(0, 1))
        low, high = bounds[:, :, : self._size].unbind(1)
        for bound in (low, high):
            drawing.apply_edits(kernels, bound, batch)
        return kernels.sampling.contenders(low, high, drawing.draw_settings(kernels, batch))


class PlainDraws:
    """The head and the draws of adjacent plain rows, as a single capture.

    Making launches in Python with cold caches would take a tenth of a small model's step.
    """

    def __init__(self, kernels: Kernels, head: Head, suppression: Suppression) -> None:
        self._kernels = kernels
        self._head = head
        self._suppression = suppression
        # The kernels read these in place, so a replay sees new settings.
        self._columns = {
            name: np.zeros(head.max_rows, SETTINGS[name]) for name in DrawSettings._fields
        }
        self._captures: dict[tuple[int, int, bool], Callable[[], list[Tensor]]] = {}
        """By the address of the first row, the number of rows, and whether they are screened."""

    def takes(self, batch: SamplingBatch) -> bool:
        plain = not (batch.metadata or batch.penalties)
        return plain and self._kernels.runtime.uploads_in_place

    def draw(self, hidden: Tensor, first: int, batch: SamplingBatch) -> list[Tensor]:
        """As `drawing.draw`, from the row `first` on. The result is valid until the next call."""
        rows = len(batch.settings)
        for name, column in self._columns.items():
            column[:rows] = batch.settings[name]
        address = hidden.data_ptr() + first * hidden.stride(0) * hidden.itemsize
        key = address, rows, self._head.screens(batch)
        if key not in self._captures:
            if len(self._captures) >= _MAX_CAPTURES:
                self._captures.clear()
            self._captures[key] = self._capture(hidden[first : first + rows], batch.settings)
        with self._head.running(rows, batch):
            return self._captures[key]()

    def _capture(self, hidden: Tensor, settings: np.ndarray) -> Callable[[], list[Tensor]]:
        runtime = self._kernels.runtime
        rows = len(hidden)
        uploaded = DrawSettings(*runtime.upload([each[:rows] for each in self._columns.values()]))
        suppressed = self._suppression.changes(rows)
        batch = SamplingBatch(settings, {}, suppressed=suppressed, uploaded=uploaded)
        drawn: list[Tensor] = []

        def record() -> None:
            drawn[:] = drawing.draw(self._kernels, self._head.launch(hidden, batch), None, batch)

        replay = runtime.capture(record)

        def draw() -> list[Tensor]:
            replay()
            return drawn

        return draw
