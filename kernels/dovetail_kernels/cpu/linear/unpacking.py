"""Emits the code that reads a quantised block into registers, half a panel at a time."""

from typing import Any

from llvmlite import ir

from dovetail_kernels.cpu.linear.codes import E2M1, LINE_BYTES, BlockLayout
from dovetail_kernels.cpu.linear.panels import PANEL
from dovetail_kernels.cpu.runtime import x86
from dovetail_kernels.cpu.runtime.native import F32, I8, I32, I64, LANES, emit_load
from dovetail_kernels.cpu.runtime.simd import emit_splat
from dovetail_kernels.cpu.runtime.x86 import BYTES, SHORTS, WORDS
from dovetail_kernels.quantised import E2M1_VALUES

_FLOATS = ir.VectorType(F32, LANES)
_DOUBLED_E2M1 = [round(sign * 2 * value) for sign in (1, -1) for value in E2M1_VALUES]


def zero_point(at: BlockLayout) -> int:
    """What `BlockReader.quad` adds to each code, so that none is negative."""
    return max(_DOUBLED_E2M1) if at.code == E2M1 else 0 if at.mins else 1 << at.bits - 1


def pairs_of_quad(bits: int, quad: int) -> tuple[int, int]:
    """The two pairs of a run that make a quad. With 4 or 8 bits they are a byte apart."""
    first = quad // 2 * 4 + quad % 2 if bits == 4 else 2 * quad
    return first, first + (2 if bits == 4 else 1)


def _each(value: int) -> Any:
    return SHORTS([value] * PANEL)


class BlockReader:
    """E2M1 codes are read as twice their values, which are integers, and their scales as half."""

    def __init__(self, builder: Any, at: BlockLayout) -> None:
        self._b = builder
        self._at = at

    def pair(self, lines: Any, pair: int, half: int) -> Any:
        """Two adjacent codes of each column, as 16-bit integers."""
        b = self._b
        bits = self._at.bits
        top = self._moved(lines, pair, half, 16 - bits)
        if self._at.code == E2M1:
            return b.ashr(self._look_up(_DOUBLED_E2M1, b.lshr(top, _each(4))), _each(8))
        return (b.lshr if self._at.mins else b.ashr)(top, _each(16 - bits))

    def quad(self, lines: Any, quad: int, half: int) -> Any:
        """Four codes of each column, as unsigned bytes: two pairs' even codes, then their odd."""
        b = self._b
        at = self._at
        mask = (1 << self._at.bits) - 1
        first, second = pairs_of_quad(at.bits, quad)
        low = self._moved(lines, first, half, 0)
        if 8 % at.bits == 0:
            both = b.and_(low, _each(mask * 0x101))
        else:
            high = self._moved(lines, second, half, 8)
            both = b.or_(b.and_(low, _each(mask)), b.and_(high, _each(mask << 8)))
        if at.code == E2M1:
            return self._look_up([value + zero_point(at) for value in _DOUBLED_E2M1], both)
        return b.xor(both, _each(zero_point(at) * 0x101))

    def scale(self, block: Any, group: Any, half: int) -> Any:
        return self._factor(block, 0, group, half)

    def minimum(self, block: Any, group: Any, half: int) -> Any:
        return self._factor(block, self._at.mins, group, half)

    def _moved(self, lines: Any, pair: int, half: int, to: int) -> Any:
        """Words with a pair's codes from bit `to` up. Their other bits are those of other codes."""
        b = self._b
        line, shift = divmod(pair * self._at.bits, 16)

        def words(line: int, left: int) -> Any:
            loaded = emit_load(b, lines, line * LINE_BYTES + half * LINE_BYTES // 2, SHORTS)
            return b.shl(loaded, _each(left)) if left >= 0 else b.lshr(loaded, _each(-left))

        moved = words(line, to - shift)
        spills = shift + self._at.bits > 16
        return b.or_(moved, words(line + 1, to + 16 - shift)) if spills else moved

    def _look_up(self, table: list[int], indices: Any) -> Any:
        """Replace each byte that is below 16 with its entry."""
        b = self._b
        if x86.HAS_BYTES:
            return b.bitcast(x86.pshufb(b, table, indices), SHORTS)
        indices = b.bitcast(indices, BYTES)
        found = BYTES(None)
        for index, value in enumerate(table):
            matches = b.icmp_unsigned("==", indices, BYTES([index] * BYTES.count))
            found = b.select(matches, BYTES([value] * BYTES.count), found)
        return b.bitcast(found, SHORTS)

    def _factor(self, block: Any, factors: int, group: Any, half: int) -> Any:
        """A group's scale or min: that of its block, times the group's sub-scale or sub-min."""
        b = self._b
        size = self._at.scale_bytes
        stored = ir.VectorType({1: I8, 2: ir.HalfType(), 4: F32}[size], LANES)
        factor = emit_load(b, block, factors + half * LANES * size, stored)
        if size == 1:
            power = b.bitcast(b.shl(b.zext(factor, WORDS), WORDS([23] * LANES)), _FLOATS)
            factor = b.fmul(power, _FLOATS([0.5] * LANES))
        elif size == 2:
            factor = b.fpext(factor, _FLOATS)
        if not self._at.sub_scales:
            return factor
        return b.fmul(factor, b.sitofp(self._step(block, group, half, factors != 0), _FLOATS))

    def _step(self, block: Any, group: Any, half: int, of_minimum: bool) -> Any:
        b = self._b
        at = self._at

        def words(start: int, index: Any) -> Any:
            place = b.add(b.mul(index, I64(PANEL)), I64(start + half * LANES))
            return b.sext(emit_load(b, block, place, ir.VectorType(I8, LANES)), WORDS)

        def each(value: int) -> Any:
            return WORDS([value] * LANES)

        low = words(at.sub_scales, group)
        if not at.high_bits:
            return low
        # The high bits of an odd group are in their place already.
        shift = emit_splat(b, b.shl(b.and_(b.not_(b.trunc(group, I32)), I32(1)), I32(2)), LANES)
        high = b.shl(words(at.high_bits, b.lshr(group, I64(1))), shift)
        if of_minimum:
            low = b.lshr(low, each(4))
            high = b.lshr(high, each(2))
        return b.or_(b.and_(low, each(0x0F)), b.and_(high, each(0x30)))
