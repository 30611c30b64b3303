"""Quantised matrices, in the one plain form that every back end packs from.

    weight = scale * sub_scale * code - min * sub_min

A code belongs to one weight, a sub-scale and a sub-min to a group of weights along a row, and the
scale and the min to a block of groups. GGUF's types all have this form, so converting them is
lossless. So do FP8, MXFP4 and the integer formats of safetensors, which have no sub-scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scheme:
    """A quantisation format: the bits of a code, and the weights in a group and in a block."""

    bits: int
    group: int
    block: int
    """If this equals `group` there are no sub-scales."""
    offset: bool = False
    """Whether there are mins. If so the codes are unsigned, and otherwise signed."""
    code: Literal["integer", "e4m3", "e2m1"] = "integer"
    """The other two are small floats, of which `Quantised.codes` holds the bits."""
    scale_bytes: int = 2
    """Scales and mins are fp16 or fp32, or with one byte just an fp32's exponent."""

    @property
    def scale_dtype(self) -> torch.dtype:
        return {1: torch.uint8, 2: torch.float16, 4: torch.float32}[self.scale_bytes]

    @property
    def has_sub_scales(self) -> bool:
        return self.block > self.group

    @property
    def block_bytes(self) -> int:
        factors = self.scale_bytes + self.has_sub_scales * self.block // self.group
        return self.block * self.bits // 8 + factors * (1 + self.offset)


SCHEMES = {
    "Q8_0": Scheme(8, 32, 32),
    "Q4_0": Scheme(4, 32, 32),
    "Q5_0": Scheme(5, 32, 32),
    "Q4_K": Scheme(4, 32, 256, offset=True),
    "Q5_K": Scheme(5, 32, 256, offset=True),
    "Q6_K": Scheme(6, 16, 256),
    "MXFP4": Scheme(4, 32, 32, code="e2m1", scale_bytes=1),
    "FP8": Scheme(8, 128, 128, code="e4m3", scale_bytes=4),
    "INT4": Scheme(4, 128, 128, scale_bytes=4),
    "UINT4": Scheme(4, 128, 128, offset=True, scale_bytes=4),
}
"""The last three stand for families, whose groups may be any of `GROUPS` and integers 8 bits."""

GROUPS = 128, 64, 32
E2M1_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
"""By the three low bits of a code. The fourth is the sign."""


@dataclass(frozen=True)
class Quantised:
    """A `[out_features, in_features]` matrix, with a byte for each code until it is packed."""

    scheme: Scheme
    codes: Tensor  # int8 [out, in]
    scales: Tensor  # scale_dtype [out, in / block]
    sub_scales: Tensor | None = None  # int8 [out, in / group]
    mins: Tensor | None = None  # scale_dtype [out, in / block]
    sub_mins: Tensor | None = None  # int8 [out, in / group]
    order: Tensor | None = None  # int32 [in]
    """The input that each column multiplies, if the columns were sorted by their groups."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.sub_scales, self.mins, self.sub_mins

    def select(self, rows: Tensor) -> Self:
        """The matrix of just these rows."""
        chosen: list = [None if tensor is None else tensor[rows] for tensor in self.tensors]
        return replace(type(self)(self.scheme, *chosen), order=self.order)

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of several matrices that share a scheme and an order."""
        fields: list = [*zip(*(part.tensors for part in parts), strict=True)]
        stacked: list = [None if field[0] is None else torch.cat(field) for field in fields]
        return replace(cls(parts[0].scheme, *stacked), order=parts[0].order)


def dequantise(matrix: Quantised) -> Tensor:
    """The weights in fp32, with the columns in the order of the inputs."""

    def spread(factors: Tensor | None) -> Tensor | int:
        if factors is None:
            return 1
        return factors.float().repeat_interleave(matrix.shape[1] // factors.shape[1], dim=1)

    scheme = matrix.scheme
    bits = matrix.codes.view(torch.uint8)
    codes = (bits if scheme.offset else matrix.codes).float()
    if scheme.code == "e4m3":
        codes = bits.view(torch.float8_e4m3fn).float()
    elif scheme.code == "e2m1":
        sizes = codes.new_tensor(E2M1_VALUES)
        codes = torch.cat([sizes, -sizes])[bits.long()]
    scales = (
        matrix.scales if scheme.scale_bytes > 1 else (matrix.scales.int() << 23).view(torch.float32)
    )
    weights = codes * (spread(scales) * spread(matrix.sub_scales))
    if scheme.offset:
        weights -= spread(matrix.mins) * spread(matrix.sub_mins)
    return weights if matrix.order is None else weights[:, matrix.order.argsort()]


def format_of(matrix: Tensor | Quantised) -> Scheme | torch.dtype:
    return matrix.scheme if isinstance(matrix, Quantised) else matrix.dtype


_Q8_0 = SCHEMES["Q8_0"]
_SLICE_BLOCKS = 1 << 13  # What is made from a slice stays in the cache.
_UNDER_HALF = torch.tensor(0.5 - 2**-25)


def to_q8_0(matrix: Tensor) -> Quantised:
    """Bit for bit what llama.cpp makes: `code = round(weight * (1 / scale))`, all in fp32."""
    blocks = matrix.reshape(-1, _Q8_0.block)
    codes = torch.empty(blocks.shape, dtype=torch.int8)
    scales = torch.empty(len(blocks), 1, dtype=torch.float16)
    for first in range(0, len(blocks), _SLICE_BLOCKS):
        part = slice(first, first + _SLICE_BLOCKS)
        weights = blocks[part].float()
        scales[part] = scale = weights.abs().amax(1, keepdim=True) / 127
        scaled = weights * scale.reciprocal().nan_to_num_(posinf=0)
        # The copy truncates, so halves round away from zero as in C, and not to even as in torch.
        codes[part] = scaled.add_(_UNDER_HALF.copysign(scaled))
    return Quantised(_Q8_0, codes.view(matrix.shape), scales.view(len(matrix), -1))
