"""The float matmul for many rows, on Hopper and later: a persistent kernel that loads by TMA.

It makes the steps along K that `matmul_tile` makes, and so gives its bits. The copy engine does
the addressing and the edges, and a program fetches its next tile while it stores the last.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dovetail_kernels.gpu.chip import Chip
from dovetail_kernels.gpu.linear.tile import GROUP_ROWS, add_bias, tile_position
from dovetail_kernels.gpu.linear.weight import TritonWeight
from dovetail_kernels.gpu.rowwise.gating import apply_gating
from dovetail_kernels.gpu.tuning.tiles import Tile
from dovetail_kernels.interface.rowwise import Gating


@triton.jit(do_not_specialize=["M"])
def _matmul_tma_kernel(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_om: int,
    M: int,
    N: int,
    K: tl.constexpr,
    GATING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """`out = x @ w.T + bias`, or its gated activation.

    `x` is `[M, K]` and `out` is `[M, N]`. `w` is `[1, N, K]`, or `[2, N, K]` with a `GATING`.
    """
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    COLUMNS: tl.constexpr = BLOCK_N if GATING is None else BLOCK_N // 2
    num_pid_n = tl.cdiv(N, COLUMNS)
    num_tiles = tl.cdiv(M, BLOCK_M) * num_pid_n
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        pid_m, pid_n = tile_position(tile, M, num_pid_n, BLOCK_M, GROUP_M)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(0, K, BLOCK_K):
            x = x_desc.load([pid_m * BLOCK_M, k])
            w = tl.reshape(w_desc.load([0, pid_n * COLUMNS, k]), [BLOCK_N, BLOCK_K])
            acc = tl.dot(x, w.T, acc)

        if bias_ptr is not None:
            offs = tl.arange(0, BLOCK_N)
            rows_n = tl.minimum(pid_n * COLUMNS + offs % COLUMNS, N - 1) + offs // COLUMNS * N
            acc = add_bias(acc, bias_ptr + rows_n[None, :])
        out = acc.to(dtype)
        if GATING is not None:
            gate, up = tl.split(tl.permute(tl.reshape(out, [BLOCK_M, 2, COLUMNS]), (0, 2, 1)))
            out = apply_gating(gate, up, GATING).to(dtype)
        offs_m = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        offs_n = pid_n * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(out_ptr + offs_m * stride_om + offs_n, out, mask=(offs_m < M) & (offs_n < N))


def matmul(
    x: Tensor, weight: TritonWeight, out: Tensor, tile: Tile, chip: Chip, gating: Gating | None
) -> None:
    M, N = out.shape
    K = weight.in_features
    halves = 2 if gating else 1
    w_block = [halves, tile.block_n // halves, tile.block_k]
    num_tiles = triton.cdiv(M, tile.block_m) * triton.cdiv(weight.out_features, tile.block_n)
    _matmul_tma_kernel[(min(num_tiles, chip.multiprocessors),)](
        TensorDescriptor(x, [M, K], [K, 1], [tile.block_m, tile.block_k]),
        TensorDescriptor(weight.data, [halves, N, K], [N * K, K, 1], w_block),
        weight.bias,
        out,
        out.stride(0),
        M,
        N,
        K=K,
        GATING=gating,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        GROUP_M=GROUP_ROWS // tile.block_m,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        enable_fp_fusion=False,
    )
