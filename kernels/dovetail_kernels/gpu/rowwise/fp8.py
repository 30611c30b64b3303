"""Rounds activations to FP8. A scale depends on one group of one row, and so not on the batch."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_N = 1024
_E4M3_MAX = tl.constexpr(448.0)


class Fp8Rows(NamedTuple):
    codes: Tensor  # e4m3 [rows, width]
    scales: Tensor  # fp32 [rows, width / group]

    @classmethod
    def empty_like(cls, x: Tensor, group: int) -> Self:
        rows, width = x.shape
        codes = x.new_empty((rows, width), dtype=torch.float8_e4m3fn)
        return cls(codes, x.new_empty((rows, width // group), dtype=torch.float32))

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]


@triton.jit
def store_fp8(
    x: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row: int,
    start_n: int,
    N: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Store the values of one row from `start_n` on. Each group's largest becomes ±448."""
    GROUPS: tl.constexpr = x.shape[0] // GROUP
    groups = tl.reshape(x.to(tl.float32), [GROUPS, GROUP])
    scales = tl.maximum(tl.max(tl.abs(groups), 1), 1e-30) * (1 / _E4M3_MAX)
    codes = (groups * tl.div_rn(1.0, scales)[:, None]).to(tl.float8e4nv)
    offs_group = start_n // GROUP + tl.arange(0, GROUPS)
    mask = offs_group < N // GROUP
    offs_n = offs_group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    tl.store(codes_ptr + row * N + offs_n, codes, mask=mask[:, None])
    tl.store(scales_ptr + row * (N // GROUP) + offs_group, scales, mask=mask)


@triton.jit
def _quantise_fp8_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    N: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`x ≈ codes * scales`. `x` and `codes` are `[M, N]`, and `scales` is `[M, N / GROUP]`."""
    row = tl.program_id(0).to(tl.int64)
    start_n = tl.program_id(1) * BLOCK_N
    offs_n = start_n + tl.arange(0, BLOCK_N)
    x = tl.load(x_ptr + row * N + offs_n, mask=offs_n < N, other=0.0)
    store_fp8(x, codes_ptr, scales_ptr, row, start_n, N, GROUP)


def quantise_fp8(x: Tensor, group: int) -> Fp8Rows:
    M, N = x.shape
    out = Fp8Rows.empty_like(x, group)
    grid = (M, triton.cdiv(N, _BLOCK_N))
    _quantise_fp8_kernel[grid](x, out.codes, out.scales, N=N, GROUP=group, BLOCK_N=_BLOCK_N)
    return out
