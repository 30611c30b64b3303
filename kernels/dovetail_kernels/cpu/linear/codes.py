"""The layout of quantised panels, and the kernels that pack them and look up their rows.

A panel is one block after another, and takes as many bytes as GGUF does. A block holds, each for
all `PANEL` columns: scales, mins and sub-scales (those that the scheme has), and then the codes,
`RUN` of a column at a time.

Where there are sub-mins, they and the sub-scales have six bits. A group's byte has the low four of
each, and a further byte has the high bits of two groups. In both, the sub-scale's bits come first.

A run is `bits` lines of 16-bit words, with two words for each column: one for its even codes and
one for its odd ones. Read down the lines, a word's bits are its 16 codes, end to end. So two shifts
turn a line into the pairs that a 16-bit dot product takes, whatever the number of bits. FP8
codes are not in runs: `fp8.py` has their layout.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.linear.panels import PANEL, read_column
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.native import FP16, Pointer, cast, entry_point, inline, stack
from dovetail_kernels.cpu.runtime.program import Absent, Launch
from dovetail_kernels.quantised import E2M1_VALUES, Quantised, Scheme

RUN = 32
LINE_BYTES = 4 * PANEL
INTEGER, E4M3, E2M1 = range(3)
_E2M1_VALUES = np.array([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], np.float32)


class BlockLayout(NamedTuple):
    """A scheme's sizes, and each part's byte offset in a block, which is 0 if it is absent."""

    bits: int
    group: int
    block: int
    mins: int
    sub_scales: int
    high_bits: int
    codes: int
    size: int
    scale_bytes: int
    code: int

    @property
    def run_bytes(self) -> int:
        """A run's share of a block."""
        return self.size * RUN // self.block

    @classmethod
    def of(cls, scheme: Scheme) -> Self:
        sub_scales = scheme.scale_bytes * PANEL * (1 + scheme.offset)
        sub_scale_bytes = scheme.has_sub_scales * PANEL * scheme.block // scheme.group
        both = scheme.offset and scheme.has_sub_scales
        codes = sub_scales + sub_scale_bytes + both * sub_scale_bytes // 2
        return cls(
            scheme.bits,
            scheme.group,
            scheme.block,
            mins=scheme.scale_bytes * PANEL * scheme.offset,
            sub_scales=sub_scales * scheme.has_sub_scales,
            high_bits=(sub_scales + sub_scale_bytes) * both,
            codes=codes,
            size=codes + PANEL * scheme.block * scheme.bits // 8,
            scale_bytes=scheme.scale_bytes,
            code=("integer", "e4m3", "e2m1").index(scheme.code),
        )


def _layout(scheme: Scheme) -> Tensor:
    return torch.tensor(BlockLayout.of(scheme))


@inline
def _read_layout(p: Pointer) -> BlockLayout:
    return BlockLayout(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9])


class _PackCodesArgs(NamedTuple):
    codes: Pointer
    scales: Pointer
    sub_scales: Pointer
    mins: Pointer
    sub_mins: Pointer
    layout: Pointer
    panels: Pointer
    columns: int
    depth: int


@inline
def _pack_run(codes: Pointer, bits: int, words: Pointer) -> None:
    even = odd = filled = line = 0
    mask = (1 << bits) - 1
    for pair in range(RUN // 2):
        even |= (codes[2 * pair] & mask) << filled
        odd |= (codes[2 * pair + 1] & mask) << filled
        filled += bits
        if filled >= 16:
            words[line] = even
            words[line + 1] = odd
            even = even >> 16
            odd = odd >> 16
            filled = filled - 16
            line = line + 2 * PANEL


@entry_point
def _pack_codes(arguments: Pointer, index: int) -> None:
    a = arguments[0]
    at = _read_layout(a.layout)
    blocks = a.depth // at.block
    groups = at.block // at.group
    for column in range(min(PANEL, a.columns - index * PANEL)):
        for number in range(blocks):
            block = a.panels + (index * blocks + number) * at.size
            source = (index * PANEL + column) * blocks + number
            for byte in range(at.scale_bytes):
                place = column * at.scale_bytes + byte
                given = source * at.scale_bytes + byte
                block[place] = a.scales[given]
                if at.mins:
                    block[at.mins + place] = a.mins[given]
            if at.code == E4M3:
                cast(block, np.float32)[column] *= 256
                for k in range(at.block):
                    block[at.codes + k * PANEL + column] = a.codes[source * at.block + k]
                continue
            for group in range(groups if at.sub_scales else 0):
                place = group * PANEL + column
                sub_scale = source * groups + group
                block[at.sub_scales + place] = a.sub_scales[sub_scale]
                if at.high_bits:
                    first = a.sub_scales[sub_scale]
                    second = a.sub_mins[sub_scale]
                    block[at.sub_scales + place] = first & 15 | second << 4
                    high = (first >> 4 | second >> 4 << 2) << group % 2 * 4
                    block[at.high_bits + group // 2 * PANEL + column] |= high
            for run in range(at.block // RUN):
                words = cast(block + (at.codes + run * at.bits * LINE_BYTES), np.uint16)
                _pack_run(a.codes + (source * at.block + run * RUN), at.bits, words + 2 * column)


def pack(matrix: Quantised, weight: PanelWeight) -> Launch:
    codes, scales, sub_scales, mins, sub_mins = (
        Absent(torch.int8) if tensor is None else tensor.flatten().view(torch.int8)
        for tensor in matrix.tensors
    )
    arguments = _PackCodesArgs(
        codes=codes,
        scales=scales,
        sub_scales=sub_scales,
        mins=mins,
        sub_mins=sub_mins,
        layout=_layout(matrix.scheme),
        panels=weight.data,
        columns=matrix.shape[0],
        depth=matrix.shape[1],
    )
    return Launch(_pack_codes, len(weight.data), arguments)


class _EmbedCodesArgs(NamedTuple):
    ids: Pointer
    panels: Pointer
    layout: Pointer
    out: Pointer
    depth: int


@inline
def _read_code(block: Pointer, at: BlockLayout, column: int, k: int) -> Any:
    if at.code == E4M3:
        byte = np.int64(block[at.codes + k * PANEL + column])
        bits = stack(1, FP16)
        bits[0] = byte << 7 & ~0x4000
        return read_column(bits, 0)
    run, place = divmod(k, RUN)
    line, shift = divmod(place // 2 * at.bits, 16)
    start = block + (at.codes + (run * at.bits + line) * LINE_BYTES)
    words = cast(start, np.uint16) + (2 * column + place % 2)
    both = np.int64(words[0]) | (np.int64(words[2 * PANEL]) << 16 if shift + at.bits > 16 else 0)
    code = both >> shift & (1 << at.bits) - 1
    if at.code == E2M1:
        return _E2M1_VALUES[code]
    return np.float32(code if at.mins else code - (code >> at.bits - 1 << at.bits))


@inline
def _read_factor(factors: Pointer, at: BlockLayout, column: int) -> Any:
    if at.scale_bytes == 1:
        return np.float32(2.0 ** (np.int64(cast(factors, np.uint8)[column]) - 127))
    if at.scale_bytes == 2:
        return read_column(cast(factors, FP16), column)
    return cast(factors, np.float32)[column]


@inline
def _read_steps(block: Pointer, at: BlockLayout, column: int, group: int) -> tuple[int, int]:
    if not at.sub_scales:
        return 1, 1
    low: Any = np.int64(block[at.sub_scales + group * PANEL + column])
    if not at.high_bits:
        return low, 1
    high = block[at.high_bits + group // 2 * PANEL + column] >> group % 2 * 4
    return low & 15 | (high & 3) << 4, low >> 4 & 15 | (high & 12) << 2


@entry_point
def _embed_codes(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    at = _read_layout(a.layout)
    index, column = divmod(a.ids[row], PANEL)
    for start in range(0, a.depth, at.group):
        number, first = divmod(start, at.block)
        block = a.panels + (index * (a.depth // at.block) + number) * at.size
        sub_scale, sub_min = _read_steps(block, at, column, first // at.group)
        scale = _read_factor(block, at, column) * np.float32(sub_scale)
        minimum = np.float32(0)
        if at.mins:
            minimum = _read_factor(block + at.mins, at, column) * np.float32(sub_min)
        for k in range(at.group):
            code = _read_code(block, at, column, first + k)
            a.out[row * a.depth + start + k] = scale * code - minimum


def embed(ids: Tensor, table: PanelWeight, scheme: Scheme, out: Tensor) -> Launch:
    arguments = _EmbedCodesArgs(ids, table.data, _layout(scheme), out, table.in_features)
    return Launch(_embed_codes, len(ids), arguments)
