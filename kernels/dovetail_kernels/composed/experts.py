"""Experts on rows that have been sorted by expert, so that each is read once a step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.lora import LoraKernels
from dovetail_kernels.interface.rowwise import RowwiseKernels
from dovetail_kernels.interface.runtime import ForwardBatch
from dovetail_kernels.shapes import expect


@dataclass(frozen=True)
class Routing:
    """Each row's experts. A row has a copy for each of them, and the copies are sorted by expert.

    A row of padding has no copies: its experts and places are -1, and its weights are 0.
    """

    experts: Tensor  # int32 [rows, top_k], ascending along each row
    weights: Tensor  # fp32 [rows, top_k]
    places: Tensor  # int32 [rows, top_k]: where each copy stands in the sorted order
    starts: Tensor  # int32 [experts + 1]: each expert's first place, and then the number of copies
    lora_entries: Tensor | None = None  # int32 [rows * top_k], by place

    @classmethod
    def in_buffers(cls, batch: ForwardBatch, top_k: int, experts: int, adapted: bool) -> Self:
        entries = None
        if adapted:
            entries = batch.buffer("expert_lora_entries", top_k, torch.int32).view(-1)
        return cls(
            experts=batch.buffer("expert_ids", top_k, torch.int32),
            weights=batch.buffer("expert_weights", top_k, torch.float32),
            places=batch.buffer("expert_places", top_k, torch.int32),
            starts=batch.buffer("expert_starts", experts + 1, torch.int32)[0],
            lora_entries=entries,
        )

    def check_rows(self, rows: int) -> None:
        for name in ("experts", "weights", "places"):
            expect(f"The routing's {name}", getattr(self, name), rows, self.experts.shape[1])

    def check_logits(self, logits: Tensor, positions: Tensor, adapters: Tensor | None) -> None:
        rows, experts = logits.shape
        self.check_rows(rows)
        expect("positions", positions, rows)
        expect("The routing's starts", self.starts, experts + 1)
        if self.experts.shape[1] > experts:
            raise ValueError(f"A row cannot choose {self.experts.shape[1]} of {experts} experts.")
        if adapters is not None:
            if self.lora_entries is None:
                raise ValueError("Routing rows that have adapters needs lora_entries.")
            expect("The rows' adapters", adapters, rows)
            expect("The routing's lora_entries", self.lora_entries, self.places.numel())

    def check_copies(self, rows: Tensor, copies: Tensor) -> None:
        self.check_rows(rows.shape[0])
        expect("The permuted rows", copies, self.places.numel(), rows.shape[1])

    def check_product(self, x: Tensor, stack: Weight, experts: int, out: Tensor) -> None:
        expect("The routing's starts", self.starts, experts + 1)
        expect("The input of grouped_matmul", x, self.places.numel(), stack.in_features)
        expect("The output of grouped_matmul", out, x.shape[0], stack.out_features)


class PermutedExperts(ABC):
    """`mix`, for a back end that has the four steps below."""

    def __init__(self, rowwise: RowwiseKernels, lora: LoraKernels) -> None:
        self._rowwise = rowwise
        self._lora = lora

    def mix(
        self,
        x: Tensor,
        logits: Tensor,
        gate: Gate,
        experts: GatedWeights,
        batch: ForwardBatch,
        out: Tensor,
    ) -> None:
        def for_copies(name: str, width: int) -> Tensor:
            return batch.buffer(name, gate.top_k * width).view(-1, width)

        copies = for_copies("expert_rows", x.shape[1])
        gate_up = for_copies("expert_gate_up", sum(experts.gate_up.widths))
        gated = for_copies("expert_gated", gate_up.shape[1] // 2)
        adapters = batch.adapters if experts.down.lora else None
        routing = Routing.in_buffers(batch, gate.top_k, logits.shape[1], adapters is not None)

        self.route(logits, batch.positions, gate.renormalise, routing, gate.scales, adapters)
        self.permute(x, routing, copies)
        self._project(copies, experts.gate_up, routing, gate_up)
        self._rowwise.glu(gate_up, gated, experts.gating)
        self._project(gated, experts.down, routing, copies)
        self.combine(copies, routing, out)

    def _project(self, x: Tensor, linear: PackedLinear, routing: Routing, out: Tensor) -> None:
        for stack, columns in zip(linear.weights, out.split(linear.widths, dim=1), strict=True):
            self.grouped_matmul(x, stack, routing, columns)
        if linear.lora and routing.lora_entries is not None:
            self._lora.add(x, linear.lora, routing.lora_entries, out)

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        positions: Tensor,
        renormalise: bool,
        out: Routing,
        scales: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> None:
        """Choose each row's experts as `Gate` says, unless its position is -1.

        With each row's int32 slot in `adapters`, the place of each copy in `out.lora_entries` gets
        `slot * experts + expert`, or -1 if the slot is -1.
        """

    @abstractmethod
    def permute(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        """Copy each row to its places. `out` has `rows * top_k` rows."""

    @abstractmethod
    def grouped_matmul(self, x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
        """`matmul` on permuted rows, each by its expert's matrix. Unused experts are not read."""

    @abstractmethod
    def combine(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        """Undo `permute`: a row is the weighted sum of its copies, in ascending order of expert."""
