"""Emits the int8 products of one run, in each form of the instruction.

A group's products are summed exactly, so all forms give the same bits. A sum starts from the bits
of the float `ROUND`, which makes it a float with no conversion.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from dovetail_kernels.cpu.linear.codes import E2M1, LINE_BYTES, RUN, BlockLayout
from dovetail_kernels.cpu.linear.panels import PANEL
from dovetail_kernels.cpu.linear.records import QUADS, RECORD
from dovetail_kernels.cpu.linear.unpacking import BlockReader, zero_point
from dovetail_kernels.cpu.runtime import x86
from dovetail_kernels.cpu.runtime.native import (
    F32,
    I32,
    I64,
    LANES,
    emit_load,
    emit_row,
)
from dovetail_kernels.cpu.runtime.simd import (
    ROUND,
    emit_fma,
    emit_splat,
)
from dovetail_kernels.cpu.runtime.x86 import SHORTS, WORDS

AMX = "tdpbsud"
"""It takes whole tiles of 16 rows, and leaves the other rows to `VNNI`."""
VNNI = "vpdpbusd"
MADD = "vpmaddubsw"
PLAIN = "generic"
FLOAT_REGISTER = ir.VectorType(F32, LANES)

Sums = list[list[Any]]
"""By row, and then by register of columns."""


class Group(NamedTuple):
    """One group of weights, for one register of columns. `read(i)` emits its `i`th register.

    Those are its quads of codes, its scale, the scale times `-ROUND`, and any minimum, negated.
    """

    quads: range
    read: Callable[[int], Any]


def group_quads(at: BlockLayout) -> list[range]:
    """The quads of each group in a run. A longer group is summed a run at a time."""
    size = min(at.group, RUN) // 4
    return [range(first, first + size) for first in range(0, QUADS, size)]


def group_registers(at: BlockLayout) -> int:
    return len(group_quads(at)[0]) + 2 + bool(at.mins)


def unpack_run(
    b: Any,
    at: BlockLayout,
    panel: Any,
    number: Any,
    half: int,
    on_quad: Callable[[], object] = lambda: None,
) -> list[Group]:
    """A register is unpacked where it is first read. `on_quad` is called before each of codes."""
    reader = BlockReader(b, at)
    parts = group_quads(at)
    block = b.udiv(number, I64(at.block // RUN))
    run = b.urem(number, I64(at.block // RUN))
    block = b.gep(panel, [b.mul(block, I64(at.size))])
    lines = b.gep(block, [b.add(b.mul(run, I64(at.bits * LINE_BYTES)), I64(at.codes))])

    @functools.cache
    def read(part: int, i: int) -> Any:
        quads = parts[part]
        if i < len(quads):
            on_quad()
            return reader.quad(lines, quads[i], half)
        if i == len(quads) + 1:
            # This is exact unless the scale is a full fp32. Then a sum is off by under one unit.
            return b.fmul(read(part, i - 1), FLOAT_REGISTER([-ROUND] * LANES))
        group = b.add(b.mul(run, I64(len(parts))), I64(part))
        if i == len(quads):
            return reader.scale(block, group, half)
        return b.fneg(reader.minimum(block, group, half))

    return [Group(quads, functools.partial(read, part)) for part, quads in enumerate(parts)]


def places_of(b: Any, totals: Any, row: Any, columns: int) -> list[Any]:
    """Pointers to so many registers of one row's totals."""
    starts = (b.gep(emit_row(b, totals, row), [I64(i * LANES)]) for i in range(columns))
    return [b.bitcast(start, FLOAT_REGISTER.as_pointer()) for start in starts]


@contextlib.contextmanager
def in_registers(b: Any, totals: Any, rows: int, columns: int) -> Iterator[Sums]:
    """Stand-ins for the first rows' totals, which are written back at the end."""
    places = [places_of(b, totals, I64(row), columns) for row in range(rows)]
    kept = [[cgutils.alloca_once_value(b, b.load(p, align=4)) for p in row] for row in places]
    yield kept
    for place, running in zip(chain(*places), chain(*kept), strict=True):
        b.store(b.load(running), place, align=4)


class RunWriter:
    def __init__(self, builder: Any, at: BlockLayout, tile: str) -> None:
        self._b = builder
        self._at = at
        self._dot = {
            AMX: self._dot_vnni,
            VNNI: self._dot_vnni,
            MADD: self._dot_madd,
            PLAIN: self._dot_plain,
        }[tile]

    def add(self, columns: Sequence[list[Group]], first: Any, totals: Sums) -> None:
        """Add a run's products to what `totals` point to, for the rows from the record `first`."""
        records = [self._b.gep(first, [I64(row * RECORD)]) for row in range(len(totals))]
        for part, groups in enumerate(zip(*columns, strict=True)):
            starts = [[self.start(record, part)] * len(groups) for record in records]
            self.add_sums(groups, records, self._dot(groups, records, starts), totals)

    def start(self, record: Any, part: int) -> Any:
        """What the sums of one of a run's groups start from."""
        return self._word(record, RUN + 4 + 4 * part)

    def add_sums(
        self, groups: Sequence[Group], records: list[Any], sums: Sums, totals: Sums
    ) -> None:
        """Scale one group's exact sums, and add them to what `totals` point to."""
        b = self._b
        scales = [self._word(record, RUN, F32) for record in records]
        for column, group in enumerate(groups):
            scale, offset, *minimum = (
                b.bitcast(group.read(i), FLOAT_REGISTER)
                for i in range(len(group.quads), group_registers(self._at))
            )
            for row, record in enumerate(records):
                exact = b.bitcast(sums[row][column], FLOAT_REGISTER)
                place = totals[row][column]
                product = emit_fma(b, exact, scale, offset)
                running = emit_fma(b, product, scales[row], b.load(place, align=4))
                if minimum:
                    running = emit_fma(b, minimum[0], self._word(record, RUN + 8, F32), running)
                b.store(running, place, align=4)

    def _word(self, record: Any, offset: int, kind: Any = I32) -> Any:
        return emit_splat(self._b, emit_load(self._b, record, offset, kind), LANES)

    def _dot_vnni(self, groups: Sequence[Group], records: list[Any], sums: Sums) -> Sums:
        for i, quad in enumerate(groups[0].quads):
            codes = [group.read(i) for group in groups]
            for record, own in zip(records, sums, strict=True):
                x = self._word(record, 4 * quad)
                own[:] = [x86.vpdpbusd(self._b, *pair, x) for pair in zip(own, codes, strict=True)]
        return sums

    def _dot_madd(self, groups: Sequence[Group], records: list[Any], sums: Sums) -> Sums:
        """Products are summed in 16 bits for as long as they cannot saturate.

        Those of whole bytes could do so at once, so such codes are taken as two digits of 4 bits.
        """
        b = self._b
        at = self._at
        quads = groups[0].quads
        top = 15 if at.bits == 8 else 2 * zero_point(at) if at.code == E2M1 else 2**at.bits - 1
        safe = 32767 // (2 * 127 * top)

        def digit(codes: Any, shift: int) -> Any:
            if at.bits < 8:
                return codes
            return b.and_(b.lshr(codes, SHORTS([shift] * PANEL)), SHORTS([0x0F0F] * PANEL))

        for record, both in zip(records, sums, strict=True):
            inputs = [self._word(record, 4 * quad) for quad in quads]
            for half, group in enumerate(groups):
                for shift in (0, 4) if at.bits == 8 else (0,):
                    products = [
                        x86.pmaddubsw(b, digit(group.read(i), shift), x)
                        for i, x in enumerate(inputs)
                    ]
                    for first in range(0, len(quads), safe):
                        short = functools.reduce(b.add, products[first : first + safe])
                        wide = x86.pmaddwd(b, short, SHORTS([1 << shift] * PANEL))
                        both[half] = b.add(both[half], wide)
        return sums

    def _dot_plain(self, groups: Sequence[Group], records: list[Any], sums: Sums) -> Sums:
        b = self._b
        byte = SHORTS([8] * PANEL)
        short = WORDS([16] * LANES)
        for i, quad in enumerate(groups[0].quads):
            for record, both in zip(records, sums, strict=True):
                x = b.bitcast(self._word(record, 4 * quad), SHORTS)
                for half, group in enumerate(groups):
                    codes = group.read(i)
                    for w, v in (b.shl(codes, byte), b.shl(x, byte)), (codes, x):
                        two = b.bitcast(b.mul(b.lshr(w, byte), b.ashr(v, byte)), WORDS)
                        pair = b.add(b.ashr(b.shl(two, short), short), b.ashr(two, short))
                        both[half] = b.add(both[half], pair)
        return sums
