"""Compact panels, which hold bf16 weights in 12 bits each and lose nothing.

A lone stream runs at the speed of memory, so it gains what the bytes shrink by. Nearly all weights
are within 16 powers of two of the largest near them, so four bits can hold an exponent.

A panel of pairs is cut into chunks of `DEPTH` rows. A line is `PANEL` words of 16 bits, and a chunk
is a header line and then groups of three lines. Each word has one value's sign, exponent and
fraction in the bits of `_OWN`, and a third of a fourth line's value in the others.

The header has the base, which is the least exponent in its place in a bf16. Then come the outliers,
which are the values below it, each after its index. The index `VALUES` ends them. A chunk whose
outliers would not fit, such as one with many zeros, is spilt: three lines of each group stay as
they are, and its header has the address of the fourths. So every chunk has a fixed place, whatever
is written over it.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from dovetail_kernels.cpu.linear import bf16
from dovetail_kernels.cpu.linear.panels import (
    IN_ORDER,
    PANEL,
    fill_panel,
    panel_row,
    read_column,
)
from dovetail_kernels.cpu.runtime.native import (
    I16,
    I64,
    PairHalf,
    Pointer,
    Signed,
    address_of,
    cast,
    emit_load,
    emit_store,
    entry_point,
    function,
    inline,
    pointer_at,
    stack,
)
from dovetail_kernels.cpu.runtime.program import Coded, Launch
from dovetail_kernels.cpu.runtime.simd import emit_splat
from dovetail_kernels.cpu.runtime.x86 import SHORTS

TILES = {bf16.NATIVE} if IN_ORDER else set()
"""The tiles whose weights are compact. On other processors the gain has not been measured."""

DEPTH = 128
VALUES = DEPTH * PANEL
GROUP_ROWS = 4
CHUNK = PANEL + VALUES * 3 // 4
"""The words of a whole chunk. A panel's last chunk has only as many groups as it needs."""

_GROUP_VALUES = GROUP_ROWS * PANEL
_PAIRS = VALUES // 2
_SIGN = 0x8000
_MAGNITUDE = 0x7FFF
_EXPONENT = 0x7F80
_WINDOW = 15 << 7
_OWN = 0x87FF
_THIRDS = (0x00F, 11), (0x0F0, 7), (0x700, 3)
"""Which bits of a fourth value each line has, and how far they are moved up. Its sign is apart."""

# These are places in the header. An outlier takes two words.
_BASE = 0
_OUTLIERS = 1
_SPILL = 4
_MOST_OUTLIERS = PANEL // 2 - 1
_SPILT = 0xFFFF  # In place of a base.


def count_groups(depth: int) -> int:
    return -(-depth // GROUP_ROWS)


def count_lines(depth: int) -> int:
    """The length of a compact panel."""
    return -(-depth // DEPTH) + 3 * count_groups(depth)


@intrinsic
def as_pairs(_: Any, panel: Any, values: Any) -> Signed:
    """Expanded values, as a panel for the tile that multiplies by this compact one."""
    result = types.CPointer(PairHalf(panel.dtype.tile))
    return result(panel, values), lambda c, builder, s, args: args[1]


def _words(value: int) -> Any:
    return SHORTS([value] * PANEL)


class ChunkReader:
    """Emits the reading of a chunk that is not spilt, from its first group on."""

    def __init__(self, builder: Any, chunk: Any) -> None:
        self._b = b = builder
        self._chunk = chunk
        self._base = emit_splat(b, emit_load(b, chunk, _BASE, I16), PANEL)
        self._outlier = cgutils.alloca_once_value(b, b.gep(chunk, [I64(_OUTLIERS)]))
        self._values = cgutils.alloca_once(b, I16, size=_GROUP_VALUES)
        self._values.align = 64

    def next_group(self, group: Any) -> list[Any]:
        """A group's four lines of plain pairs."""
        b = self._b
        lines = [cgutils.alloca_once_value(b, line) for line in self._decode(group)]
        first = b.mul(group, I64(_GROUP_VALUES))
        with b.if_then(self._has_outlier(first), likely=False):
            for number, line in enumerate(lines):
                emit_store(b, self._values, number * PANEL, b.load(line))
            self._mend(first)
            for number, line in enumerate(lines):
                b.store(emit_load(b, self._values, number * PANEL, SHORTS), line)
        return [b.load(line) for line in lines]

    def _decode(self, group: Any) -> list[Any]:
        b = self._b
        source = b.gep(self._chunk, [b.mul(group, I64(3 * PANEL))])
        three = [emit_load(b, source, line * PANEL, SHORTS) for line in (1, 2, 3)]
        fourth = b.and_(b.shl(three[2], _words(1)), _words(_SIGN))
        for line, (mask, shift) in zip(three, _THIRDS, strict=True):
            fourth = b.or_(fourth, b.and_(b.lshr(line, _words(shift)), _words(mask)))
        codes = [*(b.and_(line, _words(_OWN)) for line in three), fourth]
        return [b.add(code, self._base) for code in codes]

    def _outlier_index(self, first: Any) -> Any:
        """The next outlier's index, counted from the value `first`."""
        b = self._b
        return b.sub(b.zext(emit_load(b, b.load(self._outlier), 0, I16), I64), first)

    def _has_outlier(self, first: Any) -> Any:
        return self._b.icmp_unsigned("<", self._outlier_index(first), I64(_GROUP_VALUES))

    def _mend(self, first: Any) -> None:
        b = self._b
        again = b.append_basic_block()
        done = b.append_basic_block()
        b.branch(again)
        b.position_at_end(again)
        outlier = b.load(self._outlier)
        emit_store(b, self._values, self._outlier_index(first), emit_load(b, outlier, 1, I16))
        b.store(b.gep(outlier, [I64(2)]), self._outlier)
        b.cbranch(self._has_outlier(first), again, done)
        b.position_at_end(done)


@intrinsic
def _read_groups(_: Any, chunk: Any, groups: Any, values: Any) -> Signed:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        reader = ChunkReader(b, args[0])
        with cgutils.for_range(b, args[1]) as group:
            target = b.gep(args[2], [b.mul(group.index, I64(_GROUP_VALUES))])
            for number, line in enumerate(reader.next_group(group.index)):
                emit_store(b, target, number * PANEL, line)

    return types.void(chunk, types.int64, values), emit


@inline
def is_spilt(chunk: Pointer) -> bool:
    return cast(chunk, np.uint16)[_BASE] == _SPILT


@inline
def _encode(values: Pointer, groups: int, base: int, lines: Pointer) -> None:
    """An outlier gets some code, which the reader replaces."""
    for i in range(groups * _GROUP_VALUES):
        values[i] = (values[i] & _SIGN) | ((values[i] - base) & _OWN & _MAGNITUDE)
    for group in range(groups):
        source = values + group * _GROUP_VALUES
        fourths = source + 3 * PANEL
        target = lines + group * 3 * PANEL
        for line in range(3):
            mask, shift = _THIRDS[line]
            for i in range(PANEL):
                target[line * PANEL + i] = source[line * PANEL + i] | (fourths[i] & mask) << shift
        for i in range(PANEL):
            target[2 * PANEL + i] |= (fourths[i] & _SIGN) >> 1


@inline
def _copy(source: Pointer, target: Pointer, lines: int) -> None:
    for i in range(lines * PANEL):
        target[i] = source[i]


@inline
def _compress(values: Pointer, groups: int, chunk: Pointer, spill: Pointer) -> None:
    """Make a chunk of these values, which are overwritten."""
    size = groups * _GROUP_VALUES
    top = np.uint16(0)
    for i in range(size):
        values[i] = bf16.flushed_bits(values[i])
        top = max(top, np.uint16(values[i] & _EXPONENT))
    base = np.uint16(top - _WINDOW if top > _WINDOW else 0)
    count = np.uint16(0)
    for i in range(size):
        count = np.uint16(count + (np.uint16(values[i] & _MAGNITUDE) < base))
    if count > _MOST_OUTLIERS:
        chunk[_BASE] = _SPILT
        cast(chunk + _SPILL, np.int64)[0] = address_of(spill)
        for group in range(groups):
            _copy(values + group * _GROUP_VALUES, chunk + (1 + 3 * group) * PANEL, 3)
            _copy(values + (group * _GROUP_VALUES + 3 * PANEL), spill + group * PANEL, 1)
        return
    chunk[_BASE] = base
    chunk[_OUTLIERS + 2 * count] = VALUES
    i = 0
    for outlier in range(count):
        while values[i] & _MAGNITUDE >= base:
            i += 1
        chunk[_OUTLIERS + 2 * outlier] = i
        chunk[_OUTLIERS + 2 * outlier + 1] = values[i]
        i += 1
    _encode(values, groups, base, chunk + PANEL)


@function
def expand(start: Pointer, rows: int, values: Pointer) -> None:
    """Write a chunk of so many rows as plain pairs."""
    chunk = cast(start, np.uint16)
    groups = (rows + GROUP_ROWS - 1) // GROUP_ROWS
    if is_spilt(chunk):
        spill = pointer_at(cast(chunk + _SPILL, np.int64)[0], np.uint16)
        for group in range(groups):
            _copy(chunk + (1 + 3 * group) * PANEL, values + group * _GROUP_VALUES, 3)
            _copy(spill + group * PANEL, values + (group * _GROUP_VALUES + 3 * PANEL), 1)
        return
    _read_groups(chunk, groups, values)


class _CompressArgs(NamedTuple):
    pairs: Pointer
    panels: Pointer
    panel_size: int
    spill: Pointer
    columns: int
    depth: int


@entry_point
def _pack_compact(arguments: Pointer, index: int) -> None:
    a = arguments[0]
    words = stack(_PAIRS, np.float32)
    stride = a.depth // 2
    for k in range(0, a.depth, DEPTH):
        rows = min(DEPTH, a.depth - k)
        source = a.pairs + (index * PANEL * stride + k // 2)
        fill_panel(source, stride, a.columns - index * PANEL, rows // 2, words)
        chunk = a.panels + (index * a.panel_size + k // DEPTH * CHUNK)
        spill = a.spill + (index * a.depth + k) // GROUP_ROWS * PANEL
        _compress(cast(words, np.uint16), rows // GROUP_ROWS, chunk, spill)


def pack(pairs: Tensor, panels: Tensor, spill: Tensor) -> Launch:
    """`pairs` is the matrix in whole groups, with two values in each fp32 word."""
    arguments = _CompressArgs(
        pairs=pairs,
        panels=panels,
        panel_size=panels.stride(0),
        spill=spill,
        columns=pairs.shape[0],
        depth=2 * pairs.shape[1],
    )
    return Launch(_pack_compact, len(panels), arguments)


class _EmbedCompactArgs(NamedTuple):
    ids: Pointer
    table: Pointer
    panel_size: int
    out: Pointer
    depth: int


@entry_point
def _embed_compact(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    index, column = divmod(a.ids[row], PANEL)
    values = stack(VALUES, np.uint16)
    pairs = as_pairs(a.table, values)
    for first in range(0, a.depth, DEPTH):
        rows = min(DEPTH, a.depth - first)
        expand(a.table + (index * a.panel_size + first // DEPTH * CHUNK), rows, values)
        for k in range(rows):
            a.out[row * a.depth + first + k] = read_column(panel_row(pairs, k), column)


def embed(ids: Tensor, table: Tensor | Coded, panel_size: int, out: Tensor) -> Launch:
    arguments = _EmbedCompactArgs(
        ids=ids,
        table=table,
        panel_size=panel_size,
        out=out,
        depth=out.shape[1],
    )
    return Launch(_embed_compact, len(ids), arguments)
