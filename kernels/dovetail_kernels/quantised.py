"""Quantised matrices, in the one plain form that every back end packs from.

    weight = scale * step * code - minimum * minimum_step

A code belongs to one weight, the two steps to a group of weights along a row, and the scale and
the minimum to a block of groups. GGUF's types all have this form, so converting them is lossless.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scheme:
    """A quantisation format: the bits of a code, and the weights in a group and in a block."""

    bits: int
    group: int
    block: int
    """If this equals `group` there are no steps."""
    offset: bool = False
    """Whether there are minima. If so the codes are unsigned, and otherwise signed."""

    @property
    def stepped(self) -> bool:
        return self.block > self.group

    @property
    def block_bytes(self) -> int:
        factors = 2 + self.stepped * self.block // self.group
        return self.block * self.bits // 8 + factors * (1 + self.offset)


SCHEMES = {
    "Q8_0": Scheme(8, 32, 32),
    "Q4_0": Scheme(4, 32, 32),
    "Q5_0": Scheme(5, 32, 32),
    "Q4_K": Scheme(4, 32, 256, offset=True),
    "Q5_K": Scheme(5, 32, 256, offset=True),
    "Q6_K": Scheme(6, 16, 256),
}


@dataclass(frozen=True)
class Quantised:
    """A `[out_features, in_features]` matrix, with a byte for each code until it is packed."""

    scheme: Scheme
    codes: Tensor  # int8 [out, in]
    scales: Tensor  # fp16 [out, in / block]
    steps: Tensor | None = None  # int8 [out, in / group]
    minima: Tensor | None = None  # fp16 [out, in / block]
    minimum_steps: Tensor | None = None  # int8 [out, in / group]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.steps, self.minima, self.minimum_steps

    def select(self, rows: Tensor) -> Self:
        """The matrix of just these rows."""
        chosen: list = [None if tensor is None else tensor[rows] for tensor in self.tensors]
        return type(self)(self.scheme, *chosen)

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of several matrices that share a scheme."""
        fields: list = [*zip(*(part.tensors for part in parts), strict=True)]
        stacked: list = [None if field[0] is None else torch.cat(field) for field in fields]
        return cls(parts[0].scheme, *stacked)
