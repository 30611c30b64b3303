"""The noise function of `dovetail_kernels.draw`."""

import triton
import triton.language as tl

from dovetail_kernels import draw

_GOLDEN = tl.constexpr(draw.GOLDEN)
_SHIFT64_1, _MULTIPLIER64_1, _SHIFT64_2, _MULTIPLIER64_2, _SHIFT64_3 = map(tl.constexpr, draw.MIX64)
_SHIFT32_1, _MULTIPLIER32_1, _SHIFT32_2, _MULTIPLIER32_2, _SHIFT32_3 = map(tl.constexpr, draw.MIX32)
_FLOAT_MAX = tl.constexpr(draw.FLOAT_MAX)
_ULP = tl.constexpr(2.0**-32)


@triton.jit
def _mix64(x: tl.tensor) -> tl.tensor:
    x ^= x >> _SHIFT64_1
    x *= tl.full([], _MULTIPLIER64_1, tl.uint64)
    x ^= x >> _SHIFT64_2
    x *= tl.full([], _MULTIPLIER64_2, tl.uint64)
    return x ^ (x >> _SHIFT64_3)


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x ^= x >> _SHIFT32_1
    x *= tl.full([], _MULTIPLIER32_1, tl.uint32)
    x ^= x >> _SHIFT32_2
    x *= tl.full([], _MULTIPLIER32_2, tl.uint32)
    return x ^ (x >> _SHIFT32_3)


@triton.jit
def noise_key(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """`mix64(mix64(seed + GOLDEN) + counter * GOLDEN)`."""
    golden = tl.full([], _GOLDEN, tl.uint64)
    mixed = _mix64(seed.to(tl.uint64, bitcast=True) + golden)
    return _mix64(mixed + counter.to(tl.uint64, bitcast=True) * golden)


@triton.jit
def gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`-log(-log1p(-u))`, where `u` is uniform and comes from a hash of the key and the token."""
    bits = _mix32(tokens.to(tl.uint32) ^ key.to(tl.uint32))
    bits = _mix32(bits + (key >> 32).to(tl.uint32))
    u = (bits.to(tl.float32) + 0.5) * _ULP
    # -log1p(-u) in fp32: a series where u is small, else 1 - u taken from the bits themselves.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    inverted_bits = bits ^ tl.full([], 0xFFFFFFFF, tl.uint32)
    one_minus_u = (inverted_bits.to(tl.float32) + 0.5) * _ULP
    exponential = tl.where(u < 1 / 16, series, -tl.log(one_minus_u))
    return -tl.log(exponential)


@triton.jit
def keep_winners(
    logits: tl.tensor, tokens: tl.tensor, scale: tl.tensor, key: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """Along `AXIS`, set all sanitised logits to -inf but those that win with their noise."""
    peak = tl.maximum(tl.max(logits, AXIS, keep_dims=True), -_FLOAT_MAX)
    scores = (logits - peak) * scale + gumbel_noise(key, tokens)
    return tl.where(scores == tl.max(scores, AXIS, keep_dims=True), logits, float("-inf"))
