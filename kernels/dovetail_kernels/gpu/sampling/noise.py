"""The noise function of `dovetail_kernels.draw`."""

import triton
import triton.language as tl

from dovetail_kernels import draw

_GOLDEN = tl.constexpr(draw.GOLDEN)
_A64, _FIRST64, _B64, _SECOND64, _C64 = map(tl.constexpr, draw.MIX64)
_A32, _FIRST32, _B32, _SECOND32, _C32 = map(tl.constexpr, draw.MIX32)
_ULP = tl.constexpr(2.0**-32)


@triton.jit
def _mix64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> _A64)) * tl.full([], _FIRST64, tl.uint64)
    x = (x ^ (x >> _B64)) * tl.full([], _SECOND64, tl.uint64)
    return x ^ (x >> _C64)


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> _A32)) * tl.full([], _FIRST32, tl.uint32)
    x = (x ^ (x >> _B32)) * tl.full([], _SECOND32, tl.uint32)
    return x ^ (x >> _C32)


@triton.jit
def noise_key(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    golden = tl.full([], _GOLDEN, tl.uint64)
    mixed = _mix64(seed.to(tl.uint64, bitcast=True) + golden)
    return _mix64(mixed + counter.to(tl.uint64, bitcast=True) * golden)


@triton.jit
def noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix32(_mix32(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    v = (bits.to(tl.float32) + 0.5) * _ULP
    # -log1p(-v) in fp32: a series where v is small, else 1 - v taken from the bits themselves.
    series = v * (1 + v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v * (1 / 5 + v * (1 / 6))))))
    rest = ((bits ^ tl.full([], 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5) * _ULP
    return -tl.log(tl.where(v < 1 / 16, series, -tl.log(rest)))
