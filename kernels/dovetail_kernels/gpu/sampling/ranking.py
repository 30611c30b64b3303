"""Top-k without a sort of the row. Tokens are compared by the ranks of `dovetail_kernels.draw`.

A rank is one int64 that packs a logit above its token's inverted id, so a larger rank is better.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import draw
from dovetail_kernels.interface.sampling import Candidates

MAX_K = tl.constexpr(draw.MAX_CANDIDATES)
FLOAT_MAX = tl.constexpr(draw.FLOAT_MAX)
NOTHING = tl.constexpr(draw.NOTHING)
BLOCKS_PER_CHUNK = tl.constexpr(8)


class RowBlocks(NamedTuple):
    """A row is cut into blocks, few enough that one program can hold the best rank of each.

    A chunk is `BLOCKS_PER_CHUNK` blocks, and one program's share of a pass. Both depend on the
    row's size alone, so the order of a sum does not depend on the batch.
    """

    block_v: int
    num_chunks: int
    padded_chunks: int
    """The next power of 2."""


@functools.cache
def row_blocks(vocab_size: int) -> RowBlocks:
    block_v = max(128, triton.next_power_of_2(triton.cdiv(vocab_size, 4096)))
    num_chunks = triton.cdiv(vocab_size, block_v * BLOCKS_PER_CHUNK.value)
    return RowBlocks(block_v, num_chunks, triton.next_power_of_2(num_chunks))


@triton.jit
def sanitise(logits: tl.tensor) -> tl.tensor:
    """Replace NaN by -inf, +inf by the largest float, and -0 by 0."""
    logits = tl.where(logits > float("-inf"), tl.minimum(logits, FLOAT_MAX), float("-inf"))
    return tl.where(logits == 0.0, 0.0, logits)


@triton.jit
def rank_of(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = logit.to(tl.int32, bitcast=True)
    monotonic = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (monotonic.to(tl.int64) << 32) | (token.to(tl.int64) ^ 0xFFFFFFFF)


@triton.jit
def logit_of(rank: tl.tensor) -> tl.tensor:
    monotonic = (rank >> 32).to(tl.int32)
    bits = monotonic ^ ((monotonic >> 31) & 0x7FFFFFFF)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def token_of(rank: tl.tensor) -> tl.tensor:
    """The token, or -1 if it cannot be drawn."""
    return tl.where(rank > NOTHING, (rank & 0xFFFFFFFF) ^ 0xFFFFFFFF, -1)


@triton.jit
def load_ranks(row_ptr: tl.tensor, offs_v: tl.tensor, vocab_size: int) -> tl.tensor:
    """Ranks from a row of logits, or from a row that holds ranks already."""
    ptrs = row_ptr + offs_v
    mask = offs_v < vocab_size
    if row_ptr.dtype.element_ty == tl.int64:
        ranks = tl.load(ptrs, mask=mask, other=NOTHING)
    else:
        logits = tl.load(ptrs, mask=mask, other=float("-inf"))
        ranks = rank_of(sanitise(logits), offs_v)
    return ranks


@triton.jit
def _block_max_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    block_max_ptr: tl.tensor,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    """The best rank of each block, into `block_max`: `[rows, PADDED_CHUNKS * BLOCKS_PER_CHUNK]`."""
    row = tl.program_id(0).to(tl.int64)
    offs_block = tl.program_id(1) * BLOCKS_PER_CHUNK + tl.arange(0, BLOCKS_PER_CHUNK)
    offs_v = offs_block[:, None] * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    ranks = load_ranks(logits_ptr + row * stride_logits, offs_v, vocab_size)
    out_ptrs = block_max_ptr + row * PADDED_CHUNKS * BLOCKS_PER_CHUNK + offs_block
    tl.store(out_ptrs, tl.max(ranks, 1))


def new_block_ranks(logits: Tensor) -> Tensor:
    """Room for a rank from each block of each row."""
    rows, vocab_size = logits.shape
    padded_blocks = row_blocks(vocab_size).padded_chunks * BLOCKS_PER_CHUNK.value
    return logits.new_empty((rows, padded_blocks), dtype=torch.int64)


def find_block_max(logits: Tensor) -> Tensor:
    """The best rank in each block of each row."""
    rows, vocab_size = logits.shape
    blocks = row_blocks(vocab_size)
    block_max = new_block_ranks(logits)
    _block_max_kernel[(rows, blocks.num_chunks)](
        logits,
        logits.stride(0),
        vocab_size,
        block_max,
        BLOCK_V=blocks.block_v,
        PADDED_CHUNKS=blocks.padded_chunks,
    )
    return block_max


@triton.jit
def load_block_max(
    block_max_ptr: tl.tensor,
    row: tl.tensor,
    vocab_size: int,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> tl.tensor:
    offs_block = tl.arange(0, PADDED_CHUNKS * BLOCKS_PER_CHUNK)
    ptrs = block_max_ptr + row * PADDED_CHUNKS * BLOCKS_PER_CHUNK + offs_block
    return tl.load(ptrs, mask=offs_block * BLOCK_V < vocab_size, other=NOTHING)


@triton.jit
def select_top_k(
    row_ptr: tl.tensor, vocab_size: int, block_max: tl.tensor, k: int, BLOCK_V: tl.constexpr
) -> tl.tensor:
    """The `k` best ranks in order, by a tournament: a winner's block then offers its next best."""
    offs_block = tl.arange(0, block_max.shape[0])
    top_ranks = tl.full([MAX_K], NOTHING, tl.int64)
    for i in range(k):
        winner = tl.max(block_max)
        block = tl.max(tl.where(block_max == winner, offs_block, 0))
        top_ranks = tl.where(tl.arange(0, MAX_K) == i, winner, top_ranks)
        ranks = load_ranks(row_ptr, block * BLOCK_V + tl.arange(0, BLOCK_V), vocab_size)
        next_best = tl.max(tl.where(ranks < winner, ranks, NOTHING))
        block_max = tl.where(offs_block == block, next_best, block_max)
    return top_ranks


@triton.jit(do_not_specialize=["k"])
def _top_k_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    block_max_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    k: int,
    BLOCK_V: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    """`values, ids = topk(logits, k)`, which are both `[rows, k]`."""
    row = tl.program_id(0).to(tl.int64)
    block_max = load_block_max(block_max_ptr, row, vocab_size, BLOCK_V, PADDED_CHUNKS)
    ranks = select_top_k(logits_ptr + row * stride_logits, vocab_size, block_max, k, BLOCK_V)
    offs_k = tl.arange(0, MAX_K)
    mask_k = offs_k < k
    tl.store(values_ptr + row * k + offs_k, logit_of(tl.maximum(ranks, NOTHING)), mask=mask_k)
    tl.store(ids_ptr + row * k + offs_k, token_of(ranks), mask=mask_k)


def top_k(logits: Tensor, k: int) -> Candidates:
    """`logits` holds fp32 logits or int64 ranks."""
    rows, vocab_size = logits.shape
    blocks = row_blocks(vocab_size)
    best = Candidates.empty(rows, k, logits.device)
    block_max = find_block_max(logits)
    _top_k_kernel[(rows,)](
        logits,
        logits.stride(0),
        vocab_size,
        block_max,
        best.values,
        best.ids,
        k,
        BLOCK_V=blocks.block_v,
        PADDED_CHUNKS=blocks.padded_chunks,
    )
    return best
