"""Turns packed codes into weights in registers, two at a time and in 16 bits.

A code is never converted. Its bits are moved into the low bits of a 16-bit float, where they stand
for the code times a tiny power of two, since denormals are linear. The scale takes that power out
again, so one paired multiply-add makes two weights.

A weight is `code * scale + offset`, rounded once. Its scale and offset are first rounded to the
same type. `layout.py` says where the bits are.
"""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.linear.layout import RowLayout
from dovetail_kernels.gpu.linear.pairs import scale_pairs

_BLOCK_M = 32
_BLOCK_K = 128


@triton.constexpr_function
def weight_unit(dtype: tl.dtype) -> float:
    """What the values of `dequantise_tile` must be multiplied by.

    The power of two that a scale has to take out is more than a bf16 holds, so this much is left.
    """
    return 1.0 if dtype == tl.float16 else 2.0**40


@triton.jit
def _in_order(j0: tl.tensor, j1: tl.tensor, j2: tl.tensor, j3: tl.tensor) -> tl.tensor:
    """Each thread's four pairs, each `[BLOCK_N, BLOCK_K / 32, 4]`, as `[BLOCK_N, BLOCK_K / 2]`."""
    pairs = tl.join(tl.join(j0, j2), tl.join(j1, j3))
    pairs = tl.permute(pairs, (0, 1, 3, 4, 2))
    return tl.reshape(pairs, [j0.shape[0], j0.shape[1] * 16])


@triton.jit
def _load_words(
    w_ptrs: tl.tensor, start_k: int, K: tl.constexpr, BLOCK_K: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Fields of `BITS` bits, as `[BLOCK_N, BLOCK_K / 32, BITS]` words."""
    offs_word = start_k // 32 * BITS + tl.arange(0, BLOCK_K // 32 * BITS)[None, :]
    word_ptrs = w_ptrs.to(tl.pointer_type(tl.uint32)) + offs_word
    if K % BLOCK_K == 0:
        words = tl.load(word_ptrs)
    else:
        words = tl.load(word_ptrs, mask=offs_word < K // 32 * BITS, other=0)
    return tl.reshape(words, [w_ptrs.shape[0], BLOCK_K // 32, BITS])


@triton.jit
def _cut(words: tl.tensor, FROM: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    """Keep a field of each half of a word, and move it from bit `FROM` to bit `TO`."""
    moved = words >> (FROM - TO) if FROM >= TO else words << (TO - FROM)
    return moved & (((1 << BITS) - 1) * 0x10001 << TO)


@triton.jit
def _cut_four(words: tl.tensor, BITS: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    return _in_order(
        _cut(words, 0, BITS, TO),
        _cut(words, BITS, BITS, TO),
        _cut(words, 2 * BITS, BITS, TO),
        _cut(words, 3 * BITS, BITS, TO),
    )


@triton.jit
def _unfold(words: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Each four words are followed by the same four, shifted down."""
    both = tl.permute(tl.join(words, words >> SHIFT), (0, 1, 3, 2))
    return tl.reshape(both, [words.shape[0], 2 * words.shape[1], 4])


@triton.jit
def _high_bits(
    section_ptrs: tl.tensor, start_k: int, BLOCK_K: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """A thread's word serves two or four runs of 32 weights. The section needs no mask."""
    COVERED: tl.constexpr = 128 // BITS  # The weights that four words have the high bits of.
    LOADED: tl.constexpr = max(BLOCK_K, COVERED)
    words = _load_words(section_ptrs, start_k // COVERED * COVERED, LOADED, LOADED, BITS)
    words = tl.reshape(words, [words.shape[0], LOADED // COVERED, 4])
    if BLOCK_K < COVERED:
        words >>= tl.cast(start_k % COVERED // 8 * BITS, tl.uint32)
    else:
        words = _unfold(words, 8)
    if BITS == 1 and BLOCK_K > 32:
        words = _unfold(words, 4)
    return _cut_four(words, BITS, 8 - BITS)


@triton.jit
def _integer_pairs(
    w_ptrs: tl.tensor, start_k: int, K: tl.constexpr, BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`[BLOCK_N, BLOCK_K / 2]` words, with a code at the top of the low byte of each half."""
    BLOCK_N: tl.constexpr = w_ptrs.shape[0]
    BITS: tl.constexpr = LAYOUT.scheme.bits
    if BITS == 8:
        words = _load_words(w_ptrs, start_k, K, BLOCK_K, 8)
        first, second = tl.split(tl.reshape(words, [BLOCK_N, BLOCK_K // 32, 4, 2]))
        pairs = _in_order(
            _cut(first, 0, 8, 0), _cut(first, 8, 8, 0), _cut(second, 0, 8, 0), _cut(second, 8, 8, 0)
        )
    else:
        pairs = _cut_four(_load_words(w_ptrs, start_k, K, BLOCK_K, 4), 4, 8 - BITS)
    if BITS == 5 or BITS == 6:
        pairs |= _high_bits(w_ptrs + LAYOUT.high_bits, start_k, BLOCK_K, BITS - 4)
    return pairs


@triton.jit
def _e2m1_pairs(
    w_ptrs: tl.tensor, start_k: int, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """`[BLOCK_N, BLOCK_K / 2]` words, whose halves are bf16 values of `code * 2**-126`."""
    words = _load_words(w_ptrs, start_k, K, BLOCK_K, 4)
    FIELDS: tl.constexpr = 0x81C081C0
    last = _cut(words, 14, 1, 15) | _cut(words, 13, 1, 8) | _cut(words, 10, 2, 6)
    return _in_order(words & FIELDS, (words << 3) & FIELDS, (words << 6) & FIELDS, last)


@triton.jit
def _load_scales(
    scale_ptrs: tl.tensor,
    sub_scale_ptrs: tl.tensor,
    start_k: int,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """`scale * sub_scale` of each group, as fp32 `[BLOCK_N, GROUPS, 1]`. It reads mins too."""
    scale_ptrs = scale_ptrs.to(
        tl.pointer_type(tl.float16 if LAYOUT.scale_bytes == 2 else tl.float32)
    )
    offs_group = start_k // LAYOUT.scheme.group + tl.arange(0, GROUPS)[None, :]
    if LAYOUT.scheme.has_sub_scales:
        sub_scales = tl.load(sub_scale_ptrs.to(tl.pointer_type(tl.int8)) + offs_group)
        scales = tl.load(scale_ptrs + start_k // LAYOUT.scheme.block) * sub_scales.to(tl.float32)
    else:
        scales = tl.load(scale_ptrs + offs_group).to(tl.float32)
    return scales[:, :, None]


@triton.jit
def _dequantise_integers(
    w_ptrs: tl.tensor,
    start_k: int,
    dtype: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    SCHEME: tl.constexpr = LAYOUT.scheme
    GROUPS: tl.constexpr = triton.cdiv(BLOCK_K, SCHEME.group)
    MIDDLE: tl.constexpr = 1 << (SCHEME.bits - 1)
    UNIT: tl.constexpr = weight_unit(dtype)
    IS_FP16: tl.constexpr = dtype == tl.float16
    # A code of 1 becomes the float STEP.
    STEP: tl.constexpr = 2.0 ** (8 - SCHEME.bits - (24 if IS_FP16 else 133))

    pairs = _integer_pairs(w_ptrs, start_k, K, BLOCK_K, LAYOUT)
    pairs = tl.reshape(pairs, [w_ptrs.shape[0], GROUPS, BLOCK_K // GROUPS // 2])
    scales = _load_scales(
        w_ptrs + LAYOUT.scales, w_ptrs + LAYOUT.sub_scales, start_k, GROUPS, LAYOUT
    )
    if not IS_FP16 and not SCHEME.offset:
        # The offset is the scale times a power of two, so it is rounded just as the scale is.
        factors = (scales * (1 / STEP / UNIT)).to(dtype)
        offsets = (scales * (-MIDDLE / UNIT)).to(dtype)
        w = scale_pairs(pairs, factors, offsets, None, None, PLAIN)
    else:
        # The codes are centred first, exactly. That keeps the offset and its rounding small, and
        # brings an fp16's scale into range.
        BOOST: tl.constexpr = 2.0 ** (15 if IS_FP16 else 100)
        factors = (scales * (1 / (STEP * BOOST) / UNIT)).to(dtype)
        if SCHEME.offset:
            mins = _load_scales(
                w_ptrs + LAYOUT.mins, w_ptrs + LAYOUT.sub_mins, start_k, GROUPS, LAYOUT
            )
            offsets = (tl.fma(scales, 1.0 * MIDDLE, -mins) * (1 / UNIT)).to(dtype)
        else:
            offsets = tl.zeros_like(factors)
        w = scale_pairs(pairs, factors, offsets, BOOST, MIDDLE * STEP * BOOST, PLAIN)
    return w


@triton.jit
def _dequantise_e2m1(
    w_ptrs: tl.tensor,
    start_k: int,
    dtype: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    GROUPS: tl.constexpr = BLOCK_K // 32
    pairs = tl.reshape(_e2m1_pairs(w_ptrs, start_k, K, BLOCK_K), [w_ptrs.shape[0], GROUPS, 16])
    exponents = tl.load(w_ptrs + LAYOUT.scales + start_k // 32 + tl.arange(0, GROUPS)[None, :])
    # The scale times 2**86. With the codes' 2**-126, that leaves the unit of a bf16.
    factors = ((exponents.to(tl.int16) + 86) << 7).to(tl.bfloat16, bitcast=True)[:, :, None]
    w = scale_pairs(pairs, factors, tl.zeros_like(factors), None, None, PLAIN)
    if dtype == tl.float16:
        w = w.to(tl.float32) * weight_unit(tl.bfloat16)
    return w.to(dtype)


@triton.jit
def dequantise_tile(
    w_ptrs: tl.tensor,
    start_k: int,
    dtype: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    """`[BLOCK_N, BLOCK_K]` weights from `start_k` on, in units of `weight_unit`. Not for FP8.

    `w_ptrs` is `[BLOCK_N, 1]`, and points to packed rows. The tile is zero past `K`.
    """
    if LAYOUT.scheme.code == "e2m1":
        w = _dequantise_e2m1(w_ptrs, start_k, dtype, K, BLOCK_K, LAYOUT, PLAIN)
    else:
        w = _dequantise_integers(w_ptrs, start_k, dtype, K, BLOCK_K, LAYOUT, PLAIN)
    return tl.reshape(w, [w_ptrs.shape[0], BLOCK_K])


@triton.jit
def widen_e4m3(
    w_ptrs: tl.tensor,
    start_k: int,
    dtype: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    """The exact values of `[BLOCK_N, BLOCK_K]` FP8 codes, without their scales, on any chip."""
    offs_pair = start_k // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
    pair_ptrs = w_ptrs.to(tl.pointer_type(tl.uint16)) + offs_pair
    pairs = tl.load(pair_ptrs, mask=offs_pair < K // 2, other=0).to(tl.uint32)
    pairs = pairs << 8 | pairs << 16  # The masks below drop the third byte.
    IS_FP16: tl.constexpr = dtype == tl.float16
    pairs = (pairs & 0x80008000) | _cut(pairs, 8, 7, 7 if IS_FP16 else 4)
    factor = tl.full([1, 1], 2.0 ** (8 if IS_FP16 else 120), dtype)
    values = scale_pairs(pairs, factor, tl.zeros_like(factor), None, None, PLAIN)
    return tl.reshape(values, [w_ptrs.shape[0], BLOCK_K])


@triton.jit(do_not_specialize=["M"])
def _embed_kernel(
    ids_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """`out[m] = w[ids[m]]`, computed in fp32. `out` is `[M, K]`."""
    offs_m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    start_k = tl.program_id(1) * BLOCK_K
    rows = tl.load(ids_ptr + offs_m, mask=offs_m < M, other=0).to(tl.int64)
    w_ptrs = w_ptr + rows * LAYOUT.row_bytes
    offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
    if LAYOUT.scheme.code == "e4m3":
        scale_ptrs = (w_ptrs + LAYOUT.scales).to(tl.pointer_type(tl.float32))
        w = widen_e4m3(w_ptrs, start_k, tl.float32, K, BLOCK_K, PLAIN=True)
        w *= tl.load(scale_ptrs + offs_k // LAYOUT.scheme.group)
    else:
        w = dequantise_tile(w_ptrs, start_k, tl.float32, K, BLOCK_K, LAYOUT, PLAIN=True)
        w *= weight_unit(tl.float32)
    mask = (offs_m < M) & (offs_k < K)
    tl.store(out_ptr + offs_m * K + offs_k, w.to(out_ptr.dtype.element_ty), mask=mask)


def embed(ids: Tensor, table: Tensor, layout: RowLayout, out: Tensor) -> None:
    M, K = out.shape
    grid = (triton.cdiv(M, _BLOCK_M), triton.cdiv(K, _BLOCK_K))
    _embed_kernel[grid](ids, table, out, M, K=K, BLOCK_M=_BLOCK_M, BLOCK_K=_BLOCK_K, LAYOUT=layout)
