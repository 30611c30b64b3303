"""Linear layers, stacks of experts and the embedding look-up, on weights packed into panels."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from dovetail_kernels.cpu.linear import bf16, codes, compact, int8, int16, records
from dovetail_kernels.cpu.linear.compact_tile import multiply_compact
from dovetail_kernels.cpu.linear.floats import TILE_ROWS
from dovetail_kernels.cpu.linear.fp8 import multiply_fp8
from dovetail_kernels.cpu.linear.panels import (
    PANEL,
    Strided,
    count_panels,
    fill_panel,
    panel_row,
    read_column,
)
from dovetail_kernels.cpu.linear.turns import multiply_floats
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch, reserve
from dovetail_kernels.cpu.runtime.native import (
    CodeByte,
    CompactHalf,
    PanelFormat,
    Pointer,
    entry_point,
    inline,
    stack,
)
from dovetail_kernels.cpu.runtime.program import Coded, Launch
from dovetail_kernels.cpu.runtime.simd import copy
from dovetail_kernels.quantised import Quantised, Scheme

ROW_BLOCK = 96
"""A task takes at most this many rows, so that they stay in cache while it reads the panels."""

STRIP = 8
"""At most this many panels are multiplied together."""

_PITCH = STRIP * PANEL + 16  # A power of two would put every row in the same few cache sets.
_TOTALS = ROW_BLOCK * _PITCH


def new_weight(
    arena: Arena, matrix: Tensor | Quantised, bias: Tensor | None, tile: str, *stacked: int
) -> PanelWeight:
    """Allocate a matrix's panels, or a stack's, and copy its bias. A missing bias is all zeros."""
    columns, depth = matrix.shape
    spill = None
    if isinstance(matrix, Quantised):
        scheme = matrix.scheme
        dtype = torch.int8
        order = matrix.order
        length = depth // scheme.block * codes.BlockLayout.of(scheme).size // PANEL
    else:
        scheme = None
        dtype = matrix.dtype
        order = None
        length = depth + depth % 2 * bool(tile)
        if tile in compact.TILES:
            length = compact.count_lines(depth)
            shape = *stacked, count_panels(columns), compact.count_groups(depth), PANEL
            spill = reserve(shape, dtype)
    data = arena.zeros((*stacked, count_panels(columns), length, PANEL), dtype)
    initial = arena.zeros((*stacked, count_panels(columns) * PANEL), torch.float32)
    weight = PanelWeight(
        columns, depth, data=data, bias=initial, scheme=scheme, order=order, tile=tile, spill=spill
    )
    write_bias(weight, bias)
    return weight


def write_bias(weight: PanelWeight, bias: Tensor | None) -> None:
    assert weight.bias is not None
    if bias is not None and weight.tile and not weight.scheme:
        bias = bf16.flushed(bias)
    weight.bias[..., : weight.out_features] = 0 if bias is None else bias


def panels_of(weight: PanelWeight) -> Tensor | Coded:
    """A pointer to a weight's first panel, whose type says how to multiply by it."""
    if weight.is_compact:
        return Coded(weight.data, PanelFormat(None, weight.tile, compact=True), weight.spill)
    return typed(weight.data, weight.scheme, weight.tile)


def typed(panels: Tensor, scheme: Scheme | None, tile: str) -> Tensor | Coded:
    return Coded(panels, PanelFormat(scheme, tile)) if scheme or tile else panels


def round_inputs(x: Tensor, weight: PanelWeight, scratch: Scratch) -> tuple[list[Launch], Tensor]:
    """The launches that prepare the inputs of a weight's tile, and those inputs."""
    scheme = weight.scheme
    if scheme and weight.tile:
        launch, rounded = records.round_rows(x, scheme, weight.order, scratch)
    elif scheme and scheme.code != "e4m3":
        launch, rounded = int16.round_rows(x, weight.order, scratch)
    elif weight.tile:
        launch, rounded = bf16.round_rows(x, panels_of(weight), scratch)
    else:
        return [], x
    return [launch], rounded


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


def pack(matrix: Tensor | Quantised, weight: PanelWeight) -> list[Launch]:
    if isinstance(matrix, Quantised):
        return [codes.pack(matrix, weight)]
    matrix = matrix.contiguous()
    panels = weight.data
    if not weight.tile:
        arguments = _PackArgs(
            matrix=matrix,
            panels=panels,
            columns=matrix.shape[0],
            depth=matrix.shape[1],
        )
        return [Launch(_pack, len(panels), arguments)]
    # A pair moves as one 32-bit word, so panels of pairs are packed as those of fp32 are.
    padding = -matrix.shape[1] % (compact.GROUP_ROWS if weight.is_compact else 2)
    if padding or matrix.storage_offset() % 2:
        matrix = torch.cat([matrix, matrix.new_zeros(len(matrix), padding)], 1)
    words = matrix.view(torch.float32)
    if weight.spill is not None:
        return [compact.pack(words, panels, weight.spill)]
    packed = panels.view(torch.float32)
    arguments = _PackArgs(
        matrix=words,
        panels=packed,
        columns=words.shape[0],
        depth=words.shape[1],
    )
    return [Launch(_pack, len(panels), arguments), bf16.flush(panels)]


def project(
    rows: int, depth: int, panels: Pointer, size: int, count: int, inputs: Strided, totals: Strided
) -> None:
    """`totals += inputs @ panels`, for `count` panels of any format that are `size` apart."""
    raise NotImplementedError("Only compiled code can call it, which picks by the panels' type.")


@overload(project, strict=False, jit_options={"error_model": "numpy"})
def _project_by_type(
    rows: Any, depth: Any, panels: Any, size: Any, count: Any, inputs: Any, totals: Any
) -> Any:
    if isinstance(panels.dtype, CompactHalf):
        return multiply_compact
    if not isinstance(panels.dtype, CodeByte):
        return multiply_floats
    if panels.dtype.scheme.code == "e4m3":
        return multiply_fp8
    return int8.multiplier(panels.dtype.tile) if panels.dtype.tile else int16.multiply_int16


class _LinearArgs(NamedTuple):
    x: Pointer
    x_stride: int
    x_pitch: int  # The stride that the tile takes, which for int8 is that between runs.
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
    """Multiply `rows` rows from `first` on by one of a weight's `a.strips` strips of panels."""
    inputs = (a.x + first * a.x_stride, a.x_pitch)
    panels = (a.columns + PANEL - 1) // PANEL
    totals = stack(_TOTALS, np.float32)
    # Where there are panels enough, strips take them in pairs, as the wide tiles do.
    unit = 2 if rows > TILE_ROWS and panels >= 2 * a.strips else 1
    units = (panels + unit - 1) // unit
    index = strip * units // a.strips * unit
    column = index * PANEL
    count = min((strip + 1) * units // a.strips * unit, panels) - index
    for row in range(rows):
        copy(bias + column, totals + row * _PITCH, count * PANEL)
    own = weight + index * a.panel_size
    project(rows, a.depth, own, a.panel_size, count, inputs, (totals, np.int64(_PITCH)))
    for row in range(rows):
        out = a.out + ((first + row) * a.out_stride + column)
        copy(totals + row * _PITCH, out, min(count * PANEL, a.columns - column))


@entry_point
def _linear(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    block, strip = divmod(task, a.strips)
    first = block * a.row_block
    _multiply_strip(a, a.weight, a.bias, first, min(a.row_block, a.rows - first), strip)


def _count_strips(columns: int, blocks: int, threads: int) -> int:
    """As few as keep a strip within `STRIP` panels, and give all threads equally many tasks."""
    panels = count_panels(columns)
    unit = threads // math.gcd(blocks, threads)
    return min(-(-panels // (STRIP * unit)) * unit, panels)


def linear(x: Tensor, weight: PanelWeight, out: Tensor, threads: int) -> Launch:
    """`x` is as `round_inputs` gives it."""
    rows = len(x)
    columns = weight.out_features
    depth = weight.in_features
    blocks = -(-rows // ROW_BLOCK)
    row_block = -(-rows // blocks)
    strips = _count_strips(columns, blocks, threads)
    arguments = _LinearArgs(
        x=x,
        x_stride=x.stride(0),
        x_pitch=x.stride(-2),
        weight=panels_of(weight),
        panel_size=weight.panel_size,
        bias=weight.bias,
        out=out,
        out_stride=out.stride(0),
        rows=rows,
        columns=columns,
        depth=depth,
        row_block=row_block,
        strips=strips,
    )
    return Launch(_linear, blocks * strips, arguments)


class _GroupedArgs(NamedTuple):
    x: Pointer
    x_stride: int
    x_pitch: int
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
        start = a.starts[expert]
        count = a.starts[expert + 1] - a.starts[expert]
        blocks = (count + ROW_BLOCK - 1) // ROW_BLOCK
        if block < blocks:
            first = block * count // blocks
            end = (block + 1) * count // blocks
            bias = a.bias + expert * ((a.columns + PANEL - 1) // PANEL * PANEL)
            _multiply_strip(
                a, a.weight + expert * a.expert_size, bias, start + first, end - first, strip
            )
            return
        block -= blocks


def grouped_linear(
    x: Tensor, weight: PanelWeight, starts: Tensor, out: Tensor, threads: int
) -> Launch:
    """There are tasks for the most blocks that any routing has. Those left over return at once."""
    copies = len(x)
    experts = len(weight.data)
    columns = weight.out_features
    depth = weight.in_features
    used = min(copies, experts)
    strips = _count_strips(columns, used, threads)
    blocks = used + (copies - used) // ROW_BLOCK
    arguments = _GroupedArgs(
        x=x,
        x_stride=x.stride(0),
        x_pitch=x.stride(-2),
        weight=panels_of(weight),
        panel_size=weight.panel_size,
        bias=weight.bias,
        out=out,
        out_stride=out.stride(0),
        columns=columns,
        depth=depth,
        strips=strips,
        starts=starts,
        experts=experts,
        expert_size=weight.data.stride(0),
    )
    return Launch(_grouped_linear, blocks * strips, arguments)


class _EmbedArgs(NamedTuple):
    ids: Pointer
    table: Pointer
    panel_size: int
    out: Pointer
    depth: int


@entry_point
def _embed(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    index, column = divmod(a.ids[row], PANEL)
    panel = a.table + index * a.panel_size
    for k in range(a.depth):
        a.out[row * a.depth + k] = read_column(panel_row(panel, k), column)


def embed(ids: Tensor, table: PanelWeight, out: Tensor) -> Launch:
    if table.is_compact:
        return compact.embed(ids, panels_of(table), table.panel_size, out)
    arguments = _EmbedArgs(
        ids=ids,
        table=panels_of(table),
        panel_size=table.panel_size,
        out=out,
        depth=table.in_features,
    )
    return Launch(_embed, len(ids), arguments)
