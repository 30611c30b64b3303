"""Writes out each copy of a row with its entry in a LoRA stack, as `lora.add` needs them."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.experts.routing import RoutedRows

_BLOCK_N = 1024


@triton.jit
def _copy_for_adapters_kernel(
    x_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    N: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`entries[m, k] = adapters[m] * NUM_EXPERTS + topk_ids[m, k]`, and `out[m, k] = x[m]`.

    Padding and rows with no adapter get the entry -1, and are not copied.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(adapters_ptr + row)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (offs_n < N) & (slot >= 0)
    x = tl.load(x_ptr + row * N + offs_n, mask=mask)
    for k in range(TOP_K):
        copy = row * TOP_K + k
        expert = tl.load(topk_ids_ptr + copy)
        entry = tl.where((slot < 0) | (expert < 0), -1, slot * NUM_EXPERTS + expert)
        tl.store(entries_ptr + copy, entry, mask=tl.program_id(1) == 0)
        tl.store(out_ptr + copy * N + offs_n, x, mask=mask & (expert >= 0))


def copy_for_adapters(x: Tensor, adapters: Tensor, routed: RoutedRows, out: Tensor) -> Tensor:
    """Returns the int32 entry of each row of `out`."""
    M, N = x.shape
    entries = adapters.new_empty(len(out))
    _copy_for_adapters_kernel[(M, triton.cdiv(N, _BLOCK_N))](
        x,
        adapters,
        routed.topk_ids,
        out,
        entries,
        N=N,
        NUM_EXPERTS=routed.num_experts,
        TOP_K=routed.gate.top_k,
        BLOCK_N=_BLOCK_N,
    )
    return entries
