"""Linear layers and the embedding look-up, on weights packed into panels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.memory import Arena
from dovetail_kernels.cpu.native import Pointer, entry_point, inline, stack
from dovetail_kernels.cpu.panels import (
    PANEL,
    TILE_ROWS,
    count_panels,
    fill_panel,
    multiply,
    read_column,
)
from dovetail_kernels.cpu.team import Launch
from dovetail_kernels.interface import Weight

ROW_BLOCK = 96
"""Rows in a task: few enough that they stay in cache while panels stream past."""

_RAGGED = ROW_BLOCK * PANEL
_TASKS_PER_THREAD = 6
_TASK_WORK = 1 << 24  # multiply-adds; about a third of a millisecond
_NEAR = 1024  # values


def new_weight(arena: Arena, matrix: Tensor, bias: Tensor | None) -> Weight:
    """Room for a matrix's panels, and its bias, which is zeros if it has none."""
    columns, depth = matrix.shape
    data = arena.zeros((count_panels(columns), depth, PANEL), matrix.dtype)
    initial = arena.zeros((len(data) * PANEL,), torch.float32)
    if bias is not None:
        initial[:columns] = bias
    return Weight(data, initial, columns, depth)


class _Pack(NamedTuple):
    matrix: Pointer
    panels: Pointer
    columns: int
    depth: int


@entry_point
def _pack(arguments: Pointer, index: int) -> None:
    a = arguments[0]
    start = index * PANEL * a.depth
    fill_panel(a.matrix + start, a.depth, a.columns - index * PANEL, a.depth, a.panels + start)


def pack(matrix: Tensor, weight: Weight) -> Launch:
    return Launch(_pack, len(weight.data), _Pack(matrix, weight.data, *matrix.shape))


@inline
def upcoming(panel: Pointer, rows: int, depth: int) -> Pointer:
    """What to fetch meanwhile: one tile streams just ahead of itself, several the next panel."""
    return panel + (_NEAR if rows <= TILE_ROWS else PANEL * depth)


class _Linear(NamedTuple):
    x: Pointer
    weight: Pointer
    bias: Pointer
    out: Pointer
    rows: int
    columns: int
    depth: int
    row_block: int
    strips: int


@entry_point
def _linear(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    block, strip = divmod(task, a.strips)
    first = block * a.row_block
    rows = min(a.row_block, a.rows - first)
    inputs = (a.x + first * a.depth, a.depth)
    panels = (a.columns + PANEL - 1) // PANEL
    ragged = stack(_RAGGED, np.float32)
    for index in range(strip * panels // a.strips, (strip + 1) * panels // a.strips):
        column = index * PANEL
        panel = a.weight + column * a.depth
        ahead = upcoming(panel, rows, a.depth)
        out = a.out + (first * a.columns + column)
        width = a.columns - column
        target = (out, a.columns) if width >= PANEL else (ragged, np.int64(PANEL))
        multiply(rows, a.depth, panel, inputs, (a.bias + column, 0), target, ahead)
        if width < PANEL:
            for r in range(rows):
                for c in range(width):
                    out[r * a.columns + c] = ragged[r * PANEL + c]


def linear(x: Tensor, weight: Weight, out: Tensor, threads: int) -> Launch:
    rows, columns, depth = len(x), weight.out_features, weight.in_features
    blocks = -(-rows // ROW_BLOCK)
    row_block = -(-rows // blocks)
    strips = max(_TASKS_PER_THREAD * threads, max(row_block, 8) * columns * depth // _TASK_WORK)
    strips = min(strips, count_panels(columns))
    arguments = _Linear(x, weight.data, weight.bias, out, rows, columns, depth, row_block, strips)
    return Launch(_linear, blocks * strips, arguments)


class _Embed(NamedTuple):
    ids: Pointer
    table: Pointer
    out: Pointer
    depth: int


@entry_point
def _embed(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    index, column = divmod(a.ids[row], PANEL)
    panel = a.table + index * a.depth * PANEL
    for k in range(a.depth):
        a.out[row * a.depth + k] = read_column(panel + k * PANEL, column)


def embed(ids: Tensor, table: Weight, out: Tensor) -> Launch:
    return Launch(_embed, len(ids), _Embed(ids, table.data, out, table.in_features))
