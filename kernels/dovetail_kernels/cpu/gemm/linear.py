"""Linear layers, stacks of experts and the embedding look-up, on weights packed into panels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from dovetail_kernels.cpu.gemm.fp8 import multiply_fp8
from dovetail_kernels.cpu.gemm.integers import multiply_codes
from dovetail_kernels.cpu.gemm.panels import (
    PANEL,
    TILE_ROWS,
    Strided,
    count_panels,
    fill_panel,
    multiply,
    read_column,
)
from dovetail_kernels.cpu.runtime.memory import Arena
from dovetail_kernels.cpu.runtime.native import CodeByte, Pointer, entry_point, inline, stack
from dovetail_kernels.cpu.runtime.thread_pool import Coded, Launch
from dovetail_kernels.interface import Weight
from dovetail_kernels.quantised import Quantised

ROW_BLOCK = 96
"""A task takes at most this many rows, so that they stay in cache while it reads the panels."""

_RAGGED = ROW_BLOCK * PANEL
_TASKS_PER_THREAD = 6
_TASK_WORK = 1 << 24  # Multiply-adds in a task, which take about a third of a millisecond.
_NEAR = 1024  # A lone tile prefetches this many values ahead.


def new_weight(
    arena: Arena, matrix: Tensor | Quantised, bias: Tensor | None, *stacked: int
) -> Weight:
    """Allocate a matrix's panels, or a stack's, and copy its bias. A missing bias is all zeros."""
    columns, depth = matrix.shape
    if isinstance(matrix, Quantised):
        scheme, dtype, order = matrix.scheme, torch.int8, matrix.order
        length = depth // scheme.block * scheme.block_bytes
    else:
        scheme, dtype, order, length = None, matrix.dtype, None, depth
    data = arena.zeros((*stacked, count_panels(columns), length, PANEL), dtype)
    initial = arena.zeros((*stacked, count_panels(columns) * PANEL), torch.float32)
    if bias is not None:
        initial[..., :columns] = bias
    return Weight(data, initial, columns, depth, scheme, order)


def panels_of(weight: Weight) -> tuple[Tensor | Coded, int]:
    """A weight as kernel arguments: a pointer to its first panel, and the stride between panels."""
    panels = Coded(weight.data, weight.scheme) if weight.scheme else weight.data
    return panels, weight.data.stride(-3)


class _PackArgs(NamedTuple):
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
    return Launch(_pack, len(weight.data), _PackArgs(matrix, weight.data, *matrix.shape))


def project(
    rows: int,
    depth: int,
    panel: Pointer,
    size: int,
    inputs: Strided,
    initial: Strided,
    out: Strided,
) -> None:
    """`multiply` by one of a weight's panels, which are `size` apart and may be quantised."""
    # A lone tile prefetches just ahead of itself. Several tiles prefetch the next panel together.
    multiply(
        rows, depth, panel, inputs, initial, out, panel + (_NEAR if rows <= TILE_ROWS else size)
    )


@overload(project, strict=False, jit_options={"error_model": "numpy"})
def _project_by_type(
    rows: Any, depth: Any, panel: Any, size: Any, inputs: Any, initial: Any, out: Any
) -> Any:
    if not isinstance(panel.dtype, CodeByte):
        return project
    return multiply_fp8 if panel.dtype.scheme.code == "e4m3" else multiply_codes


class _LinearArgs(NamedTuple):
    x: Pointer
    x_stride: int
    weight: Pointer
    panel_size: int
    bias: Pointer
    out: Pointer
    out_stride: int
    rows: int
    columns: int
    depth: int
    row_block: int
    strips: int


@inline
def _multiply_strip(
    a: Any, weight: Pointer, bias: Pointer, first: int, rows: int, strip: int
) -> None:
    """Multiply `rows` rows from `first` on by one of the `a.strips` runs of a weight's panels."""
    inputs = (a.x + first * a.x_stride, a.x_stride)
    panels = (a.columns + PANEL - 1) // PANEL
    ragged = stack(_RAGGED, np.float32)
    for index in range(strip * panels // a.strips, (strip + 1) * panels // a.strips):
        column = index * PANEL
        panel = weight + index * a.panel_size
        out = a.out + (first * a.out_stride + column)
        width = a.columns - column
        target = (out, a.out_stride) if width >= PANEL else (ragged, np.int64(PANEL))
        project(rows, a.depth, panel, a.panel_size, inputs, (bias + column, np.int64(0)), target)
        if width < PANEL:
            for r in range(rows):
                for c in range(width):
                    out[r * a.out_stride + c] = ragged[r * PANEL + c]


@entry_point
def _linear(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    block, strip = divmod(task, a.strips)
    first = block * a.row_block
    _multiply_strip(a, a.weight, a.bias, first, min(a.row_block, a.rows - first), strip)


def linear(x: Tensor, weight: Weight, out: Tensor, threads: int) -> Launch:
    """For a quantised weight, `x` holds rounded rows."""
    rows, columns, depth = len(x), weight.out_features, weight.in_features
    blocks = -(-rows // ROW_BLOCK)
    row_block = -(-rows // blocks)
    strips = max(_TASKS_PER_THREAD * threads, max(row_block, 8) * columns * depth // _TASK_WORK)
    strips = min(strips, count_panels(columns))
    tensors = x, x.stride(0), *panels_of(weight), weight.bias, out, out.stride(0)
    arguments = _LinearArgs(*tensors, rows, columns, depth, row_block, strips)
    return Launch(_linear, blocks * strips, arguments)


class _GroupedArgs(NamedTuple):
    x: Pointer
    x_stride: int
    weight: Pointer
    panel_size: int
    bias: Pointer
    out: Pointer
    out_stride: int
    columns: int
    depth: int
    strips: int
    starts: Pointer
    experts: int
    expert_size: int


@entry_point
def _grouped_linear(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    block, strip = divmod(task, a.strips)
    for expert in range(a.experts):
        start, count = a.starts[expert], a.starts[expert + 1] - a.starts[expert]
        blocks = (count + ROW_BLOCK - 1) // ROW_BLOCK
        if block < blocks:
            first, end = block * count // blocks, (block + 1) * count // blocks
            bias = a.bias + expert * ((a.columns + PANEL - 1) // PANEL * PANEL)
            _multiply_strip(
                a, a.weight + expert * a.expert_size, bias, start + first, end - first, strip
            )
            return
        block -= blocks


def grouped_linear(x: Tensor, weight: Weight, starts: Tensor, out: Tensor, threads: int) -> Launch:
    """There are tasks for the most blocks that any routing has. Those left over return at once."""
    copies, experts, columns, depth = (
        len(x),
        len(weight.data),
        weight.out_features,
        weight.in_features,
    )
    used = min(copies, experts)
    row_block = min(max(copies // used, 8), ROW_BLOCK)
    strips = max(-(-_TASKS_PER_THREAD * threads // used), row_block * columns * depth // _TASK_WORK)
    strips = min(max(strips, threads), count_panels(columns))
    tensors = x, x.stride(0), *panels_of(weight), weight.bias, out, out.stride(0)
    sizes = columns, depth, strips, starts, experts, weight.data.stride(0)
    blocks = used + (copies - used) // ROW_BLOCK
    return Launch(_grouped_linear, blocks * strips, _GroupedArgs(*tensors, *sizes))


class _EmbedArgs(NamedTuple):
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
    return Launch(_embed, len(ids), _EmbedArgs(ids, table.data, out, table.in_features))
