"""LoRA adapters. A program takes a block of rows and one adapter, and leaves if no row has it.

The rows of other adapters are masked, and K is always split in the same places, so a row's bits do
not depend on its batch. The grid depends only on the row count, as a CUDA graph needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from dovetail_kernels import shapes
from dovetail_kernels.interface.lora import LoraPair, LoraShape, LoraStack

_BLOCK_M = 16
_BLOCK_N = 64
_BLOCK_K = 32
_SPLIT_K = 8
_MAX_REGISTERS = 128  # Left to itself, ptxas aims at 56 for the experts' shapes, and spills.


@triton.jit
def _select_rows(
    slots_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    M: int,
    NUM_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """This program's rows, which of them have its adapter, and its entry and rank in the stack.

    Axis 0 of the grid is a block of rows and one of its adapters, and axis 1 is a slice, which is
    one of the fused projections. The rank is 0 if no row has the adapter.
    """
    MOST_ADAPTERS: tl.constexpr = min(NUM_SLOTS, BLOCK_M)
    pid_m = tl.program_id(0) // MOST_ADAPTERS
    index = tl.program_id(0) % MOST_ADAPTERS
    in_block = tl.arange(0, BLOCK_M)
    offs_m = (pid_m * BLOCK_M + in_block).to(tl.int64)
    slots = tl.load(slots_ptr + offs_m, mask=offs_m < M, other=-1)
    if NUM_SLOTS <= BLOCK_M:
        slot = index
        mask_m = slots == slot
    else:
        # Experts have far more slots than a block has rows. Each goes with its first row.
        slot = tl.max(tl.where(in_block == index, slots, 0))
        is_first = tl.min(tl.where(slots == slot, in_block, BLOCK_M)) == index
        mask_m = (slots == slot) & is_first
    entry = slot * tl.num_programs(1) + tl.program_id(1)
    rank = tl.load(ranks_ptr + entry) * tl.max(mask_m.to(tl.int32))
    return offs_m, mask_m, entry.to(tl.int64), rank


@triton.jit(do_not_specialize=["M"])
def _lora_shrink_kernel(
    x_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    a_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    M: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """`partials[m, slice, pid_k] = x[m] @ a[slots[m], slice].T`, over one split of K.

    `a` is `[NUM_SLOTS, slices, MAX_RANK, K]`, and `partials` is `[M, slices, SPLIT_K, BLOCK_R]`.
    """
    offs_m, mask_m, entry, rank = _select_rows(slots_ptr, ranks_ptr, M, NUM_SLOTS, BLOCK_M)
    if rank == 0:
        return
    offs_r = tl.arange(0, BLOCK_R)[None, :]
    pid_k = tl.program_id(2)
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for start_k in range(pid_k * BLOCK_K, K, SPLIT_K * BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)
        x_ptrs = x_ptr + offs_m[:, None] * K + offs_k
        x = tl.load(x_ptrs, mask=mask_m[:, None] & (offs_k < K), other=0.0)
        offs_a = (entry * MAX_RANK + offs_r) * K + offs_k[:, None]
        a = tl.load(a_ptr + offs_a, mask=(offs_r < rank) & (offs_k[:, None] < K), other=0.0)
        acc = tl.dot(x, a, acc, input_precision="ieee")
    slice_id = tl.program_id(1)
    num_slices = tl.num_programs(1)
    offs_partial = (offs_m * num_slices + slice_id) * SPLIT_K + pid_k
    partial_ptrs = partials_ptr + offs_partial[:, None] * BLOCK_R + offs_r
    tl.store(partial_ptrs, acc, mask=mask_m[:, None] & (offs_r < rank))


@triton.jit(do_not_specialize=["M"])
def _lora_expand_kernel(
    partials_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    N: tl.constexpr,
    STRIDE_OM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """`out[m] += scale * partials[m, slice].sum(0) @ b[slots[m]].T`, in each slice's columns.

    `b` is `[NUM_SLOTS, N, MAX_RANK]`. A slice's columns start at `bounds[slice]`.
    """
    offs_m, mask_m, entry, rank = _select_rows(slots_ptr, ranks_ptr, M, NUM_SLOTS, BLOCK_M)
    slice_id = tl.program_id(1)
    num_slices = tl.num_programs(1)
    start_n = tl.load(bounds_ptr + slice_id) + tl.program_id(2) * BLOCK_N
    end_n = tl.load(bounds_ptr + slice_id + 1)
    if (rank == 0) | (start_n >= end_n):
        return
    offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
    partial_ptrs = partials_ptr + (offs_m * num_slices + slice_id)[:, None] * (SPLIT_K * BLOCK_R)
    slot = entry // num_slices
    b_ptrs = b_ptr + (slot * N + offs_n) * MAX_RANK

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start_r in range(0, rank, 16):
        offs_r = start_r + tl.arange(0, 16)
        mask_xa = mask_m[:, None] & (offs_r < rank)
        xa = tl.zeros([BLOCK_M, 16], tl.float32)
        for split in tl.static_range(SPLIT_K):
            xa += tl.load(partial_ptrs + split * BLOCK_R + offs_r, mask=mask_xa, other=0.0)
        mask_b = (offs_r[:, None] < rank) & (offs_n < end_n)
        b = tl.load(b_ptrs + offs_r[:, None], mask=mask_b, other=0.0)
        acc = tl.dot(xa.to(b.dtype), b, acc, input_precision="ieee")

    out_ptrs = out_ptr + offs_m[:, None] * STRIDE_OM + offs_n
    mask = mask_m[:, None] & (offs_n < end_n)
    out = tl.load(out_ptrs, mask=mask, other=0.0).to(tl.float32)
    out = tl.fma(acc, tl.load(scales_ptr + entry), out)
    tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), mask=mask)


class TritonLora:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def new_stack(self, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
        down_shape = (shape.slots, len(shape.widths), shape.max_rank, shape.in_features)
        up_shape = (shape.slots, sum(shape.widths), shape.max_rank)
        down = torch.empty(down_shape, dtype=dtype, device=self._device)
        up = torch.empty(up_shape, dtype=dtype, device=self._device)
        return LoraStack.of(shape, down, up)

    def fill(self, stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
        """Each copy is converted and padded on the host, so the device allocates nothing."""
        shapes.lora_pairs(stack, pairs)
        stack.describe(slot, pairs)
        ups = stack.up[slot].split(stack.shape.widths)
        for pair, down, up in zip(pairs, stack.down[slot], ups, strict=True):
            if pair:
                down[: pair.rank].copy_(pair.down.to(down.dtype))
                unused_ranks = up.shape[1] - pair.rank
                up.copy_(functional.pad(pair.up.to(up.dtype), (0, unused_ranks)))

    def add(self, x: Tensor, stack: LoraStack, slots: Tensor, totals: Tensor) -> None:
        shapes.lora(x, stack, slots, totals)
        M, K = x.shape
        shape = stack.shape
        num_slices = len(shape.widths)
        block_r = max(16, triton.next_power_of_2(shape.max_rank))
        num_pid_m = triton.cdiv(M, _BLOCK_M) * min(shape.slots, _BLOCK_M)
        num_pid_n = triton.cdiv(max(shape.widths), _BLOCK_N)
        partials = x.new_empty((M, num_slices, _SPLIT_K, block_r), dtype=torch.float32)
        _lora_shrink_kernel[(num_pid_m, num_slices, _SPLIT_K)](
            x,
            slots,
            stack.ranks,
            stack.down,
            partials,
            M,
            K=K,
            BLOCK_K=_BLOCK_K,
            NUM_SLOTS=shape.slots,
            MAX_RANK=shape.max_rank,
            BLOCK_R=block_r,
            BLOCK_M=_BLOCK_M,
            SPLIT_K=_SPLIT_K,
            enable_fp_fusion=False,
        )
        _lora_expand_kernel[(num_pid_m, num_slices, num_pid_n)](
            partials,
            slots,
            stack.ranks,
            stack.scales,
            stack.bounds,
            stack.up,
            totals,
            M,
            N=totals.shape[1],
            STRIDE_OM=totals.stride(0),
            BLOCK_N=_BLOCK_N,
            NUM_SLOTS=shape.slots,
            MAX_RANK=shape.max_rank,
            BLOCK_R=block_r,
            BLOCK_M=_BLOCK_M,
            SPLIT_K=_SPLIT_K,
            maxnreg=_MAX_REGISTERS,
            enable_fp_fusion=False,
        )
