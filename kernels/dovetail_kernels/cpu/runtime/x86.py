"""The x86 instructions that LLVM does not find by itself, on registers of `LANES` words."""

from typing import Any

from llvmlite import ir

from dovetail_kernels.cpu.runtime.native import FEATURES, I8, I16, I32, LANES, call_llvm

BYTES, SHORTS, WORDS = (ir.VectorType(lane, 32 * LANES // lane.width) for lane in (I8, I16, I32))
_BITS = 32 * LANES


def _has(at_256_bits: list[set[str]], at_512_bits: set[str]) -> bool:
    return any(needed <= FEATURES for needed in {8: at_256_bits, 16: [at_512_bits]}.get(LANES, []))


HAS_BYTES = _has([{"avx2"}], {"avx512bw"})
"""Whether there are `pshufb`, `pmaddwd` and `pmaddubsw`."""
HAS_VNNI = _has([{"avxvnni"}, {"avx512vnni", "avx512vl"}], {"avx512vnni"})
HAS_BF16 = _has([{"avx512bf16", "avx512vl"}], {"avx512bf16"})


def _by_width(avx2: str, avx512: str) -> str:
    return f"llvm.x86.avx512.{avx512}.512" if LANES == 16 else f"llvm.x86.avx2.{avx2}"


def pshufb(builder: Any, table: list[int], indices: Any) -> Any:
    """Look up each byte in a table of 16."""
    operands = BYTES(table * (LANES // 4)), builder.bitcast(indices, BYTES)
    return call_llvm(builder, _by_width("pshuf.b", "pshuf.b"), BYTES, *operands)


def pmaddwd(builder: Any, a: Any, b: Any) -> Any:
    """The sums of adjacent products of 16-bit integers."""
    return call_llvm(builder, _by_width("pmadd.wd", "pmaddw.d"), WORDS, a, b)


def pmaddubsw(builder: Any, unsigned: Any, signed: Any) -> Any:
    """The sums of adjacent products of bytes. They saturate at 16 bits."""
    operands = (builder.bitcast(each, BYTES) for each in (unsigned, signed))
    return call_llvm(builder, _by_width("pmadd.ub.sw", "pmaddubs.w"), SHORTS, *operands)


# The next two have the signatures of older LLVMs, which newer ones upgrade as they parse.


def vpdpbusd(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add four products of bytes to each word."""
    operands = (builder.bitcast(each, WORDS) for each in (sums, unsigned, signed))
    return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", WORDS, *operands)


def vdpbf16ps(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Add two products of bf16 values to each float: first the high pair's, then the low's."""
    operands = (builder.bitcast(each, WORDS) for each in (a, b))
    return call_llvm(builder, f"llvm.x86.avx512bf16.dpbf16ps.{_BITS}", sums.type, sums, *operands)
