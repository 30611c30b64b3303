"""The layout of quantised panels, and the kernels that pack them and look up their rows.

A panel is one block after another, and takes about as many bytes as GGUF does. A block holds, each
for all `PANEL` columns: scales, minima, steps, minimum steps (those that the scheme has), and then
the codes, `RUN` of a column at a time.

A run is `bits` lines of 16-bit words, with two words for each column: one for its even codes and
one for its odd ones. Read down the lines, a word's bits are its 16 codes, end to end. So two shifts
turn a line into the pairs that a 16-bit dot product takes, whatever the number of bits.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.gemm.panels import PANEL, read_column
from dovetail_kernels.cpu.runtime.native import FP16, Pointer, cast, entry_point, inline
from dovetail_kernels.cpu.runtime.thread_pool import Absent, Launch
from dovetail_kernels.interface import Weight
from dovetail_kernels.quantised import Quantised, Scheme

RUN = 32
LINE_BYTES = 4 * PANEL


class BlockLayout(NamedTuple):
    """A scheme's sizes, and each part's byte offset in a block, which is 0 if it is absent."""

    bits: int
    group: int
    block: int
    minima: int
    steps: int
    minimum_steps: int
    codes: int
    size: int

    @classmethod
    def of(cls, scheme: Scheme) -> Self:
        steps = 2 * PANEL * (1 + scheme.offset)
        step_bytes = scheme.stepped * PANEL * scheme.block // scheme.group
        return cls(
            scheme.bits,
            scheme.group,
            scheme.block,
            minima=2 * PANEL * scheme.offset,
            steps=steps * scheme.stepped,
            minimum_steps=(steps + step_bytes) * (scheme.offset and scheme.stepped),
            codes=steps + step_bytes * (1 + scheme.offset),
            size=PANEL * scheme.block_bytes,
        )


def _layout(scheme: Scheme) -> Tensor:
    return torch.tensor(BlockLayout.of(scheme))


@inline
def _read_layout(p: Pointer) -> BlockLayout:
    return BlockLayout(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7])


class _PackCodesArgs(NamedTuple):
    codes: Pointer
    scales: Pointer
    steps: Pointer
    minima: Pointer
    minimum_steps: Pointer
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
            words[line], words[line + 1] = even, odd
            even, odd, filled, line = even >> 16, odd >> 16, filled - 16, line + 2 * PANEL


@entry_point
def _pack_codes(arguments: Pointer, index: int) -> None:
    a = arguments[0]
    at = _read_layout(a.layout)
    blocks, groups = a.depth // at.block, at.block // at.group
    for column in range(min(PANEL, a.columns - index * PANEL)):
        for number in range(blocks):
            block = a.panels + (index * blocks + number) * at.size
            source = (index * PANEL + column) * blocks + number
            cast(block, FP16)[column] = a.scales[source]
            if at.minima:
                cast(block + at.minima, FP16)[column] = a.minima[source]
            for group in range(groups if at.steps else 0):
                place, step = group * PANEL + column, source * groups + group
                block[at.steps + place] = a.steps[step]
                if at.minimum_steps:
                    block[at.minimum_steps + place] = a.minimum_steps[step]
            for run in range(at.block // RUN):
                words = cast(block + (at.codes + run * at.bits * LINE_BYTES), np.uint16)
                _pack_run(a.codes + (source * at.block + run * RUN), at.bits, words + 2 * column)


def pack(matrix: Quantised, weight: Weight) -> Launch:
    types = (torch.int8, torch.float16) * 2 + (torch.int8,)
    codes, scales, steps, minima, minimum_steps = (
        Absent(dtype) if tensor is None else tensor.contiguous()
        for tensor, dtype in zip(matrix.tensors, types, strict=True)
    )
    source = codes, scales, steps, minima, minimum_steps, _layout(matrix.scheme)
    return Launch(
        _pack_codes, len(weight.data), _PackCodesArgs(*source, weight.data, *matrix.shape)
    )


class _EmbedCodesArgs(NamedTuple):
    ids: Pointer
    panels: Pointer
    layout: Pointer
    out: Pointer
    depth: int


@inline
def _read_code(block: Pointer, at: BlockLayout, column: int, k: int) -> np.int64:
    run, place = divmod(k, RUN)
    line, shift = divmod(place // 2 * at.bits, 16)
    start = block + (at.codes + (run * at.bits + line) * LINE_BYTES)
    words = cast(start, np.uint16) + (2 * column + place % 2)
    both = np.int64(words[0]) | (np.int64(words[2 * PANEL]) << 16 if shift + at.bits > 16 else 0)
    code = both >> shift & (1 << at.bits) - 1
    return code if at.minima else code - (code >> at.bits - 1 << at.bits)


@entry_point
def _embed_codes(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    at = _read_layout(a.layout)
    index, column = divmod(a.ids[row], PANEL)
    for start in range(0, a.depth, at.group):
        number, first = divmod(start, at.block)
        block = a.panels + (index * (a.depth // at.block) + number) * at.size
        place = first // at.group * PANEL + column
        scale, minimum = read_column(cast(block, FP16), column), np.float32(0)
        if at.steps:
            scale *= np.float32(block[at.steps + place])
        if at.minima:
            minimum = read_column(cast(block + at.minima, FP16), column)
        if at.minimum_steps:
            minimum *= np.float32(block[at.minimum_steps + place])
        for k in range(at.group):
            code = np.float32(_read_code(block, at, column, first + k))
            a.out[row * a.depth + start + k] = scale * code - minimum


def embed(ids: Tensor, table: Weight, scheme: Scheme, out: Tensor) -> Launch:
    arguments = _EmbedCodesArgs(ids, table.data, _layout(scheme), out, table.in_features)
    return Launch(_embed_codes, len(ids), arguments)
