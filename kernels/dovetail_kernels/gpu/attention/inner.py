"""The inner loop of attention: a tile of queries against a run of spans.

A query's bits do not depend on its tile. Blocks of keys lie at fixed positions, every sum is a dot
product, and a block that only other queries see multiplies its sums by one and adds zero.
"""

import triton
import triton.language as tl

from dovetail_kernels.gpu.attention.fp8 import load_block
from dovetail_kernels.gpu.attention.paging import PAGE_SIZE, cache_offset, scale_offset
from dovetail_kernels.gpu.attention.softmax import EMPTY_MAX, empty_state, merge_states
from dovetail_kernels.gpu.attention.spans import starts_span

_BLOCK_L = tl.constexpr(8)  # The narrowest product that tensor cores make.


@triton.jit
def _load_pages(
    page_table_ptr: tl.tensor,
    start_n: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """The page of each key in a block, or -1 for a key that is not between `lo` and `hi`."""
    offs_n = tl.arange(0, BLOCK_N)
    mask_n = (start_n - lo + offs_n).to(tl.uint32) < tl.maximum(hi - lo, 0).to(tl.uint32)
    block_table_ptr = page_table_ptr + start_n // PAGE_SIZE
    return tl.load(block_table_ptr + offs_n // PAGE_SIZE, mask=mask_n, other=-1)


@triton.jit
def attend_spans(
    q: tl.tensor,
    q_horizons: tl.tensor,
    q_windows: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    kv_head: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    unmasked_lo: tl.tensor,
    unmasked_hi: tl.tensor,
    long_from: tl.tensor,
    qk_scale: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    MASK_ALL: tl.constexpr,
    SCALE_PITCH: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tuple:
    """The softmax state of `q`, which is `[BLOCK_M, BLOCK_D]`, over the keys from `lo` to `hi`.

    No other slot is loaded: it may be in a freed page, or hold another sequence's infinities.
    A query sees the last `q_windows` keys up to its horizon. Both are `[BLOCK_M, 1]`.
    Every query sees the keys from `unmasked_lo` to `unmasked_hi`, so their scores need no mask.
    The block of `lo` is always run. If the range is empty, no query may see any of that block.
    """
    BLOCK_M: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    offs_n = tl.arange(0, BLOCK_N)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    k_ptrs = k_cache_ptr + offs_d
    v_ptrs = v_cache_ptr + offs_d
    ones = tl.full([BLOCK_N, _BLOCK_L], 1.0, q.dtype)

    # One state is over the finished spans, and the other over the span in progress.
    acc_done, m_done, l_done = empty_state(BLOCK_M, BLOCK_D, _BLOCK_L)
    acc, m_i, l_i = empty_state(BLOCK_M, BLOCK_D, _BLOCK_L)
    # A block needs no mask if it starts in this range. With two comparisons, an FP8 tile spills.
    unmasked_from = tl.maximum(unmasked_lo, 0)
    unmasked_count = tl.maximum(unmasked_hi - BLOCK_N + 1 - unmasked_from, 0).to(tl.uint32)
    first_n = lo // BLOCK_N * BLOCK_N
    # If the loop could run zero times, ptxas would wait for each wgmma before it starts the next.
    end_n = tl.maximum(hi, first_n + 1)
    tl.assume(first_n < end_n)
    pages = _load_pages(page_table_ptr, first_n, lo, hi, BLOCK_N)
    for start_n in tl.range(first_n, end_n, BLOCK_N, num_stages=NUM_STAGES):
        offs_kv = cache_offset(pages, kv_head, offs_n, NUM_KV_HEADS, HEAD_DIM)[:, None]
        mask_n = (pages >= 0)[:, None]
        if scales_ptr is None:
            mask_kv = mask_n & (offs_d < HEAD_DIM)
            k = tl.load(k_ptrs + offs_kv, mask=mask_kv, other=0.0)
            v = tl.load(v_ptrs + offs_kv, mask=mask_kv, other=0.0)
        else:
            offs_scale = scale_offset(pages, kv_head, offs_n, NUM_KV_HEADS, SCALE_PITCH)[:, None]
            k, v = load_block(
                k_cache_ptr,
                v_cache_ptr,
                offs_kv,
                scales_ptr,
                offs_scale,
                mask_n,
                q.dtype,
                HEAD_DIM,
                BLOCK_D,
                PLAIN,
            )
        # Page numbers that are read a block ahead stay in registers, and take no pipeline stage.
        pages = _load_pages(page_table_ptr, start_n + BLOCK_N, lo, hi, BLOCK_N)

        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASK_ALL or (start_n - unmasked_from).to(tl.uint32) >= unmasked_count:
            # As an unsigned number, the distance to a later key is past every window.
            distance = q_horizons - start_n - offs_n[None, :]
            qk = tl.where(distance.to(tl.uint32) < q_windows.to(tl.uint32), qk, float("-inf"))
        m_block = tl.max(qk, 1)[:, None] * qk_scale
        # This branch reads the scores, which keeps it behind their product. Triton then lets the
        # product with the values run on into the next block.
        if starts_span(start_n, long_from):
            acc_done, m_done, l_done = merge_states(acc_done, m_done, l_done, acc, m_i, l_i)
            m_ij = tl.maximum(m_block, EMPTY_MAX)
            alpha = tl.zeros_like(m_ij)  # This empties the state for the new span.
        else:
            m_ij = tl.maximum(m_block, m_i)
            alpha = tl.exp2(m_i - m_ij)

        p = tl.exp2(tl.fma(qk, qk_scale, -m_ij)).to(v.dtype)
        # `tl.sum` would add a row in an order that follows the tile's layout.
        l_i = tl.dot(p, ones, l_i * alpha, input_precision="ieee")
        acc = tl.dot(p, v, acc * alpha, input_precision="ieee")
        m_i = m_ij

    acc, m_i, l_i = merge_states(acc_done, m_done, l_done, acc, m_i, l_i)
    return acc, m_i, tl.max(l_i, 1)[:, None]
