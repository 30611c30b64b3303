"""The fused head, which reduces logits to top-k candidates and a summary as it computes them.

A program walks a strip of the vocabulary, tile by tile, keeping each row's best ranks in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.linear.quantised import constants, load_weights
from dovetail_kernels.gpu.sampling.edits import is_allowed
from dovetail_kernels.gpu.sampling.ranking import NOTHING, clean, rank_of, top_k
from dovetail_kernels.gpu.sampling.summary import merge_parts, summarise_chunk
from dovetail_kernels.interface.sampling import Candidates, Masks, Summary
from dovetail_kernels.quantised import Scheme

_COLUMNS = 128
_STRIPS = 512  # About four for each multiprocessor, so that some load while others select.
_UNUSED = tl.constexpr(2**63 - 1)


@triton.jit(do_not_specialize=["words", "row_count", "k"])
def _head(
    hidden: tl.tensor,
    weight: tl.tensor,
    weight_stride: int,
    bits: tl.tensor,
    words: int,
    mask_of_row: tl.tensor,
    kept_ranks: tl.tensor,
    parts: tl.tensor,
    row_count: int,
    size: int,
    tiles_per_strip: int,
    k: int,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    KEPT: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> None:
    # Row blocks vary fastest, so that those which read the same weights run together.
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    strip = tl.program_id(1)
    present = rows < row_count
    slots = tl.arange(0, KEPT)[None, :]
    # Empty slots differ, so that exactly one is the least. Slots from k on are never the least.
    kept = tl.where(slots < k, NOTHING - slots.to(tl.int64), _UNUSED) + tl.zeros(
        [ROWS, 1], tl.int64
    )
    tiles = tl.cdiv(size, COLUMNS)
    for tile in range(strip * tiles_per_strip, tl.minimum((strip + 1) * tiles_per_strip, tiles)):
        tokens = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        logits = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, DEPTH, STEP):
            across = first + tl.arange(0, STEP)[None, :]
            x = tl.load(
                hidden + rows[:, None] * DEPTH + across, present[:, None] & (across < DEPTH), 0.0
            )
            if BITS == 0:
                down = first + tl.arange(0, STEP)[:, None]
                places = tokens.to(tl.int64) * weight_stride + down
                w = tl.load(weight + places, (tokens < size) & (down < DEPTH), 0.0)
            else:
                ids = (tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
                starts = weight + ids * weight_stride
                w = load_weights(
                    starts, ids < size, first, DEPTH, STEP, BITS, GROUP, BLOCK, CODE, SCALE_BYTES
                )
                w = tl.trans(w.to(x.dtype))
            logits = tl.dot(x, w, logits, input_precision="ieee")
        inside = present[:, None] & (tokens < size)
        logits = tl.where(inside, clean(logits), float("-inf"))

        peak, mass, moment = summarise_chunk(logits, 1)
        part = parts + (rows * tiles + tile) * 3
        tl.store(part, peak, present)
        tl.store(part + 1, mass, present)
        tl.store(part + 2, moment, present)

        if words > 0:
            mask = tl.load(mask_of_row + rows, present, -1).to(tl.int64)[:, None]
            allowed = is_allowed(bits + mask * words, tokens, inside & (mask >= 0))
            logits = tl.where(allowed, logits, float("-inf"))
        ranks = rank_of(logits, tokens)
        best = tl.max(ranks, 1)
        least = tl.min(kept, 1)
        while tl.max((best > tl.maximum(least, NOTHING)).to(tl.int32)) > 0:
            enters = (kept == least[:, None]) & (best > tl.maximum(least, NOTHING))[:, None]
            kept = tl.where(enters, best[:, None], kept)
            ranks = tl.where(ranks == best[:, None], NOTHING, ranks)
            best = tl.max(ranks, 1)
            least = tl.min(kept, 1)

    target = kept_ranks + (rows[:, None] * tl.num_programs(1) + strip) * KEPT + slots
    tl.store(target, tl.where(slots < k, kept, NOTHING), present[:, None])


def head_topk(
    hidden: Tensor, matrix: Tensor, scheme: Scheme | None, size: int, k: int, masks: Masks | None
) -> tuple[Candidates, Summary]:
    rows, depth = hidden.shape
    row_block = 16 if rows <= 16 or hidden.itemsize > 2 else 32
    kept = 1 if k == 1 else 32 if k <= 32 else 64
    tiles = triton.cdiv(size, _COLUMNS)
    # A strip is several times as wide as what it keeps, or the selection would save nothing.
    tiles_per_strip = max(triton.cdiv(tiles, _STRIPS), kept // 8)
    strips = triton.cdiv(tiles, tiles_per_strip)
    ranks = hidden.new_empty((rows, strips * kept), dtype=torch.int64)
    parts = hidden.new_empty((rows, tiles, 3), dtype=torch.float32)
    unread = ranks.view(torch.int32)
    mask_arguments = (
        (masks.bits, masks.bits.shape[1], masks.of_row) if masks else (unread, 0, unread)
    )
    _head[(triton.cdiv(rows, row_block), strips)](
        *(hidden, matrix, matrix.stride(0), *mask_arguments, ranks, parts),
        *(rows, size, tiles_per_strip, k),
        DEPTH=depth,
        ROWS=row_block,
        COLUMNS=_COLUMNS,
        STEP=64 if hidden.itemsize == 2 else min(scheme.group, 32) if scheme else 32,
        KEPT=kept,
        **constants(scheme),
        num_warps=8 if scheme or row_block * hidden.itemsize > 32 else 4,  # Four would spill.
        maxnreg=255,  # Left to itself, ptxas may stop at 128 and spill.
        num_stages=4,
    )
    return top_k(ranks, k), merge_parts(parts)
