"""What LoRA adapters add to projections that share an input."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_engine.layers.stored_rows import Outputs, StoredRows, narrowed, stored_rows
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.lora import LoraPair, LoraShape, LoraStack


class LoraLimits(NamedTuple):
    """What a worker's adapter slots are sized for."""

    slots: int
    rank: int
    expert_rank: int = 0
    """With 0, experts have no slots."""


class Lora:
    """It takes no memory and adds nothing until `allocate` is called.

    With `experts`, each adapter slot has an entry in the stack for each expert.
    """

    def __init__(self, in_features: int, outputs: Outputs, experts: int = 0) -> None:
        self.in_features = in_features
        self.experts = experts
        self.targets = stored_rows(outputs)
        """There is one for each projection, or none if they take no adapter."""
        self.stack: LoraStack | None = None
        self._widths = tuple(target.width for target in self.targets)
        self._entries = max(experts, 1)

    def narrowed(self, outputs: Tensor) -> "Lora":
        """For a rank that has just these outputs. It holds each `down` matrix whole."""
        return Lora(self.in_features, narrowed(self.targets, outputs), self.experts)

    def shapes(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Each stored projection's name, with its outputs and inputs."""
        for target in self.targets:
            for expert in range(self._entries):
                yield target.name.format(expert), (target.rows, self.in_features)

    def num_weights(self, limits: LoraLimits) -> int:
        """What its slots hold when all are full of the highest rank."""
        shape = self._shape(limits)
        width = len(shape.widths) * shape.in_features + sum(shape.widths)
        return shape.slots * shape.max_rank * width

    def allocate(self, kernels: Kernels, limits: LoraLimits, dtype: torch.dtype) -> None:
        if (shape := self._shape(limits)).max_rank:
            self.stack = kernels.lora.new_stack(shape, dtype)

    def fill(self, kernels: Kernels, slot: int, pairs: Mapping[str, LoraPair]) -> None:
        """Replace a slot's adapter with the pairs that are for these projections."""
        if self.stack is None:
            return
        for expert in range(self._entries):
            taken = [_pair_for(target, pairs, expert) for target in self.targets]
            kernels.lora.fill(self.stack, slot * self._entries + expert, taken)

    def _shape(self, limits: LoraLimits) -> LoraShape:
        rank = limits.expert_rank if self.experts else limits.rank
        return LoraShape(limits.slots * self._entries, rank, self.in_features, self._widths)


def _pair_for(target: StoredRows, pairs: Mapping[str, LoraPair], expert: int) -> LoraPair | None:
    pair = pairs.get(target.name.format(expert))
    if pair is None or target.selected is None:
        return pair
    return pair._replace(up=pair.up[target.selected])
