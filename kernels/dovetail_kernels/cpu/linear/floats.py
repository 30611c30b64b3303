"""The register tile that multiplies by a panel of floats."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear import bf16
from dovetail_kernels.cpu.linear.panels import PANEL, Strided
from dovetail_kernels.cpu.runtime import x86
from dovetail_kernels.cpu.runtime.native import (
    BF16,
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
"""Whether there are registers enough for `multiply_two`."""

FP8_SCALE_BYTES = 4 * PANEL
"""A block of FP8 codes follows its scales."""

_REGISTER = ir.VectorType(F32, LANES)
_UNROLL = 4


def emit_fp8_halves(builder: Any, block: Any, offset: Any) -> list[Any]:
    """A code's bits, moved into an fp16, are its value over 256. The scales make up for it."""
    halves = []
    words = ir.VectorType(I16, LANES)
    for first in (0, LANES):
        codes = emit_load(builder, block, builder.add(offset, I64(first)), ir.VectorType(I8, LANES))
        moved = builder.shl(builder.sext(codes, words), words([7] * LANES))
        bits = builder.and_(moved, words([~0x4000] * LANES))
        values = builder.fpext(
            builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), _REGISTER
        )
        scales = emit_load(builder, block, 4 * first - FP8_SCALE_BYTES, _REGISTER)
        halves.append(builder.fmul(values, scales))
    return halves


class _FloatTileWriter:
    """Emits `out = initial + inputs @ panel` for a fixed number of rows.

    With `distance`, the panel that is so far on is multiplied too, into the next columns.
    """

    def __init__(
        self, builder: Any, stored: Any, rows: int, args: Any, distance: Any = None
    ) -> None:
        self._b = builder
        self._stored = stored
        self._depth, self._panel, inputs, initial, self._out, self._ahead = args
        self._offsets = [I64(0)] if distance is None else [I64(0), distance]
        starts = range(0, len(self._offsets) * PANEL, LANES)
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
        # A large tile is short of load slots, and usually one of several that share the fetching.
        fetched = 128 if len(self._sums) > TILE_ROWS // 2 else 64
        steps_per_fetch = max(1, fetched // (PANEL * self._stored.bitwidth // 8))
        add, stride = (self._add_pair, 2) if paired else (self._add_product, 1)
        with cgutils.for_range_slice(b, I64(0), unrolled, I64(_UNROLL)) as (first, _):
            for step in range(_UNROLL):
                k = b.add(first, I64(step))
                if step % steps_per_fetch == 0:
                    for offset in self._offsets:
                        emit_prefetch(b, b.gep(emit_row(b, self._ahead, k), [offset]), cache=2)
                if step % stride == 0:
                    add(k)
        whole = b.and_(self._depth, I64(-stride))
        with cgutils.for_range_slice(b, unrolled, whole, I64(stride)) as (k, _):
            add(k)
        if paired:
            with b.if_then(b.icmp_signed("<", whole, self._depth)):
                self._add_even(whole)  # Its partner is not read: it may be a stale infinity.
        for r, sums in enumerate(self._sums):
            for half, running in enumerate(sums):
                emit_store(b, emit_row(b, self._out, r), half * LANES, b.load(running))

    def _add_product(self, k: Any) -> None:
        b = self._b
        stored = self._stored
        if isinstance(stored, CodeByte):
            halves = emit_fp8_halves(b, self._panel, b.mul(k, I64(PANEL)))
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
                self._fence()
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
        if (
            len(self._offsets) > 1 and HAS_DOUBLE_TILE
        ):  # LLVM would load many inputs first, and spill them.
            self._fence(*map(self._b.load, sums))

    def _fence(self, *registers: Any) -> None:
        """No load moves across this, and the registers are computed before it."""
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in registers])
        self._b.asm(kind, "", "v," * len(registers) + "~{memory}", registers, side_effect=True)

    def _input(self, inputs: Any, k: Any) -> Any:
        b = self._b
        if not (isinstance(self._stored, PairHalf) and self._stored.tile == bf16.NATIVE):
            return emit_load(b, inputs, k, F32)
        stored = emit_load(b, b.bitcast(inputs, I16.as_pointer()), k, I16)
        return b.bitcast(b.shl(b.zext(stored, I32), I32(16)), F32)

    def _rows(self, k: Any) -> list[Any]:
        row = self._b.gep(self._panel, [self._b.mul(k, I64(PANEL))])
        return [self._b.gep(row, [offset]) for offset in self._offsets]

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
    _: Any, rows: Any, depth: Any, panel: Any, inputs: Any, initial: Any, out: Any, ahead: Any
) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for count in each_case(builder, args[0], TILE_ROWS):
            _FloatTileWriter(builder, panel.dtype, count, args[1:]).write()

    return types.void(types.int64, types.int64, panel, inputs, initial, out, ahead), emit


@function
def multiply(
    rows: int,
    depth: int,
    panel: Pointer,
    inputs: Strided,
    initial: Strided,
    out: Strided,
    upcoming: Pointer,
) -> None:
    """`out = initial + inputs @ panel`, for `[rows, depth]` inputs and one `[depth, PANEL]` panel.

    Each output is one running sum over the depth, whichever tile its row falls in. Meanwhile a
    panel's worth of memory is prefetched from `upcoming` at an even pace, to hide its latency.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (PANEL + tiles - 1) // tiles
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
            (upcoming + tile * depth * PANEL // tiles, pace),
        )
        row += count


@intrinsic
def _double_tile(
    _: Any, rows: Any, depth: Any, panel: Any, distance: Any, inputs: Any, totals: Any, ahead: Any
) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        given = args[1], args[2], args[4], args[5], args[5], args[6]
        for count in each_case(builder, args[0], TILE_ROWS):
            _FloatTileWriter(builder, panel.dtype, count, given, args[3]).write()

    return types.void(types.int64, types.int64, panel, types.int64, inputs, totals, ahead), emit


@function
def multiply_two(
    rows: int,
    depth: int,
    panel: Pointer,
    distance: int,
    inputs: Strided,
    totals: Strided,
    upcoming: Pointer,
) -> None:
    """`multiply` by two panels, which share each load of an input."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (PANEL + tiles - 1) // tiles
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        _double_tile(
            count,
            depth,
            panel,
            distance,
            (inputs[0] + row * inputs[1], inputs[1]),
            (totals[0] + row * totals[1], totals[1]),
            (upcoming + tile * depth * PANEL // tiles, pace),
        )
        row += count
