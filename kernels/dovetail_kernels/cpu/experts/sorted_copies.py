"""Copies of rows, sorted by expert, so that each expert is read once a step."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dovetail_kernels.interface.linear import Weight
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
