"""How a quantised matrix lies on the device. A row is one run of bytes, in these sections:

    codes | high bits | scales | mins | sub_scales | sub_mins

A tensor core deals 32 weights along K to four threads: thread `t` gets the pair `8j + 2t` and
`8j + 2t + 1`, for each `j` below 4. So each of those pairs is stored in a word of that thread,
with its two codes 16 bits apart. One mask then cuts out both, and one instruction scales both.

Integer codes are stored unsigned. Those of 5 or 6 bits have their four low bits in the first
section. FP8 is left in order, since tensor cores read it as it is.
"""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dovetail_kernels.quantised import Quantised, Scheme

MAX_BLOCK_K = 256
"""Each section of factors is padded with zeros to cover a multiple of this, so it needs no mask."""

_ALIGNMENT = 16

_E2M1_PLACES = (15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 13, 11, 10)
"""For each `j`, where a code's bits go in its half of a word, with the sign first.

The first are their places in a bf16, and the next two are one shift away. The last takes the rest.
"""


@dataclass(frozen=True)
class RowLayout:
    """Where each section starts, in bytes. Kernels take it as a constant."""

    scheme: Scheme
    scale_bytes: int
    """The size of a scale or a min. Those of a whole block are fp32, the least that an
    asynchronous copy moves."""
    high_bits: int
    scales: int
    mins: int
    sub_scales: int
    sub_mins: int
    row_bytes: int


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@functools.cache
def row_layout(scheme: Scheme, in_features: int) -> RowLayout:
    scale_bytes = 4 if scheme.has_sub_scales else scheme.scale_bytes
    low_bits = 8 if scheme.bits == 8 else 4
    padded = _round_up(in_features, MAX_BLOCK_K)
    scales = padded // scheme.block * scale_bytes
    sub_scales = padded // scheme.group * scheme.has_sub_scales
    sizes = (
        in_features * low_bits // 8,
        padded * (scheme.bits - low_bits) // 8,
        scales,
        scales * scheme.offset,
        sub_scales,
        sub_scales * scheme.offset,
    )
    ends = itertools.accumulate(_round_up(size, _ALIGNMENT) for size in sizes)
    return RowLayout(scheme, scale_bytes, *ends)


def _pack_bits(fields: Tensor, bits: int) -> Tensor:
    """Fields of `bits` bits, in `[rows, K]` bytes, as each thread's words."""
    rows, width = fields.shape
    runs = max(4 // bits, 1)  # So many runs of 32 weights fill a word for each thread.
    fields = functional.pad(fields, (0, -width % (32 * runs)))
    by_thread = fields.view(rows, -1, 4 * runs, 4, 2).transpose(2, 3)  # [..., t, j, side]
    halves = by_thread.reshape(rows, -1, 16 // bits, 2).transpose(2, 3).flatten(1)
    while bits < 8:
        halves = halves[:, ::2] | (halves[:, 1::2] << bits)
        bits = 2 * bits
    return halves


def _pack_e2m1(codes: Tensor) -> Tensor:
    bits = (torch.arange(16)[:, None, None] >> torch.arange(3, -1, -1)) & 1
    placed = (bits << torch.tensor(_E2M1_PLACES)).sum(-1).to(codes.device, torch.int16)  # [code, j]
    by_pair = codes.view(len(codes), -1, 4, 8)
    halves = [placed[:, j][by_pair[:, :, j].int()] for j in range(4)]
    return functools.reduce(torch.bitwise_or, halves).flatten(1).view(torch.uint8)


def _pack_codes(codes: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The first two sections."""
    if scheme.code == "e4m3":
        return codes, None
    if scheme.code == "e2m1":
        return _pack_e2m1(codes), None
    if not scheme.offset:
        codes = codes + 2 ** (scheme.bits - 1)
    if scheme.bits in (4, 8):
        return _pack_bits(codes, scheme.bits), None
    return _pack_bits(codes & 15, 4), _pack_bits(codes >> 4, scheme.bits - 4)


def pack(matrix: Quantised, device: torch.device) -> Tensor:
    """uint8 `[out_features, row_bytes]`."""
    scheme = matrix.scheme
    layout = row_layout(scheme, matrix.shape[1])
    codes = matrix.codes.to(device).contiguous().view(torch.uint8)
    low_bits, high_bits = _pack_codes(codes, scheme)
    scale_dtype = torch.float32 if scheme.has_sub_scales else scheme.scale_dtype
    sections = (
        (0, low_bits),
        (layout.high_bits, high_bits),
        (layout.scales, matrix.scales.to(scale_dtype)),
        (layout.mins, None if matrix.mins is None else matrix.mins.to(scale_dtype)),
        (layout.sub_scales, matrix.sub_scales),
        (layout.sub_mins, matrix.sub_mins),
    )
    rows = codes.new_zeros(len(codes), layout.row_bytes)
    for start, section in sections:
        if section is not None:
            section_bytes = section.flatten().view(torch.uint8).view(len(codes), -1)
            rows[:, start : start + section_bytes.shape[1]] = section_bytes
    return rows
