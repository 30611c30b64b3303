"""The noise function of `dovetail_kernels.draw`, for one token and for a vector of them."""

from typing import Any

import numpy as np

from dovetail_kernels.cpu.runtime.native import inline
from dovetail_kernels.cpu.runtime.simd import Vector, count_from, reinterpret
from dovetail_kernels.draw import GOLDEN, MIX32, MIX64

_GOLDEN = np.uint64(GOLDEN)
_MIX64 = tuple(np.uint64(constant) for constant in MIX64)


@inline
def _mix64(x: Any) -> Any:
    a, first, b, second, c = _MIX64
    x = (x ^ x >> a) * first
    x = (x ^ x >> b) * second
    return x ^ x >> c


@inline
def noise_key(seed: int, counter: int) -> Any:
    return np.int64(_mix64(_mix64(np.uint64(seed) + _GOLDEN) + np.uint64(counter) * _GOLDEN))


@inline
def _mix32(x: Any) -> Any:
    a, first, b, second, c = MIX32
    x = x & 0xFFFFFFFF
    x = (x ^ x >> a) * first & 0xFFFFFFFF
    x = (x ^ x >> b) * second & 0xFFFFFFFF
    return x ^ x >> c


@inline
def _bits(key: int, ids: Any) -> Any:
    return _mix32(_mix32(ids ^ key) + (key >> 32))


@inline
def noise(key: int, token: int) -> float:
    return -np.log(-np.log1p(-(_bits(key, token) + 0.5) / 2.0**32))


@inline
def bits_needed(shortfall: float) -> Any:
    """An upper bound on the random bits of a token whose noise is at least `shortfall`.

    Noise is below `-log(bits / 2³²)`, so nearly every token is ruled out without a logarithm.
    """
    return np.int64(min(np.exp(-shortfall) * 2.0**32 + 1.0, 2.0**32 - 1.0))


@inline
def bits_from(key: int, first_token: int) -> Vector:
    return _bits(key, count_from(first_token))


@inline
def fraction(bits: Vector) -> Vector:
    """`bits / 2³²` as floats, rounded down."""
    return reinterpret((bits >> 9) | 0x3F800000) - 1.0
