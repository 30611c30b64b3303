"""Multiplying by quantised panels, with integer dot products.

Each row of inputs is rounded to 16 bits under a scale of its own, so rows stay independent. Within
a group the products are summed exactly, and the groups are then added in order, as floats.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from dovetail_kernels.cpu.gemm.codes import E2M1, LINE_BYTES, RUN, BlockLayout
from dovetail_kernels.cpu.gemm.panels import PANEL, Strided
from dovetail_kernels.cpu.runtime.native import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Pointer,
    Signed,
    call_llvm,
    cast,
    each_case,
    emit_prefetch,
    entry_point,
    present,
    stack,
)
from dovetail_kernels.cpu.runtime.simd import (
    FLOATS,
    ROUND,
    WIDTH,
    emit_fma,
    emit_splat,
    fma,
    largest,
    load,
    maximum,
    splat,
    total,
)
from dovetail_kernels.cpu.runtime.thread_pool import Absent, Launch
from dovetail_kernels.quantised import E2M1_VALUES

TILE_ROWS = 4
_NEAR = 2048  # A lone tile prefetches this many bytes ahead.

_PAIRS, _SUMS, _FLOATS = (ir.VectorType(*v) for v in [(I16, PANEL), (I32, LANES), (F32, LANES)])
_FEATURE, _PAIR_PRODUCT, _SHUFFLE = {
    8: ("avx2", "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pshuf.b"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pshuf.b.512"),
}.get(LANES, ("", "", ""))


def row_pitch(depth: int) -> int:
    """The distance between rounded rows, in 16-bit words.

    A rounded row holds its integers, then each run's sum as a float, then the row's scale.
    """
    return (depth + 2 * (depth // RUN + 1)) // 32 * 32 + 32


class _RoundArgs(NamedTuple):
    x: Pointer
    order: Pointer
    out: Pointer
    depth: int
    pitch: int


@intrinsic
def _store_low_halves(_: Any, pointer: Any, vector: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        halves = ir.VectorType(I16, WIDTH)
        words = builder.trunc(builder.bitcast(args[1], ir.VectorType(I32, WIDTH)), halves)
        builder.store(words, builder.bitcast(args[0], halves.as_pointer()), align=2)

    return types.void(pointer, FLOATS), emit


@entry_point
def _round_row(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    x, out = a.x + row * a.depth, a.out + row * a.pitch
    gathered = stack(WIDTH, np.float32)
    peaks = poison = splat(0.0)
    for i in range(0, a.depth, WIDTH):
        values = load(x + i, WIDTH, 0.0)
        peaks, poison = maximum(maximum(values, values * -1.0), peaks), fma(values, 0.0, poison)
    scale = max(largest(peaks) / np.float32(32767), np.float32(1e-30))
    figures, inverse = cast(out + a.depth, np.float32), np.float32(1) / scale
    for run in range(a.depth // RUN):
        integers = splat(0.0)
        for i in range(run * RUN, (run + 1) * RUN, WIDTH):
            for lane in range(WIDTH if present(a.order) else 0):
                gathered[lane] = x[a.order[i + lane]]
            shifted = fma(load(gathered if present(a.order) else x + i, WIDTH, 0.0), inverse, ROUND)
            _store_low_halves(out + i, shifted)
            integers = integers + (shifted - ROUND)
        figures[run] = total(integers)
    figures[a.depth // RUN] = scale + total(poison)  # NaN, if any input is not finite.


def round_rows(x: Tensor, order: Tensor | None, out: Tensor) -> Launch:
    columns = Absent(torch.int32) if order is None else order
    return Launch(_round_row, len(x), _RoundArgs(x, columns, out, x.shape[1], out.stride(0)))


class _TileWriter:
    """Emits code that multiplies `rows` rounded rows by a panel, with half a panel per register."""

    def __init__(self, builder: Any, at: BlockLayout, rows: int, args: Any) -> None:
        self._b, self._at, self._rows = builder, at, range(rows)
        self._depth, self._panel, inputs, self._initial, self._out, self._ahead = args
        self._inputs = [self._row_of(inputs, r) for r in self._rows]
        zero = _FLOATS(None)
        self._totals = [
            [cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in self._rows
        ]

    def write(self) -> None:
        b, at = self._b, self._at
        runs = at.block // RUN
        with cgutils.for_range(b, b.udiv(self._depth, I64(at.block))) as blocks:
            start = b.mul(blocks.index, I64(at.size))
            self._prefetch(start, at.codes)
            with cgutils.for_range(b, I64(runs)) as run:
                lines = b.add(b.mul(run.index, I64(at.bits * LINE_BYTES)), I64(at.codes))
                self._prefetch(b.add(start, lines), at.bits * LINE_BYTES)
                number = b.add(b.mul(blocks.index, I64(runs)), run.index)
                block = b.gep(self._panel, [start])
                self._add_run(block, b.gep(block, [lines]), run.index, number)
        for r in self._rows:
            scale = self._figure(r, b.udiv(self._depth, I64(RUN)))
            for half, running in enumerate(self._totals[r]):
                initial = self._load(self._row_of(self._initial, r), I64(half * LANES), _FLOATS)
                target = b.gep(self._row_of(self._out, r), [I64(half * LANES)])
                value = emit_fma(b, b.load(running), scale, initial)
                b.store(value, b.bitcast(target, _FLOATS.as_pointer()), align=4)

    def _add_run(self, block: Any, lines: Any, run: Any, number: Any) -> None:
        b, at = self._b, self._at
        inputs = [b.gep(row, [b.mul(number, I64(RUN))]) for row in self._inputs]
        size = min(at.group, RUN)  # A longer group is summed a run at a time.
        for part in range(RUN // size):
            sums = [[_SUMS(None)] * 2 for _ in self._rows]
            for pair in range(part * size // 2, (part + 1) * size // 2):
                codes = [self._codes(lines, pair, half) for half in range(2)]
                for r in self._rows:
                    both = emit_splat(b, self._load(inputs[r], I64(2 * pair), I32), LANES)
                    for half in range(2):
                        product = self._pair_products(codes[half], b.bitcast(both, _PAIRS))
                        sums[r][half] = b.add(sums[r][half], product)
            group = b.add(b.mul(run, I64(RUN // size)), I64(part))
            for half in range(2):
                scale = self._factor(block, 0, at.steps, group, half)
                if at.minima:
                    minimum = b.fneg(self._factor(block, at.minima, at.minimum_steps, group, half))
                for r in self._rows:
                    running = b.load(self._totals[r][half])
                    running = emit_fma(b, b.sitofp(sums[r][half], _FLOATS), scale, running)
                    if at.minima:
                        running = emit_fma(b, minimum, self._figure(r, number), running)
                    b.store(running, self._totals[r][half])

    def _codes(self, lines: Any, pair: int, half: int) -> Any:
        b, bits = self._b, self._at.bits
        line, shift = divmod(pair * bits, 16)

        def words(line: int) -> Any:
            return self._load(lines, I64(line * LINE_BYTES + half * LINE_BYTES // 2), _PAIRS)

        def by(count: int) -> Any:
            return _PAIRS([count] * PANEL)

        spilled = shift + bits - 16
        if spilled > 0:
            top = b.or_(b.lshr(words(line), by(spilled)), b.shl(words(line + 1), by(16 - spilled)))
        else:
            top = b.shl(words(line), by(-spilled))
        if self._at.code == E2M1:
            return self._doubled_e2m1(top)
        return (b.lshr if self._at.minima else b.ashr)(top, by(16 - bits))

    def _doubled_e2m1(self, top: Any) -> Any:
        """Twice the value of the code in each word's top four bits, which is an integer."""
        b, doubled = self._b, [round(2 * value) for value in E2M1_VALUES]

        def by(count: int) -> Any:
            return _PAIRS([count] * PANEL)

        if binding.get_host_cpu_features().get(_FEATURE):
            kind = ir.VectorType(I8, 2 * PANEL)
            table = kind([*doubled, *(-value for value in doubled)] * (PANEL // 8))
            found = call_llvm(b, _SHUFFLE, kind, table, b.bitcast(b.lshr(top, by(4)), kind))
            return b.ashr(b.bitcast(found, _PAIRS), by(8))
        index, sign, size = b.and_(b.lshr(top, by(12)), by(7)), b.ashr(top, by(15)), by(0)
        for code, value in enumerate(doubled):
            size = b.select(b.icmp_signed("==", index, by(code)), by(value), size)
        return b.sub(b.xor(size, sign), sign)

    def _pair_products(self, codes: Any, inputs: Any) -> Any:
        """`codes[2i] * inputs[2i] + codes[2i + 1] * inputs[2i + 1]`, in 32 bits."""
        b = self._b
        if binding.get_host_cpu_features().get(_FEATURE):
            return call_llvm(b, _PAIR_PRODUCT, _SUMS, codes, inputs)
        wide = ir.VectorType(I32, PANEL)
        products = b.mul(b.sext(codes, wide), b.sext(inputs, wide))
        sides = (_SUMS(list(range(side, PANEL, 2))) for side in range(2))
        return b.add(*(b.shuffle_vector(products, products, side) for side in sides))

    def _factor(self, block: Any, factors: int, steps: int, group: Any, half: int) -> Any:
        """A group's scale or minimum, which is that of its block times the group's step."""
        b, size = self._b, self._at.scale_bytes
        stored = ir.VectorType({1: I8, 2: ir.HalfType(), 4: F32}[size], LANES)
        factor = self._load(block, I64(factors + half * LANES * size), stored)
        if size == 1:  # It is halved, because its codes are doubled.
            power = b.bitcast(b.shl(b.zext(factor, _SUMS), _SUMS([23] * LANES)), _FLOATS)
            factor = b.fmul(power, _FLOATS([0.5] * LANES))
        elif size == 2:
            factor = b.fpext(factor, _FLOATS)
        if not steps:
            return factor
        place = b.add(b.mul(group, I64(PANEL)), I64(steps + half * LANES))
        return b.fmul(factor, b.sitofp(self._load(block, place, ir.VectorType(I8, LANES)), _FLOATS))

    def _figure(self, r: int, index: Any) -> Any:
        b = self._b
        place = b.add(self._depth, b.shl(index, I64(1)))
        return emit_splat(b, self._load(self._inputs[r], place, F32), LANES)

    def _prefetch(self, offset: Any, size: int) -> None:
        b = self._b
        start, pace = cgutils.unpack_tuple(b, self._ahead, 2)
        first = b.gep(start, [b.udiv(b.mul(offset, pace), I64(PANEL))])
        for line in range(0, size, 64):
            emit_prefetch(b, b.gep(first, [I64(line)]))

    def _row_of(self, strided: Any, r: int) -> Any:
        start, stride = cgutils.unpack_tuple(self._b, strided, 2)
        return self._b.gep(start, [self._b.mul(stride, I64(r))])

    def _load(self, pointer: Any, offset: Any, kind: Any) -> Any:
        b = self._b
        return b.load(b.bitcast(b.gep(pointer, [offset]), kind.as_pointer()), align=1)


@intrinsic
def _tile(
    _: Any, rows: Any, depth: Any, panel: Any, inputs: Any, initial: Any, out: Any, ahead: Any
) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for count in each_case(builder, args[0], TILE_ROWS):
            _TileWriter(builder, BlockLayout.of(panel.dtype.scheme), count, args[1:]).write()

    return types.void(types.int64, types.int64, panel, inputs, initial, out, ahead), emit


def multiply_codes(
    rows: int,
    depth: int,
    panel: Pointer,
    size: int,
    inputs: Strided,
    initial: Strided,
    out: Strided,
) -> None:
    """`panels.multiply`, for rounded inputs and a quantised panel of `size` bytes."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    upcoming = panel + (_NEAR if tiles == 1 else size)
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        _tile(
            count,
            depth,
            panel,
            (inputs[0] + row * inputs[1], inputs[1]),
            (initial[0] + row * initial[1], initial[1]),
            (out[0] + row * out[1], out[1]),
            (upcoming + tile * size // tiles, (PANEL + tiles - 1) // tiles),
        )
        row += count
