"""The output head over several ranks. Each multiplies by its rows, and the first one draws."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.ranks.orders import RunHead
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_engine.worker.head import SCREENED_ROWS, Head
from dovetail_kernels.interface import Kernels
from dovetail_kernels.screening import GROUP


def new_head(
    kernels: Kernels, model: CausalLM, size: int, max_rows: int, ranks: RankGroup | None
) -> Head:
    if ranks:
        return SplitHead(kernels, model, size, max_rows, ranks)
    return Head(kernels, model, size, max_rows)


class SplitHead(Head):
    """It sends the other ranks its rows of final states, and gathers their logits."""

    def __init__(
        self, kernels: Kernels, model: CausalLM, size: int, max_rows: int, ranks: RankGroup
    ) -> None:
        super().__init__(kernels, model, size, max_rows)
        bounds = model.token_rows.bounds
        assert kernels.collectives and bounds
        self._ranks = ranks
        self._collectives = kernels.collectives
        self._token_bounds = bounds
        width = self._weight.out_features
        shape = max(max_rows, 2 * SCREENED_ROWS), -(-width // 16) * 16
        self._own = torch.zeros(shape, device=kernels.device)[:, :width]
        """This rank's logits, or the two bounds on them."""

    def running(self, rows: int, batch: SamplingBatch | None) -> AbstractContextManager[None]:
        return self._ranks.ordering(RunHead(rows, screened=bool(batch and self.screens(batch))))

    def for_steps(self, allowed: Tensor | None) -> None:
        """A step's fused head and draw needs the whole head."""

    def _multiply(self, hidden: Tensor, logits: Tensor) -> None:
        own = self._own[: len(hidden)]
        self._collectives.broadcast(hidden)
        super()._multiply(hidden, own)
        self._collectives.gather(own, self._token_bounds, logits)

    def _bound(self, hidden: Tensor, low: Tensor, high: Tensor) -> None:
        own_low, own_high = self._own[: 2 * len(hidden)].chunk(2)
        self._collectives.broadcast(hidden)
        super()._bound(hidden, own_low, own_high)
        self._collectives.gather(own_low, self._token_bounds, low)
        self._collectives.gather(own_high, self._token_bounds, high)

    def _multiply_marked(self, hidden: Tensor, marks: Tensor, logits: Tensor) -> None:
        """A share starts on a group. Its marks are contiguous only within a row."""
        own = self._own[: len(hidden)]
        first, end = self._token_bounds[self._ranks.rank :][:2]
        self._collectives.broadcast(marks)
        if first < self._size:  # Otherwise this rank's rows are all padding.
            own_marks = marks[:, first // GROUP : -(-end // GROUP)]
            for row in zip(hidden.split(1), own_marks.split(1), own.split(1), strict=True):
                super()._multiply_marked(*row)
        self._collectives.gather(own, self._token_bounds, logits)


class FollowingHead(SplitHead):
    """The head of any rank but the first."""

    def __init__(
        self,
        kernels: Kernels,
        model: CausalLM,
        size: int,
        max_rows: int,
        ranks: RankGroup,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(kernels, model, size, max_rows, ranks)
        activations = kernels.runtime.activation_dtype(dtype)
        self._hidden = self._own.new_zeros(max_rows, model.config.hidden_size, dtype=activations)
        self._given_marks = self._own.new_zeros(SCREENED_ROWS, -(-size // GROUP), dtype=torch.uint8)
        self._replays: dict[RunHead, Callable[[], object]] = {}

    def obey(self, order: RunHead) -> None:
        runtime = self._kernels.runtime
        if runtime.pads_steps:  # Capturing would run the collectives once more than the first rank.
            self._run(order)
            return
        if order not in self._replays:
            self._replays[order] = runtime.capture(functools.partial(self._run, order))
        self._replays[order]()

    def _run(self, order: RunHead) -> None:
        hidden = self._hidden[: order.rows]
        logits = self._logits[: order.rows]
        if order.screened:
            self._bound(hidden, *self._bounds[: order.rows, :, : self._width].unbind(1))
            self._multiply_marked(hidden, self._given_marks[: order.rows], logits)
        else:
            self._multiply(hidden, logits)
