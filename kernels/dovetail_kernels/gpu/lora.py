"""LoRA adapters. A program takes a block of rows and one adapter, and leaves if no row has it.

The rows of other adapters are masked, and the depth is always split in the same places, so a row's
bits do not depend on its batch. The grid depends only on the row count, as a CUDA graph needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.interface.lora import LoraPair, LoraShape, LoraStack

_ROWS = 16
_DEPTH = 32
_COLUMNS = 64
_SPLITS = 8
_MAX_REGISTERS = 128  # Left to itself, ptxas aims at 56 for the experts' shapes, and spills.


def _new_stack(shape: LoraShape, dtype: torch.dtype, device: torch.device) -> LoraStack:
    down = shape.slots, len(shape.widths), shape.max_rank, shape.in_features
    up = shape.slots, sum(shape.widths), shape.max_rank
    return LoraStack.of(shape, *(torch.empty(s, dtype=dtype, device=device) for s in (down, up)))


def _fill(stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
    """Each copy is converted and padded on the host, so the device allocates nothing."""
    stack.describe(slot, pairs)
    ups = stack.up[slot].split(stack.shape.widths)
    for pair, down, up in zip(pairs, stack.down[slot], ups, strict=True):
        if pair:
            down[: pair.rank].copy_(pair.down.to(down.dtype))
            up.copy_(torch.nn.functional.pad(pair.up.to(up.dtype), (0, up.shape[1] - pair.rank)))


@triton.jit
def _rows_of_slot(
    slots: tl.tensor, ranks: tl.tensor, count: int, SLOTS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """This program's rows, which of them have its adapter, and its entry and rank in the stack."""
    slot = tl.program_id(0) % SLOTS
    rows = (tl.program_id(0) // SLOTS * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    own = tl.load(slots + rows, rows < count, -1) == slot
    entry = slot * tl.num_programs(1) + tl.program_id(1)
    return rows, own, entry.to(tl.int64), tl.load(ranks + entry) * tl.max(own.to(tl.int32))


@triton.jit(do_not_specialize=["count"])
def _shrink(
    x: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    down: tl.tensor,
    low: tl.tensor,
    count: int,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    rows, own, entry, rank = _rows_of_slot(slots, ranks, count, SLOTS, ROWS)
    if rank == 0:
        return
    lanes = tl.arange(0, RANKS)[None, :]
    sums = tl.zeros([ROWS, RANKS], tl.float32)
    for first in range(tl.program_id(2) * STEP, DEPTH, SPLITS * STEP):
        k = first + tl.arange(0, STEP)
        inputs = tl.load(x + rows[:, None] * DEPTH + k, own[:, None] & (k < DEPTH), 0.0)
        places = (entry * MAX_RANK + lanes) * DEPTH + k[:, None]
        weights = tl.load(down + places, (lanes < rank) & (k[:, None] < DEPTH), 0.0)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    part = (rows * tl.num_programs(1) + tl.program_id(1)) * SPLITS + tl.program_id(2)
    tl.store(low + part[:, None] * RANKS + lanes, sums, own[:, None] & (lanes < rank))


@triton.jit(do_not_specialize=["count"])
def _expand(
    low: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    rows, own, entry, rank = _rows_of_slot(slots, ranks, count, SLOTS, ROWS)
    first = tl.load(bounds + tl.program_id(1)) + tl.program_id(2) * COLUMNS
    end = tl.load(bounds + tl.program_id(1) + 1)
    if (rank == 0) | (first >= end):
        return
    columns = first + tl.arange(0, COLUMNS)[None, :]
    parts = low + (rows * tl.num_programs(1) + tl.program_id(1))[:, None] * (SPLITS * RANKS)
    matrix = up + (entry // tl.num_programs(1) * WIDTH + columns) * MAX_RANK
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, rank, 16):
        lanes = start + tl.arange(0, 16)
        inputs = tl.zeros([ROWS, 16], tl.float32)
        for split in tl.static_range(SPLITS):
            inputs += tl.load(parts + split * RANKS + lanes, own[:, None] & (lanes < rank), 0.0)
        weights = tl.load(matrix + lanes[:, None], (lanes[:, None] < rank) & (columns < end), 0.0)
        sums = tl.dot(inputs.to(weights.dtype), weights, sums, input_precision="ieee")
    places = out + rows[:, None] * OUT_STRIDE + columns
    inside = own[:, None] & (columns < end)
    added = tl.load(places, inside, 0.0).to(tl.float32) + sums * tl.load(scales + entry)
    tl.store(places, added.to(out.dtype.element_ty), inside)


def _launch(x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor) -> None:
    rows, depth = x.shape
    shape = stack.shape
    lanes = max(16, triton.next_power_of_2(shape.max_rank))
    grid = triton.cdiv(rows, _ROWS) * shape.slots, len(shape.widths)
    low = x.new_empty((rows, len(shape.widths), _SPLITS, lanes), dtype=torch.float32)
    sizes = shape.slots, shape.max_rank, lanes, _ROWS, _SPLITS
    _shrink[(*grid, _SPLITS)](x, slots, stack.ranks, stack.down, low, rows, depth, _DEPTH, *sizes)
    _expand[(*grid, triton.cdiv(max(shape.widths), _COLUMNS))](
        *(low, slots, stack.ranks, stack.scales, stack.bounds, stack.up, out, rows),
        *(out.shape[1], out.stride(0), _COLUMNS, *sizes),
        maxnreg=_MAX_REGISTERS,
    )


class TritonLora:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def new_stack(self, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
        return _new_stack(shape, dtype, self._device)

    def fill(self, stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
        shapes.lora_pairs(stack, pairs)
        _fill(stack, slot, pairs)

    def add(self, x: Tensor, stack: LoraStack, slots: Tensor, totals: Tensor) -> None:
        shapes.lora(x, stack, slots, totals)
        _launch(x, stack, slots, totals)
