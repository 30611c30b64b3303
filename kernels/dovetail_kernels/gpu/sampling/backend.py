"""The decode tail on a GPU."""

from dataclasses import replace

import torch
from torch import Tensor

from dovetail_kernels import screening, shapes
from dovetail_kernels.gpu.linear.backend import TritonLinear
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight
from dovetail_kernels.gpu.sampling import edits, head, ranking, sampler, summary, truncation
from dovetail_kernels.gpu.sampling import screen as screener
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.sampling import (
    Candidates,
    Changes,
    DrawSettings,
    Masks,
    PenaltyCounts,
    Screen,
    Summary,
)
from dovetail_kernels.quantised import to_q8_0


class TritonSampling:
    screen_pays = False  # It has not been timed on a GPU.

    def __init__(self, device: torch.device, linear: TritonLinear) -> None:
        self._device = device
        self._linear = linear

    def pack_screen(self, matrix: Tensor, out: Screen | None = None) -> Screen:
        int8_copy = to_q8_0(matrix)
        # The kernel rounds each scale to the matrix's type first, which the radii must count.
        int8_copy = replace(int8_copy, scales=int8_copy.scales.to(matrix.dtype).half())
        # Tensor cores may cut their sums short instead of rounding them.
        rounding = matrix.shape[1] * 2.0**-21
        radii = screening.radii(matrix, int8_copy, matrix.dtype, rounding)
        if out is None:
            return Screen(self._linear.pack(int8_copy), radii.to(self._device))
        self._linear.overwrite(out.copy, int8_copy)
        out.radii.copy_(radii)
        return out

    def head_topk(
        self, hidden: Tensor, weight: Weight | Tensor, size: int, k: int, masks: Masks | None
    ) -> tuple[Candidates, Summary]:
        shapes.masks(masks, hidden.shape[0], size)
        if isinstance(weight, Weight):
            weight = shapes.narrow(weight, TritonWeight)
            x = self._linear.input_for(hidden, weight)
            return head.head_topk(x, weight.data, weight.scheme, size, k, masks)
        return head.head_topk(MatmulInput(hidden), weight, None, size, k, masks)

    def bound_logits(
        self, hidden: Tensor, head: Weight, screen: Screen, low: Tensor, high: Tensor
    ) -> None:
        shapes.bounds(low, high)
        self._linear.matmul(hidden, screen.copy, low)
        screener.bound_logits(hidden, screen.radii, low, high)

    def contenders(self, low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
        shapes.bounds(low, high)
        shapes.settings(settings, low.shape[0])
        return screener.contenders(low, high, settings)

    def linear_marked(self, hidden: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
        shapes.marked(hidden, head, marks, out)
        self._linear.multiply_marked(hidden, shapes.narrow(head, TritonWeight), marks, out)

    def summarise(self, logits: Tensor) -> Summary:
        return summary.summarise(logits)

    def top_k(self, logits: Tensor, k: int) -> Candidates:
        return ranking.top_k(logits, k)

    def mask(self, logits: Tensor, masks: Masks) -> None:
        shapes.masks(masks, *logits.shape)
        edits.mask(logits, masks)

    def change(self, logits: Tensor, changes: Changes) -> None:
        edits.change(logits, changes)

    def penalise(self, logits: Tensor, penalties: PenaltyCounts) -> None:
        shapes.penalties(penalties, *logits.shape)
        edits.penalise(logits, penalties)

    def sample(self, logits: Tensor, settings: DrawSettings, probs: bool = False) -> Tensor:
        shapes.settings(settings, logits.shape[0])
        return sampler.sample(logits, settings, probs)

    def truncate(self, logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
        shapes.settings(settings, logits.shape[0])
        shapes.expect("The tokens", tokens, logits.shape[0])
        truncation.truncate(logits, settings, tokens)
