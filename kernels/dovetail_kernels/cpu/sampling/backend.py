"""The decode tail on the CPU."""

import torch
from torch import Tensor

from dovetail_kernels import screening, shapes
from dovetail_kernels.cpu.linear import matmul
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.sampling import edits, head, ranking, sampler, summary, truncation
from dovetail_kernels.cpu.sampling import screen as screener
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


class CpuSampling:
    screen_pays = True

    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def pack_screen(self, matrix: Tensor, out: Screen | None = None) -> Screen:
        # The copy takes the int16 tile, whose rounding of the inputs hardly widens the bounds.
        coded = to_q8_0(matrix)
        depth = matrix.shape[1]
        rounding = depth**0.5 / 65000 + depth * 2.0**-23
        radii = screening.radii(matrix, coded, torch.float32, rounding)
        out = out or Screen(matmul.new_weight(self._runtime.arena, coded, None, ""), radii)
        copy = shapes.narrow(out.copy, PanelWeight)
        shapes.replacement(copy, coded.scheme, None, coded, None)
        copy.data.zero_()  # Packing sets some bits of a byte at a time.
        self._runtime.run(*matmul.pack(coded, copy))
        out.radii.copy_(radii)
        return out

    def head_topk(
        self, hidden: Tensor, weight: Weight | Tensor, size: int, k: int, masks: Masks | None
    ) -> tuple[Candidates, Summary]:
        shapes.masks(masks, hidden.shape[0], size)
        best = Candidates.empty(len(hidden), k, self._runtime.device)
        figures = Summary.empty(len(hidden), self._runtime.device)
        rounding: list[Launch] = []
        inputs = hidden
        threads = self._runtime.threads
        matrix = weight if isinstance(weight, Tensor) else shapes.narrow(weight, PanelWeight)
        if isinstance(matrix, PanelWeight):
            rounding, inputs = matmul.round_inputs(hidden, matrix, self._runtime.scratch)
        launches = head.head_topk(hidden, inputs, matrix, size, masks, best, figures, threads)
        self._runtime.run(*rounding, *launches)
        return best, figures

    def bound_logits(
        self, hidden: Tensor, head: Weight, screen: Screen, low: Tensor, high: Tensor
    ) -> None:
        shapes.matmul(hidden, screen.copy, low)
        shapes.bounds(low, high)
        copy = shapes.narrow(screen.copy, PanelWeight)
        taken = torch.empty_like(hidden)
        norms = hidden.new_empty(len(hidden))
        rounding, inputs = matmul.round_inputs(taken, copy, self._runtime.scratch)
        self._runtime.run(
            screener.measure(hidden, shapes.narrow(head, PanelWeight), taken, norms),
            *rounding,
            matmul.linear(inputs, copy, low, self._runtime.threads),
            screener.spread(low, high, screen.radii, norms),
        )

    def contenders(self, low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
        shapes.bounds(low, high)
        shapes.settings(settings, low.shape[0])
        marks = torch.empty(len(low), -(-low.shape[1] // screening.GROUP), dtype=torch.uint8)
        self._runtime.run(screener.contenders(low, high, settings, marks))
        return marks

    def linear_marked(self, hidden: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
        shapes.marked(hidden, head, marks, out)
        head = shapes.narrow(head, PanelWeight)
        rounding, inputs = matmul.round_inputs(hidden, head, self._runtime.scratch)
        self._runtime.run(*rounding, screener.linear_marked(inputs, head, marks, out))

    def summarise(self, logits: Tensor) -> Summary:
        figures = Summary.empty(len(logits), self._runtime.device)
        self._runtime.run(summary.summarise(logits, figures))
        return figures

    def top_k(self, logits: Tensor, k: int) -> Candidates:
        best = Candidates.empty(len(logits), k, self._runtime.device)
        self._runtime.run(ranking.top_k(logits, best))
        return best

    def mask(self, logits: Tensor, masks: Masks) -> None:
        shapes.masks(masks, *logits.shape)
        self._runtime.run(edits.mask(logits, masks))

    def change(self, logits: Tensor, changes: Changes) -> None:
        self._runtime.run(edits.change(logits, changes))

    def penalise(self, logits: Tensor, penalties: PenaltyCounts) -> None:
        shapes.penalties(penalties, *logits.shape)
        self._runtime.run(edits.penalise(logits, penalties))

    def sample(self, logits: Tensor, settings: DrawSettings, probs: bool = False) -> Tensor:
        shapes.settings(settings, logits.shape[0])
        tokens = torch.empty(len(logits), dtype=torch.int64)
        self._runtime.run(sampler.sample(logits, settings, probs, tokens))
        return tokens

    def truncate(self, logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
        shapes.settings(settings, logits.shape[0])
        shapes.expect("The tokens", tokens, logits.shape[0])
        self._runtime.run(truncation.truncate(logits, settings, tokens))
