"""Writes and reads FP8 pages, whose form `kv_pages.py` gives.

Codes are made and read with integer operations, so sm_80, which has no e4m3 type, runs the same
code. They are widened to `code * scale` in the activations' type before any product, since FP8
tensor cores keep too few bits of a long sum.
"""

import triton
import triton.language as tl

from dovetail_kernels import kv_pages
from dovetail_kernels.gpu.linear.pairs import scale_pairs

_MAX_CODE = tl.constexpr(kv_pages.MAX_CODE)
_MIN_SCALE = tl.constexpr(kv_pages.MIN_SCALE)
_MAX_SCALE = tl.constexpr(kv_pages.MAX_SCALE)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter rejects assembly.


@triton.jit
def scales_for(
    x1: tl.tensor, x2: tl.tensor, given_ptr: tl.tensor, offs_h: tl.tensor, NUM_HEADS: tl.constexpr
) -> tl.tensor:
    """Each head's bf16 scale, as `[BLOCK_H, 1]`. `x1` and `x2` are the heads' halves.

    `given` has the checkpoint's scale for each head, or is None.
    """
    if given_ptr is not None:
        wanted = tl.load(given_ptr + offs_h, mask=offs_h < NUM_HEADS, other=1.0)
    else:
        wanted = tl.div_rn(tl.max(tl.maximum(tl.abs(x1), tl.abs(x2)), 1)[:, None], _MAX_CODE)
    return tl.minimum(tl.maximum(wanted, _MIN_SCALE), _MAX_SCALE).to(tl.bfloat16)


@triton.jit
def encode(x: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The nearest e4m3 codes, with ties to even. Whatever is larger, or NaN, saturates."""
    size = tl.minimum(tl.div_rn(tl.abs(x), scales.to(tl.float32)), _MAX_CODE)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # The last bit of 2**14 is worth the smallest code.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def _widen(
    pairs: tl.tensor, scale_bits: tl.tensor, dtype: tl.constexpr, PLAIN: tl.constexpr
) -> tl.tensor:
    """`codes * scales`, from rows of pairs of codes and the bits of each row's fp32 scale.

    A code's bits, moved into a 16-bit float, are its value over `UNIT`. No byte gives a NaN.
    """
    IS_FP16: tl.constexpr = dtype == tl.float16
    SHIFT: tl.constexpr = 7 if IS_FP16 else 4
    UNIT: tl.constexpr = 2.0 ** (8 if IS_FP16 else 120)
    CARRY: tl.constexpr = (0x8000 - (0x80 << SHIFT)) * 0x10001  # It takes a sign to the top bit.
    FIELDS: tl.constexpr = (0x8000 | 0x7F << SHIFT) * 0x10001
    words = pairs.to(tl.uint32)
    words = (words & 0xFF) | (words >> 8 << 16)
    words = ((words << SHIFT) + CARRY) & FIELDS
    factors = (scale_bits.to(tl.float32, bitcast=True) * UNIT).to(dtype)
    x = scale_pairs(words, factors, tl.zeros_like(factors), None, None, PLAIN)
    x = tl.reshape(x, [pairs.shape[0], 2 * pairs.shape[1]])
    if not _INTERPRETED and dtype != tl.float32:
        # Triton orders the terms of an `mma.sync` by how its operands were loaded, so a decode tile
        # would get other bits than a prefill tile's `wgmma`. It cannot see through this copy.
        x = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2
        )
    return x


@triton.jit
def load_block(
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    offs_kv: tl.tensor,
    scales_ptr: tl.tensor,
    offs_scale: tl.tensor,
    mask_n: tl.tensor,
    dtype: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tuple:
    """A block's keys and values, each `[BLOCK_N, BLOCK_D]`, and zero outside the mask.

    The offsets and the mask are `[BLOCK_N, 1]`.
    """
    offs_pair = tl.arange(0, BLOCK_D // 2)[None, :]
    mask = mask_n & (offs_pair < HEAD_DIM // 2)
    k_ptrs = (k_cache_ptr + offs_kv).to(tl.pointer_type(tl.uint16)) + offs_pair
    v_ptrs = (v_cache_ptr + offs_kv).to(tl.pointer_type(tl.uint16)) + offs_pair
    k_pairs = tl.load(k_ptrs, mask=mask, other=0)
    v_pairs = tl.load(v_ptrs, mask=mask, other=0)
    # A token's two scales are one word.
    scales = tl.load(scales_ptr.to(tl.pointer_type(tl.uint32)) + offs_scale, mask=mask_n, other=0)
    k = _widen(k_pairs, scales << 16, dtype, PLAIN)
    v = _widen(v_pairs, scales >> 16 << 16, dtype, PLAIN)
    return k, v
