"""LoRA adapters, as float panels. Each slot is packed for its own ranks, so no padding is read."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import shapes
from dovetail_kernels.cpu.linear import matmul
from dovetail_kernels.cpu.linear.floats import multiply
from dovetail_kernels.cpu.linear.panels import PANEL, count_panels
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.backend import CpuRuntime
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch
from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, function, stack
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import WIDTH, copy, load, store
from dovetail_kernels.interface.lora import LoraPair, LoraShape, LoraStack

_BLOCK = 24  # One task takes all of an adapter's rows among so many, and so reads it once.
_EDGE = _BLOCK * PANEL
_AHEAD = 128 * PANEL


def _new_stack(arena: Arena, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
    down = count_panels(len(shape.widths) * shape.max_rank) * shape.in_features
    up = sum(map(count_panels, shape.widths)) * shape.max_rank
    tensors = (arena.zeros((shape.slots, rows * PANEL), dtype) for rows in (down, up))
    return LoraStack.of(shape, *tensors)


def _fill(stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> list[Launch]:
    """The projections' `down` matrices become one, and their `up` matrices follow each other."""
    stack.describe(slot, pairs)
    if not (given := [pair for pair in pairs if pair]):
        return []
    down = torch.cat([pair.down for pair in given])
    return _pack([down], stack.down[slot]) + _pack([pair.up for pair in given], stack.up[slot])


def _pack(matrices: list[Tensor], memory: Tensor) -> list[Launch]:
    launches = []
    for matrix in matrices:
        columns, depth = matrix.shape
        size = math.prod(sizes := (count_panels(columns), depth, PANEL))
        panels = memory[:size].view(sizes)
        memory = memory[size:]
        launches += matmul.pack(matrix.to(panels.dtype), PanelWeight(columns, depth, data=panels))
    return launches


class _LoraArgs(NamedTuple):
    x: Pointer
    slots: Pointer
    down: Pointer
    down_size: int
    up: Pointer
    up_size: int
    ranks: Pointer
    scales: Pointer
    bounds: Pointer
    low: Pointer
    low_stride: int
    out: Pointer
    out_stride: int
    rows: int
    depth: int
    parts: int


class _AdapterRows(NamedTuple):
    """Equally spaced rows that have one adapter, and so share each read of its weights."""

    slot: int | np.int64
    first: int
    size: int
    step: int


@function
def _shrink(a: _LoraArgs, rows: _AdapterRows, rank: int) -> None:
    zeros = stack(PANEL, np.float32)
    for i in range(PANEL):
        zeros[i] = 0.0
    inputs = (a.x + rows.first * a.depth, rows.step * a.depth)
    for column in range(0, rank, PANEL):
        panel = a.down + (rows.slot * a.down_size + column * a.depth)
        low = (a.low + (rows.first * a.low_stride + column), rows.step * a.low_stride)
        multiply(rows.size, a.depth, (panel,), inputs, (zeros, 0), low, (panel + _AHEAD,))


@function
def _expand(a: _LoraArgs, rows: _AdapterRows) -> None:
    panel = a.up + rows.slot * a.up_size
    count = rows.size
    low = (a.low + rows.first * a.low_stride, rows.step * a.low_stride)
    edge = (stack(_EDGE, np.float32), np.int64(PANEL))
    for part in range(a.parts):
        entry = rows.slot * a.parts + part
        end = a.bounds[part + 1]
        rank = np.int64(a.ranks[entry])
        for row in range(count):
            for i in range(0, rank, WIDTH):
                at = low[0] + (row * low[1] + i)
                store(at, rank - i, load(at, rank - i, 0.0) * a.scales[entry])
        for column in range(a.bounds[part], end if rank else 0, PANEL):
            out = (a.out + (rows.first * a.out_stride + column), rows.step * a.out_stride)
            if column + PANEL <= end:
                multiply(count, rank, (panel,), low, out, out, (panel + _AHEAD,))
            else:
                for row in range(count):
                    copy(out[0] + row * out[1], edge[0] + row * PANEL, end - column)
                multiply(count, rank, (panel,), low, edge, edge, (panel + _AHEAD,))
                for row in range(count):
                    copy(edge[0] + row * PANEL, out[0] + row * out[1], end - column)
            panel = panel + rank * PANEL
        low = (low[0] + rank, low[1])


@entry_point
def _lora(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    slot = np.int64(a.slots[row])
    start = row // _BLOCK * _BLOCK
    own = stack(_BLOCK, np.int64)
    if slot < 0:
        return
    count = 0
    for other in range(start, min(start + _BLOCK, a.rows)):
        if a.slots[other] == slot:
            own[count] = other
            count = count + 1
    rank = 0
    done = 0
    for part in range(a.parts if own[0] == row else 0):
        rank += a.ranks[slot * a.parts + part]
    while rank and done < count:
        size = 1
        step = own[done + 1] - own[done] if done + 1 < count else 1
        while done + size < count and own[done + size] == own[done] + size * step:
            size += 1
        _shrink(a, _AdapterRows(slot, own[done], size, step), rank)
        _expand(a, _AdapterRows(slot, own[done], size, step))
        done += size


def _launch(x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, scratch: Scratch) -> Launch:
    parts = len(stack.shape.widths)
    low = scratch.take((len(x), count_panels(parts * stack.shape.max_rank) * PANEL), torch.float32)
    arguments = _LoraArgs(
        x=x,
        slots=slots,
        down=stack.down,
        down_size=stack.down.stride(0),
        up=stack.up,
        up_size=stack.up.stride(0),
        ranks=stack.ranks,
        scales=stack.scales,
        bounds=stack.bounds,
        low=low,
        low_stride=low.stride(0),
        out=out,
        out_stride=out.stride(0),
        rows=len(x),
        depth=x.shape[1],
        parts=parts,
    )
    return Launch(_lora, len(x), arguments)


class CpuLora:
    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def new_stack(self, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
        return _new_stack(self._runtime.arena, shape, dtype)

    def fill(self, stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
        shapes.lora_pairs(stack, pairs)
        self._runtime.run(*_fill(stack, slot, pairs))

    def add(self, x: Tensor, stack: LoraStack, slots: Tensor, totals: Tensor) -> None:
        shapes.lora(x, stack, slots, totals)
        self._runtime.run(_launch(x, stack, slots, totals, self._runtime.scratch))
