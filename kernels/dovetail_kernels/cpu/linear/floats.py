"""The register tile that multiplies by a panel of floats."""

import contextlib
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear import bf16
from dovetail_kernels.cpu.linear.panels import IN_ORDER, PANEL, Strided
from dovetail_kernels.cpu.runtime import x86
from dovetail_kernels.cpu.runtime.native import (
    BF16,
    E4M3,
    F32,
    FEATURES,
    FP16,
    I8,
    I16,
    I32,
    I64,
    LANES,
    CodeByte,
    PairHalf,
    Pointer,
    Signed,
    each_case,
    emit_load,
    emit_prefetch,
    emit_row,
    emit_store,
    function,
)
from dovetail_kernels.cpu.runtime.simd import emit_fma, emit_splat
from dovetail_kernels.cpu.runtime.x86 import WORDS

TILE_ROWS = 6
"""Twelve sums, a panel's two halves, an input and the mask fill AVX2's sixteen registers."""

HAS_DOUBLE_TILE = LANES == 16 and "avx512f" in FEATURES
"""Whether there are registers enough to multiply by two panels at once."""

FP8_SCALE_BYTES = 4 * PANEL
"""A block of FP8 codes follows its scales."""

_REGISTER = ir.VectorType(F32, LANES)
_HALVES = [WORDS([*range(first, first + LANES)]) for first in (0, LANES)]
_UNROLL = 4
_FETCH_LEVEL = 1 if IN_ORDER else 2


def _emit_e4m3(builder: Any, codes: Any, offset: Any, count: int) -> Any:
    """Load `count` FP8 codes as floats, in units of `E4M3_UNIT`. No byte gives a NaN."""
    words = ir.VectorType(I16, count)
    loaded = emit_load(builder, codes, offset, ir.VectorType(I8, count))
    moved = builder.shl(builder.sext(loaded, words), words([7] * count))
    bits = builder.and_(moved, words([~0x4000] * count))
    halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), count))
    return builder.fpext(halves, ir.VectorType(F32, count))


def emit_fp8_halves(builder: Any, block: Any, offset: Any) -> list[Any]:
    """A row of a block of FP8 weights, times the block's scales."""
    halves = []
    for first in (0, LANES):
        values = _emit_e4m3(builder, block, builder.add(offset, I64(first)), LANES)
        scales = emit_load(builder, block, 4 * first - FP8_SCALE_BYTES, _REGISTER)
        halves.append(builder.fmul(values, scales))
    return halves


def emit_fence(builder: Any, *registers: Any) -> None:
    """No load moves across this, and the registers are computed before it."""
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in registers])
    builder.asm(kind, "", "v," * len(registers) + "~{memory}", registers, side_effect=True)


class _FloatTileWriter:
    """Emits `out = initial + inputs @ panels` for a fixed number of rows, and one or two panels.

    Meanwhile it prefetches from each of the places `ahead`, which move on by `pace` for each k.
    """

    def __init__(self, builder: Any, stored: Any, rows: int, args: Any) -> None:
        self._b = builder
        self._stored = stored
        self._depth, panels, inputs, initial, self._out, ahead, self._pace = args
        self._panels = cgutils.unpack_tuple(builder, panels)
        self._ahead = cgutils.unpack_tuple(builder, ahead)
        starts = range(0, len(self._panels) * PANEL, LANES)
        self._inputs = [emit_row(builder, inputs, r) for r in range(rows)]
        self._sums = [
            [
                cgutils.alloca_once_value(builder, emit_load(builder, row, i, _REGISTER))
                for i in starts
            ]
            for row in (emit_row(builder, initial, r) for r in range(rows))
        ]

    def write(self) -> None:
        b = self._b
        paired = isinstance(self._stored, PairHalf)
        unrolled = b.and_(self._depth, I64(-_UNROLL))
        add, stride = (self._add_pair, 2) if paired else (self._add_product, 1)
        with cgutils.for_range_slice(b, I64(0), unrolled, I64(_UNROLL)) as (first, _):
            self._prefetch(first)
            for step in range(0, _UNROLL, stride):
                add(b.add(first, I64(step)))
        whole = b.and_(self._depth, I64(-stride))
        with cgutils.for_range_slice(b, unrolled, whole, I64(stride)) as (k, _):
            add(k)
        if paired:
            with b.if_then(b.icmp_signed("<", whole, self._depth)):
                self._add_even(whole)  # Its partner is not read: it may be a stale infinity.
        for r, sums in enumerate(self._sums):
            for half, running in enumerate(sums):
                emit_store(b, emit_row(b, self._out, r), half * LANES, b.load(running))

    def _prefetch(self, k: Any) -> None:
        """Fetch as many lines as the pace covers in one pass. Several tiles share the fetching."""
        b = self._b
        line = 512 // self._stored.bitwidth
        starts = [b.gep(start, [b.mul(k, self._pace)]) for start in self._ahead]
        with contextlib.ExitStack() as conditions:
            for number, offset in enumerate(range(0, _UNROLL * PANEL, line)):
                if number in (1, 2):
                    needed = b.icmp_signed(">", self._pace, I64(offset // _UNROLL))
                    conditions.enter_context(b.if_then(needed))
                for start in starts:
                    emit_prefetch(b, b.gep(start, [I64(offset)]), _FETCH_LEVEL)

    def _add_product(self, k: Any) -> None:
        b = self._b
        stored = self._stored
        if isinstance(stored, CodeByte):
            halves = emit_fp8_halves(b, self._panels[0], b.mul(k, I64(PANEL)))
        elif stored == E4M3:
            rows = (_emit_e4m3(b, row, 0, PANEL) for row in self._rows(k))
            halves = [b.shuffle_vector(row, row, lanes) for row in rows for lanes in _HALVES]
        elif stored == BF16:
            words = (emit_load(b, row, 0, WORDS) for row in self._rows(k))
            halves = [half for w in words for half in (self._widen_low(w), self._widen_high(w))]
        elif stored == FP16:
            loaded = self._load_halves(k, ir.VectorType(ir.HalfType(), LANES))
            halves = [b.fpext(half, _REGISTER) for half in loaded]
        else:
            halves = self._load_halves(k, _REGISTER)
        self._add(halves, k)

    def _add_pair(self, k: Any) -> None:
        b = self._b
        pairs = self._pairs(k)
        if self._stored.tile == bf16.PLAIN:
            self._add([*map(self._widen_high, pairs)], b.add(k, I64(1)))
            if LANES < 16:  # This makes LLVM load the pairs again: AVX2 has no room for them.
                emit_fence(b)
            self._add_even(k)
            return
        for inputs, sums in zip(self._inputs, self._sums, strict=True):
            x = emit_splat(b, emit_load(b, inputs, b.lshr(k, I64(1)), I32), LANES)
            for half, running in zip(pairs, sums, strict=True):
                b.store(x86.vdpbf16ps(b, b.load(running), half, x), running)
            self._finish_row(sums)

    def _add_even(self, k: Any) -> None:
        self._add([*map(self._widen_low, self._pairs(k))], k)

    def _add(self, halves: list[Any], k: Any) -> None:
        b = self._b
        for inputs, sums in zip(self._inputs, self._sums, strict=True):
            x = emit_splat(b, self._input(inputs, k), LANES)
            for half, running in zip(halves, sums, strict=True):
                b.store(emit_fma(b, x, half, b.load(running)), running)
            self._finish_row(sums)

    def _finish_row(self, sums: list[Any]) -> None:
        if len(self._panels) > 1 and HAS_DOUBLE_TILE:
            # LLVM would load many inputs first, and spill them.
            emit_fence(self._b, *map(self._b.load, sums))

    def _input(self, inputs: Any, k: Any) -> Any:
        b = self._b
        if not (isinstance(self._stored, PairHalf) and self._stored.tile == bf16.NATIVE):
            return emit_load(b, inputs, k, F32)
        stored = emit_load(b, b.bitcast(inputs, I16.as_pointer()), k, I16)
        return b.bitcast(b.shl(b.zext(stored, I32), I32(16)), F32)

    def _rows(self, k: Any) -> list[Any]:
        return [self._b.gep(panel, [self._b.mul(k, I64(PANEL))]) for panel in self._panels]

    def _pairs(self, k: Any) -> list[Any]:
        return [emit_load(self._b, row, i, WORDS) for row in self._rows(k) for i in (0, PANEL)]

    def _load_halves(self, k: Any, kind: Any) -> list[Any]:
        return [emit_load(self._b, row, i, kind) for row in self._rows(k) for i in (0, LANES)]

    def _widen_low(self, words: Any) -> Any:
        return self._b.bitcast(self._b.shl(words, WORDS([16] * LANES)), _REGISTER)

    def _widen_high(self, words: Any) -> Any:
        return self._b.bitcast(self._b.and_(words, WORDS([-0x10000] * LANES)), _REGISTER)


@intrinsic
def _tile(
    _: Any,
    rows: Any,
    depth: Any,
    panels: Any,
    inputs: Any,
    initial: Any,
    out: Any,
    ahead: Any,
    pace: Any,
) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for count in each_case(builder, args[0], TILE_ROWS):
            _FloatTileWriter(builder, panels[0].dtype, count, args[1:]).write()

    integer = types.int64
    return types.void(integer, integer, panels, inputs, initial, out, ahead, integer), emit


@intrinsic
def each_moved(_: Any, pointers: Any, count: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        moved = [builder.gep(each, [args[1]]) for each in cgutils.unpack_tuple(builder, args[0])]
        return context.make_tuple(builder, pointers, moved)

    return pointers(pointers, types.int64), emit


@function
def multiply(
    rows: int,
    depth: int,
    panels: tuple[Pointer, ...],
    inputs: Strided,
    initial: Strided,
    out: Strided,
    upcoming: tuple[Pointer, ...],
) -> None:
    """`out = initial + inputs @ panels`, for `[rows, depth]` inputs and `[depth, PANEL]` panels.

    There is one panel, or there are two, which share each load of an input. Each output is one
    running sum over the depth, whichever tile its row falls in. Meanwhile a panel's worth of memory
    is prefetched from each place in `upcoming` at an even pace, to hide its latency.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (PANEL + tiles - 1) // tiles
    share = depth * PANEL // tiles
    least, longer = divmod(rows, tiles)
    row = 0
    for tile in range(tiles):
        count = least + (tile < longer)
        _tile(
            count,
            depth,
            panels,
            (inputs[0] + row * inputs[1], inputs[1]),
            (initial[0] + row * initial[1], initial[1]),
            (out[0] + row * out[1], out[1]),
            each_moved(upcoming, tile * share),
            pace,
        )
        row += count
