"""Where a tile's softmax state goes: to the output, or to a part that is merged with the others.

From its first slot on, a split tile has `[NUM_KV_HEADS, queries, parts, HEAD_DIM]` in
`partial_acc`, and the same with pairs of `m_i` and `l_i` in `partial_ml`. These functions read the
item again, so that its columns take no registers in the inner loop. `offs_m` is `[BLOCK_M, 1]`.
"""

import triton
import triton.language as tl

from dovetail_kernels.gpu.attention.softmax import EMPTY_MAX, empty_state, merge_states, normalise
from dovetail_kernels.gpu.attention.work_list import FIRST_SLOT, NUM_PARTS, NUM_TOKENS, ROW


@triton.jit
def query_offsets(
    offs_m: tl.tensor, GROUP_SIZE: tl.constexpr, ROW_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Where a tile's queries start, in rows of `ROW_HEADS` heads. Each is a head of a token."""
    return (offs_m // GROUP_SIZE * ROW_HEADS + offs_m % GROUP_SIZE) * HEAD_DIM


@triton.jit
def store_output(
    acc: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    has_sinks: tl.tensor,
    item_ptr: tl.tensor,
    kv_head: tl.tensor,
    offs_m: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    NUM_HEADS: tl.constexpr = GROUP_SIZE * NUM_KV_HEADS
    row = tl.load(item_ptr + ROW).to(tl.int64)
    num_queries = tl.load(item_ptr + NUM_TOKENS) * GROUP_SIZE
    first_head = kv_head * GROUP_SIZE
    sinks_ptrs = sinks_ptr + first_head + offs_m % GROUP_SIZE
    sinks = tl.load(sinks_ptrs, mask=has_sinks != 0, other=float("-inf"))
    out = normalise(acc, m_i, l_i, sinks).to(out_ptr.dtype.element_ty)
    offs_d = tl.arange(0, acc.shape[1])[None, :]
    out_ptr += (row * NUM_HEADS + first_head) * HEAD_DIM
    offs_out = query_offsets(offs_m, GROUP_SIZE, NUM_HEADS, HEAD_DIM) + offs_d
    tl.store(out_ptr + offs_out, out, mask=(offs_m < num_queries) & (offs_d < HEAD_DIM))


@triton.jit
def _first_parts(
    item_ptr: tl.tensor,
    kv_head: tl.tensor,
    offs_m: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tuple:
    """The number of each query's first part in scratch memory, and whether the query exists."""
    num_queries = tl.load(item_ptr + NUM_TOKENS) * GROUP_SIZE
    first_of_tile = tl.load(item_ptr + FIRST_SLOT) * (GROUP_SIZE * NUM_KV_HEADS)
    offs_part = first_of_tile + (kv_head * num_queries + offs_m) * tl.load(item_ptr + NUM_PARTS)
    return offs_part, offs_m < num_queries


@triton.jit
def store_part(
    acc: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    partial_acc_ptr: tl.tensor,
    partial_ml_ptr: tl.tensor,
    part: tl.tensor,
    item_ptr: tl.tensor,
    kv_head: tl.tensor,
    offs_m: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    offs_part, mask_m = _first_parts(item_ptr, kv_head, offs_m, NUM_KV_HEADS, GROUP_SIZE)
    offs_part += part
    offs_d = tl.arange(0, acc.shape[1])[None, :]
    acc_ptrs = partial_acc_ptr + offs_part * HEAD_DIM + offs_d
    tl.store(acc_ptrs, acc, mask=mask_m & (offs_d < HEAD_DIM))
    tl.store(partial_ml_ptr + 2 * offs_part, m_i, mask=mask_m)
    tl.store(partial_ml_ptr + 2 * offs_part + 1, l_i, mask=mask_m)


@triton.jit
def merge_parts(
    partial_acc_ptr: tl.tensor,
    partial_ml_ptr: tl.tensor,
    item_ptr: tl.tensor,
    kv_head: tl.tensor,
    offs_m: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """The state of some of a tile's queries over all of its parts, from the first to the last."""
    num_parts = tl.load(item_ptr + NUM_PARTS)
    offs_part, mask_m = _first_parts(item_ptr, kv_head, offs_m, NUM_KV_HEADS, GROUP_SIZE)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    acc_ptrs = partial_acc_ptr + offs_part * HEAD_DIM + offs_d
    ml_ptrs = partial_ml_ptr + 2 * offs_part
    parts_left = tl.where(mask_m, num_parts, 0)
    acc, m_i, l_i = empty_state(offs_m.shape[0], BLOCK_D, 1)
    for _ in tl.range(0, num_parts, UNROLL, num_stages=1):
        # The loop is unrolled so that the loads, which do not wait for the merges, can overlap.
        for j in tl.static_range(UNROLL):
            mask = j < parts_left
            mask_acc = mask & (offs_d < HEAD_DIM)
            acc_j = tl.load(acc_ptrs + j * HEAD_DIM, mask=mask_acc, other=0.0, cache_modifier=".cg")
            m_j = tl.load(ml_ptrs + 2 * j, mask=mask, other=EMPTY_MAX, cache_modifier=".cg")
            l_j = tl.load(ml_ptrs + 2 * j + 1, mask=mask, other=0.0, cache_modifier=".cg")
            acc, m_i, l_i = merge_states(acc, m_i, l_i, acc_j, m_j, l_j)
        acc_ptrs += UNROLL * HEAD_DIM
        ml_ptrs += UNROLL * 2
        parts_left -= UNROLL
    return acc, m_i, l_i
