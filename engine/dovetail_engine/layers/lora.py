"""What LoRA adapters add to projections that share an input."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.interface import Kernels
from dovetail_kernels.lora import LoraPair, LoraShape, LoraStack


class LoraLimits(NamedTuple):
    """What a worker's adapter slots are sized for."""

    slots: int
    rank: int
    expert_rank: int = 0
    """With 0, experts have no slots."""


class LoraTarget(NamedTuple):
    """The stored projection whose adapter adds to some of a layer's outputs."""

    name: str
    """For experts, `{}` stands for each one's number."""
    rows: int
    selected: Tensor | None = None
    """Which of its rows those outputs are, unless they are all."""

    def take(self, pairs: Mapping[str, LoraPair], expert: int) -> LoraPair | None:
        pair = pairs.get(self.name.format(expert))
        if pair is None or self.selected is None:
            return pair
        return pair._replace(up=pair.up[self.selected])


class Lora:
    """It takes no memory and adds nothing until `allocate` is called.

    With `experts`, each adapter slot has an entry in the stack for each expert.
    """

    def __init__(self, in_features: int, outputs: Mapping[str, int], experts: int = 0) -> None:
        self.in_features = in_features
        self.experts = experts
        self.targets = [LoraTarget(name, rows) for name, rows in outputs.items()]
        """There is one for each projection, or none if they take no adapter."""
        self.stack: LoraStack | None = None
        self._widths = tuple(outputs.values())
        self._entries = max(experts, 1)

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
            self.stack = kernels.new_lora(shape, dtype)

    def fill(self, kernels: Kernels, slot: int, pairs: Mapping[str, LoraPair]) -> None:
        """Replace a slot's adapter with the pairs that are for these projections."""
        if self.stack is None:
            return
        for expert in range(self._entries):
            own = [target.take(pairs, expert) for target in self.targets]
            kernels.fill_lora(self.stack, slot * self._entries + expert, own)

    def add(self, kernels: Kernels, x: Tensor, entries: Tensor | None, out: Tensor) -> None:
        """`entries` has each row's entry in the stack, or -1."""
        if self.stack and entries is not None:
            kernels.lora(x, self.stack, entries, out)

    def _shape(self, limits: LoraLimits) -> LoraShape:
        rank = limits.expert_rank if self.experts else limits.rank
        return LoraShape(limits.slots * self._entries, rank, self.in_features, self._widths)
