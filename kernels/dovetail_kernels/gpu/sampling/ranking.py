"""Top-k without a sort of the row. Tokens are compared by the ranks of `dovetail_kernels.draw`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import draw
from dovetail_kernels.interface.sampling import Candidates

MAX_K = tl.constexpr(draw.MAX_CANDIDATES)
FLOAT_MAX = tl.constexpr(draw.FLOAT_MAX)
NOTHING = tl.constexpr(draw.NOTHING)
CHUNK_BLOCKS = tl.constexpr(8)


@dataclass(frozen=True)
class RowBlocks:
    """A row is cut into blocks, few enough that one program can hold the best rank of each.

    A chunk is `CHUNK_BLOCKS` blocks, and one program's share of a pass. Both depend on the row's
    size alone, so the order of a sum does not depend on the batch.
    """

    size: int

    @property
    def block(self) -> int:
        return max(128, triton.next_power_of_2(triton.cdiv(self.size, 2048)))

    @property
    def chunks(self) -> int:
        return triton.cdiv(self.size, self.block * CHUNK_BLOCKS.value)

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK": self.block, "CHUNKS": triton.next_power_of_2(self.chunks)}


@triton.jit
def clean(logits: tl.tensor) -> tl.tensor:
    """Replace NaN by -inf, +inf by the largest float, and -0 by 0."""
    logits = tl.where(logits > float("-inf"), tl.minimum(logits, FLOAT_MAX), float("-inf"))
    return tl.where(logits == 0.0, 0.0, logits)


@triton.jit
def rank_of(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = logit.to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered.to(tl.int64) << 32) | (token.to(tl.int64) ^ 0xFFFFFFFF)


@triton.jit
def logit_of(rank: tl.tensor) -> tl.tensor:
    bits = (rank >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def token_of(rank: tl.tensor) -> tl.tensor:
    """The token, or -1 if it cannot be drawn."""
    return tl.where(rank > NOTHING, (rank & 0xFFFFFFFF) ^ 0xFFFFFFFF, -1)


@triton.jit
def load_ranks(row: tl.tensor, places: tl.tensor, size: int) -> tl.tensor:
    """Ranks from a row of logits, or from a row that holds ranks already."""
    if row.dtype.element_ty == tl.int64:
        ranks = tl.load(row + places, places < size, NOTHING)
    else:
        ranks = rank_of(clean(tl.load(row + places, places < size, float("-inf"))), places)
    return ranks


@triton.jit
def _rank_blocks(
    rows: tl.tensor,
    stride: int,
    size: int,
    bests: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * CHUNK_BLOCKS + tl.arange(0, CHUNK_BLOCKS)
    places = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    ranks = load_ranks(rows + row * stride, places, size)
    tl.store(bests + row * CHUNKS * CHUNK_BLOCKS + blocks, tl.max(ranks, 1))


def rank_blocks(rows: Tensor) -> Tensor:
    """The best rank in each block of each row."""
    blocks = RowBlocks(rows.shape[1])
    width = blocks.constants["CHUNKS"] * CHUNK_BLOCKS.value
    bests = rows.new_empty((len(rows), width), dtype=torch.int64)
    grid = len(rows), blocks.chunks
    _rank_blocks[grid](rows, rows.stride(0), blocks.size, bests, **blocks.constants)
    return bests


@triton.jit
def load_bests(
    bests: tl.tensor, row: tl.tensor, size: int, BLOCK: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    blocks = tl.arange(0, CHUNKS * CHUNK_BLOCKS)
    return tl.load(bests + row * CHUNKS * CHUNK_BLOCKS + blocks, blocks * BLOCK < size, NOTHING)


@triton.jit
def take_best(
    row: tl.tensor, size: int, leaders: tl.tensor, k: int, BLOCK: tl.constexpr
) -> tl.tensor:
    """The `k` best ranks in order, by a tournament: a winner's block then offers its next best."""
    blocks = tl.arange(0, leaders.shape[0])
    taken = tl.full([MAX_K], NOTHING, tl.int64)
    for place in range(k):
        winner = tl.max(leaders)
        block = tl.max(tl.where(leaders == winner, blocks, 0))
        taken = tl.where(tl.arange(0, MAX_K) == place, winner, taken)
        ranks = load_ranks(row, block * BLOCK + tl.arange(0, BLOCK), size)
        successor = tl.max(tl.where(ranks < winner, ranks, NOTHING))
        leaders = tl.where(blocks == block, successor, leaders)
    return taken


@triton.jit(do_not_specialize=["k"])
def _top_k(
    rows: tl.tensor,
    stride: int,
    size: int,
    bests: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    k: int,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    leaders = load_bests(bests, row, size, BLOCK, CHUNKS)
    ranks = take_best(rows + row * stride, size, leaders, k, BLOCK)
    places = tl.arange(0, MAX_K)
    tl.store(values + row * k + places, logit_of(tl.maximum(ranks, NOTHING)), places < k)
    tl.store(ids + row * k + places, token_of(ranks), places < k)


def top_k(rows: Tensor, k: int) -> Candidates:
    """`rows` holds fp32 logits or int64 ranks."""
    blocks = RowBlocks(rows.shape[1])
    best = Candidates.empty(len(rows), k, rows.device)
    arguments = rows, rows.stride(0), blocks.size, rank_blocks(rows), *best, k
    _top_k[(len(rows),)](*arguments, **blocks.constants)
    return best
