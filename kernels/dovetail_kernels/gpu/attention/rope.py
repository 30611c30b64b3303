"""The per-head norms and the rotary embedding, in the kernel that fills the KV pages."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.attention.fp8 import encode, scales_for
from dovetail_kernels.gpu.attention.paging import PAGE_SIZE, TritonCache, cache_offset, scale_offset
from dovetail_kernels.interface.attention import PagedBatch, Rotary

_NUM_WARPS = 2
_BLOCK_VALUES = 1024  # Each thread then has 16 bytes of each half of a head.


@triton.jit
def _norm_and_rope(
    src_ptr: tl.tensor,
    dst_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    page_entry_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    given_scales_ptr: tl.tensor,
    position: tl.tensor,
    rope_position: tl.tensor,
    start_h: tl.tensor,
    eps: float,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    SCALE_PITCH: tl.constexpr,
    SCALE_COLUMN: tl.constexpr,
) -> None:
    """`dst = rope(rms_norm(src))` for some heads. Either step is left out if its pointer is None.

    `src` is `[NUM_HEADS, HEAD_DIM]`. So is `dst`, unless it is a cache, of which `page_entry` names
    a page. Only the first `ROTARY_PAIRS` pairs rotate. The values after theirs are paired up too,
    at angle zero. `cos_sin` is `[positions, 2, ROTARY_PAIRS]`, and is read at `rope_position`.

    An FP8 cache has `scales`, in which keys have the column 0 and values the column 1.
    """
    offs_h = (start_h + tl.arange(0, BLOCK_H))[:, None]
    # Each head loads its own angles and weights, or they would go through shared memory.
    offs_pair = tl.broadcast_to(tl.arange(0, BLOCK_PAIRS)[None, :], [BLOCK_H, BLOCK_PAIRS])
    mask_pair = offs_pair < HEAD_DIM // 2
    mask = (offs_h < NUM_HEADS) & mask_pair
    rotates = offs_pair < ROTARY_PAIRS
    offs_1 = offs_pair
    offs_2 = offs_pair + HEAD_DIM // 2
    if 2 * ROTARY_PAIRS < HEAD_DIM:
        offs_1 = tl.where(rotates, offs_pair, offs_pair + ROTARY_PAIRS)
        offs_2 = tl.where(rotates, offs_pair + ROTARY_PAIRS, offs_2)

    # No load waits for a branch or a sum, so a lone row's loads overlap. Padding stores nothing.
    x1 = tl.load(src_ptr + offs_h * HEAD_DIM + offs_1, mask=mask, other=0.0).to(tl.float32)
    x2 = tl.load(src_ptr + offs_h * HEAD_DIM + offs_2, mask=mask, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        weight_1 = tl.load(norm_ptr + offs_1, mask=mask_pair, other=0.0)
        weight_2 = tl.load(norm_ptr + offs_2, mask=mask_pair, other=0.0)
    if cos_sin_ptr is not None:
        cos_ptrs = cos_sin_ptr + rope_position * (2 * ROTARY_PAIRS) + offs_pair
        cos = tl.load(cos_ptrs, mask=rotates, other=1.0)
        sin = tl.load(cos_ptrs + ROTARY_PAIRS, mask=rotates, other=0.0)
    if page_entry_ptr is not None:
        page = tl.load(page_entry_ptr, mask=position >= 0, other=0)
        dst_ptrs = dst_ptr + cache_offset(page, offs_h, position, NUM_HEADS, HEAD_DIM)
    else:
        dst_ptrs = dst_ptr + offs_h * HEAD_DIM

    if norm_ptr is not None:
        rstd = 1.0 / tl.sqrt(tl.sum(x1 * x1 + x2 * x2, 1) / HEAD_DIM + eps)
        x1 = x1 * rstd[:, None] * weight_1
        x2 = x2 * rstd[:, None] * weight_2
    if cos_sin_ptr is not None:
        o1 = x1 * cos - x2 * sin
        o2 = x2 * cos + x1 * sin
    else:
        o1 = x1
        o2 = x2
    if page_entry_ptr is None:
        # Queries are rewritten in place, and several threads may hold copies of one value.
        tl.debug_barrier()
    mask &= position >= 0
    if scales_ptr is not None:
        scales = scales_for(o1, o2, given_scales_ptr, offs_h, NUM_HEADS)
        offs_scale = scale_offset(page, offs_h, position, NUM_HEADS, SCALE_PITCH).to(tl.int64)
        mask_h = (offs_h < NUM_HEADS) & (position >= 0)
        tl.store(scales_ptr + 2 * offs_scale + SCALE_COLUMN, scales, mask=mask_h)
        o1 = encode(o1, scales)
        o2 = encode(o2, scales)
    tl.store(dst_ptrs + offs_1, o1.to(dst_ptr.dtype.element_ty), mask=mask)
    tl.store(dst_ptrs + offs_2, o2.to(dst_ptr.dtype.element_ty), mask=mask)


@triton.jit(
    do_not_specialize_on_alignment=[
        "positions_ptr",
        "rope_positions_ptr",
        "first_page_ptr",
        "pages_ptr",
    ]
)
def _rope_and_cache_kernel(
    qkv_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    v_norm_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rope_positions_ptr: tl.tensor,
    first_page_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    k_scales_ptr: tl.tensor,
    v_scales_ptr: tl.tensor,
    eps: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    SCALE_PITCH: tl.constexpr,
) -> None:
    """`q = rope(norm(q))` in place, and `rope(norm(k))` and `norm(v)` into their page.

    `qkv` is `[rows, NUM_HEADS + 2 * NUM_KV_HEADS, HEAD_DIM]`. A program takes a block of one row's
    heads. The blocks of queries come first, then those of keys, and then those of values.
    """
    Q_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    KV_BLOCKS: tl.constexpr = (NUM_KV_HEADS + BLOCK_H - 1) // BLOCK_H
    row = tl.program_id(0)
    block = tl.program_id(1)
    position = tl.load(positions_ptr + row)
    rope_position = tl.where(position >= 0, tl.load(rope_positions_ptr + row), 0)
    page_entry_ptr = pages_ptr + tl.load(first_page_ptr + row) + position // PAGE_SIZE
    q_ptr = qkv_ptr + row.to(tl.int64) * ((NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM)
    if block < Q_BLOCKS:
        _norm_and_rope(
            src_ptr=q_ptr,
            dst_ptr=q_ptr,
            norm_ptr=q_norm_ptr,
            cos_sin_ptr=cos_sin_ptr,
            page_entry_ptr=None,
            scales_ptr=None,
            given_scales_ptr=None,
            position=position,
            rope_position=rope_position,
            start_h=block * BLOCK_H,
            eps=eps,
            NUM_HEADS=NUM_HEADS,
            HEAD_DIM=HEAD_DIM,
            ROTARY_PAIRS=ROTARY_PAIRS,
            BLOCK_H=BLOCK_H,
            BLOCK_PAIRS=BLOCK_PAIRS,
            SCALE_PITCH=None,
            SCALE_COLUMN=None,
        )
    elif block < Q_BLOCKS + KV_BLOCKS:
        _norm_and_rope(
            src_ptr=q_ptr + NUM_HEADS * HEAD_DIM,
            dst_ptr=k_cache_ptr,
            norm_ptr=k_norm_ptr,
            cos_sin_ptr=cos_sin_ptr,
            page_entry_ptr=page_entry_ptr,
            scales_ptr=scales_ptr,
            given_scales_ptr=k_scales_ptr,
            position=position,
            rope_position=rope_position,
            start_h=(block - Q_BLOCKS) * BLOCK_H,
            eps=eps,
            NUM_HEADS=NUM_KV_HEADS,
            HEAD_DIM=HEAD_DIM,
            ROTARY_PAIRS=ROTARY_PAIRS,
            BLOCK_H=BLOCK_H,
            BLOCK_PAIRS=BLOCK_PAIRS,
            SCALE_PITCH=SCALE_PITCH,
            SCALE_COLUMN=0,
        )
    else:
        _norm_and_rope(
            src_ptr=q_ptr + (NUM_HEADS + NUM_KV_HEADS) * HEAD_DIM,
            dst_ptr=v_cache_ptr,
            norm_ptr=v_norm_ptr,
            cos_sin_ptr=None,
            page_entry_ptr=page_entry_ptr,
            scales_ptr=scales_ptr,
            given_scales_ptr=v_scales_ptr,
            position=position,
            rope_position=rope_position,
            start_h=(block - Q_BLOCKS - KV_BLOCKS) * BLOCK_H,
            eps=eps,
            NUM_HEADS=NUM_KV_HEADS,
            HEAD_DIM=HEAD_DIM,
            ROTARY_PAIRS=HEAD_DIM // 2,
            BLOCK_H=BLOCK_H,
            BLOCK_PAIRS=BLOCK_PAIRS,
            SCALE_PITCH=SCALE_PITCH,
            SCALE_COLUMN=1,
        )


def rope_and_cache(qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: TritonCache) -> None:
    heads = cache.heads
    block_pairs = triton.next_power_of_2(heads.dim // 2)
    block_h = _BLOCK_VALUES // (2 * block_pairs)
    blocks = triton.cdiv(heads.query, block_h)
    if not rotary.queries_only:
        blocks += 2 * triton.cdiv(heads.kv, block_h)
    _rope_and_cache_kernel[(qkv.shape[0], blocks)](
        qkv,
        rotary.table,
        rotary.query_norm.weight if rotary.query_norm else None,
        rotary.key_norm.weight if rotary.key_norm else None,
        rotary.value_norm.weight if rotary.value_norm else None,
        batch.positions,
        batch.positions if batch.rope_positions is None else batch.rope_positions,
        batch.first_page,
        batch.pages,
        cache.keys,
        cache.values,
        cache.scales,
        rotary.key_scales,
        rotary.value_scales,
        eps=rotary.query_norm.eps if rotary.query_norm else 0.0,
        NUM_HEADS=heads.query,
        NUM_KV_HEADS=heads.kv,
        HEAD_DIM=heads.dim,
        ROTARY_PAIRS=(rotary.dim or heads.dim) // 2,
        BLOCK_H=block_h,
        BLOCK_PAIRS=block_pairs,
        SCALE_PITCH=cache.scale_pitch,
        num_warps=_NUM_WARPS,
    )
