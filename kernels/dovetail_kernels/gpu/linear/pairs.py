"""Arithmetic on words that hold two 16-bit floats, with one instruction for both.

Triton's compiler does not pair a multiply-add, and spends two more instructions on taking a word
apart and putting it together. So this is inline assembly, with a plain twin that gives its bits.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter rejects assembly.


@triton.constexpr_function
def _fma_assembly(dtype: tl.dtype) -> str:
    kind = "f16x2" if dtype == tl.float16 else "bf16x2"
    both = "mov.b32 a, {$2, $2}; mov.b32 b, {$3, $3};"
    return f"{{ .reg .b32 a, b; {both} fma.rn.{kind} $0, $1, a, b; }}"


@triton.jit
def _constant(VALUE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Triton would make a bf16 constant from text with six decimals, which loses a small one."""
    return tl.full([], VALUE, tl.float32).to(dtype)


@triton.jit
def _fma_words(words: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    ASSEMBLY: tl.constexpr = _fma_assembly(factor.dtype)
    return tl.inline_asm_elementwise(
        ASSEMBLY, "=r,r,h,h", [words, factor, addend], tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def scale_pairs(
    words: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    BOOST: tl.constexpr,
    CENTRE: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    """`(pair * BOOST - CENTRE) * factors + offsets`, with each pair's two in a new last axis.

    Each multiply-add rounds once, to the type of `factors`. The first is left out if `BOOST` is
    None. The pairs are fp16 if the factors are, and else bf16.
    """
    dtype: tl.constexpr = factors.dtype
    if PLAIN or _INTERPRETED or dtype == tl.float32:
        halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
        values = halves.to(tl.float16 if dtype == tl.float16 else tl.bfloat16, bitcast=True)
        values = values.to(dtype)
        if BOOST is not None:
            values = tl.fma(values, _constant(BOOST, dtype), _constant(-CENTRE, dtype))
        values = tl.fma(values, tl.expand_dims(factors, -1), tl.expand_dims(offsets, -1))
    else:
        if BOOST is not None:
            words = _fma_words(words, _constant(BOOST, dtype), _constant(-CENTRE, dtype))
        words = _fma_words(words, factors, offsets)
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;",
            "=h,=h,r",
            [words],
            (factors.dtype, factors.dtype),
            is_pure=True,
            pack=1,
        )
        values = tl.join(low, high)
    return values
