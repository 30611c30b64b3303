"""The scales of FP8 pages, whose form `kv_pages.py` gives.

The tile multiplies by the bare codes, in fp32. A key's scale goes on its score, and a value's on
its softmax weight. A token's two bf16 scales are read as one word.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear.panels import E4M3_UNIT, read_column, write_column
from dovetail_kernels.cpu.runtime.native import (
    E4M3,
    I64,
    Pointer,
    Signed,
    cast,
    emit_prefetches,
    function,
    inline,
    present,
)
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    Vector,
    count_from,
    largest,
    load,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
    where,
)
from dovetail_kernels.kv_pages import MAX_CODE, MAX_SCALE, MIN_SCALE

_SIGN = 0x80000000
_EXPONENT = 0x7F800000
_SMALLEST_NORMAL = 2.0**-6


@intrinsic
def is_fp8(_: Any, pages: Any) -> Signed:
    """It is a constant, so the kernels of other types keep no code for FP8."""
    return types.boolean(pages), lambda c, *_: c.get_constant(types.boolean, pages.dtype == E4M3)


@inline
def _magnitude(x: Vector) -> Vector:
    return reinterpret(reinterpret(x) & (_SIGN - 1))


@inline
def _nearest_code(x: Vector) -> Vector:
    """The nearest e4m3 value, with ties to even. Whatever is larger, or NaN, saturates."""
    size = minimum(_magnitude(x), MAX_CODE)
    # A float that is 2**20 times as large has its last bit where e4m3 has.
    exponent = reinterpret(maximum(size, _SMALLEST_NORMAL)) & _EXPONENT
    large = reinterpret(exponent + (20 << 23))
    return reinterpret(reinterpret(size + large - large) | (reinterpret(x) & _SIGN))


@function
def quantise(
    x: Pointer, dim: int, given: Pointer, head: int, scale: Pointer, codes: Pointer
) -> None:
    """Write a key's or a value's bf16 `scale`, and its `codes` as floats.

    `given` has the checkpoint's scale for each head, or is absent.
    """
    if present(given):
        wanted = splat(given[head])
    else:
        sizes = splat(0.0)
        for d in range(0, dim, WIDTH):
            sizes = maximum(_magnitude(load(x + d, dim - d, 0.0)), sizes)
        wanted = splat(largest(sizes)) / MAX_CODE
    write_column(scale, 0, largest(minimum(maximum(wanted, MIN_SCALE), MAX_SCALE)))
    rounded = read_column(scale, 0)
    for d in range(0, dim, WIDTH):
        store(codes + d, WIDTH, _nearest_code(load(x + d, dim - d, 0.0) / rounded))


@intrinsic
def prefetch_scales(_: Any, scales: Any, tokens: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetches(builder, args[0], builder.udiv(args[1], I64(WIDTH)), cache=1)

    return types.void(scales, types.int64), emit


@inline
def unpack_scales(
    scales: Pointer, first: int, written: int, of_keys: Pointer, of_values: Pointer
) -> None:
    """Put the factors of `WIDTH` tokens at `first`. From `written` on, they are stale, so zero."""
    pairs = load(cast(scales, np.float32), WIDTH, 0.0)
    words = reinterpret(where(count_from(first) < written, pairs, 0.0))
    store(of_keys + first, WIDTH, reinterpret(words << 16) * E4M3_UNIT)
    store(of_values + first, WIDTH, reinterpret(words & 0xFFFF0000) * E4M3_UNIT)


@inline
def rescale(scores: Pointer, factors: Pointer, first: int, stop: int) -> None:
    for i in range(first, stop, WIDTH):
        store(scores + i, WIDTH, load(scores + i, WIDTH, 0.0) * load(factors + i, WIDTH, 0.0))
