"""The grouped matmul: rows that are sorted by expert, each times its expert's matrix.

The grid has the most tiles that any routing of the rows can need, so a graph serves every routing.
A program finds its expert from the counts on the device, and those left over return at once.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.linear.dispatch import INVARIANT_CONFIG, SMALL_CONFIG, WarmupTracker
from dovetail_kernels.gpu.linear.matmul import MatmulConfig, matmul_tile
from dovetail_kernels.gpu.linear.quantised import scheme_constexprs
from dovetail_kernels.gpu.linear.weight import TritonWeight

_CONFIGS = {8: SMALL_CONFIG, math.inf: INVARIANT_CONFIG}
"""Each is under the most rows that an average expert has when it is chosen."""


@triton.jit
def _grouped_matmul_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    stride_wn: int,
    bias_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_om: int,
    N: int,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> None:
    """`out[m] = x[m] @ w[e].T + bias[e]`, for `starts[e] <= m < starts[e + 1]`.

    `x` is `[M, K]`, `w` is `[NUM_EXPERTS, N, K]` and `out` is `[M, N]`.
    """
    # Blocks of N vary fastest, so that one expert's tiles run together and share its weights in L2.
    num_pid_n = tl.cdiv(N, BLOCK_N)
    pid_m = tl.program_id(0) // num_pid_n
    pid_n = tl.program_id(0) % num_pid_n

    offs_e = tl.arange(0, BLOCK_E)
    mask_e = offs_e < NUM_EXPERTS
    ends = tl.load(starts_ptr + offs_e + 1, mask=mask_e, other=0)
    starts = tl.load(starts_ptr + offs_e, mask=mask_e, other=0)
    blocks_per_expert = tl.cdiv(ends - starts, BLOCK_M)
    is_earlier = tl.cumsum(blocks_per_expert, 0) <= pid_m
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= NUM_EXPERTS:
        return

    expert_start = tl.load(starts_ptr + expert)
    earlier_blocks = tl.sum(tl.where(is_earlier, blocks_per_expert, 0))
    start_m = expert_start + (pid_m - earlier_blocks) * BLOCK_M
    offs_m = (start_m + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    offs_n = (pid_n * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    mask_m = offs_m < tl.load(starts_ptr + expert + 1)
    mask_n = offs_n < N
    x_ptrs = x_ptr + offs_m * K
    w_ptrs = w_ptr + (expert * N + offs_n) * stride_wn
    acc = matmul_tile(
        x_ptrs,
        mask_m,
        w_ptrs,
        mask_n,
        lo=0,
        hi=K,
        K=K,
        BLOCK_K=BLOCK_K,
        BITS=BITS,
        GROUP_SIZE=GROUP_SIZE,
        SUPER_BLOCK=SUPER_BLOCK,
        CODE_TYPE=CODE_TYPE,
        SCALE_BYTES=SCALE_BYTES,
    )
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + expert * N + offs_n, mask=mask_n, other=0.0).to(tl.float32)
    out_ptrs = out_ptr + offs_m * stride_om + offs_n
    tl.store(out_ptrs, acc.to(out_ptr.dtype.element_ty), mask=mask_m & mask_n)


def grouped_matmul(
    x: Tensor, stack: TritonWeight, starts: Tensor, out: Tensor, config: MatmulConfig
) -> None:
    M, N = out.shape
    num_experts = stack.data.shape[0]
    max_active_experts = min(M, num_experts)
    num_pid_m = max_active_experts + (M - max_active_experts) // config.block_m
    num_pid_n = triton.cdiv(N, config.block_n)
    _grouped_matmul_kernel[(num_pid_m * num_pid_n,)](
        x,
        stack.data,
        stack.data.stride(1),
        stack.bias,
        starts,
        out,
        out.stride(0),
        N,
        NUM_EXPERTS=num_experts,
        BLOCK_E=triton.next_power_of_2(num_experts),
        K=stack.in_features,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k_bytes // x.itemsize,
        **scheme_constexprs(stack.scheme),
        num_warps=config.num_warps,
        num_stages=3 if stack.scheme else 4,
    )


class GroupedDispatch:
    def __init__(self, batch_invariant: bool) -> None:
        self._configs = {math.inf: INVARIANT_CONFIG} if batch_invariant else _CONFIGS
        self._warmup = WarmupTracker()

    def matmul(self, x: Tensor, stack: TritonWeight, starts: Tensor, out: Tensor) -> None:
        if len(self._configs) > 1 and self._warmup.is_new(x, stack, out):
            for config in self._configs.values():
                grouped_matmul(x, stack, starts, out, config)
        mean_m = x.shape[0] / stack.data.shape[0]
        config = next(config for max_m, config in self._configs.items() if mean_m <= max_m)
        grouped_matmul(x, stack, starts, out, config)
