"""The fused head, which reduces logits to top-k candidates and a summary while they are in cache.

A task walks a strip of the vocabulary, chunk by chunk, with a heap of the best ranks for each row.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.linear.floats import multiply
from dovetail_kernels.cpu.linear.matmul import STRIP, panels_of, project
from dovetail_kernels.cpu.linear.panels import PANEL, fill_panel
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, inline, present, stack
from dovetail_kernels.cpu.runtime.program import Absent, Launch
from dovetail_kernels.cpu.sampling.edits import apply_mask
from dovetail_kernels.cpu.sampling.ranking import clear_heap, offer, offer_logits, write_candidates
from dovetail_kernels.cpu.sampling.summary import (
    CHUNK,
    NO_PART,
    add_part,
    summarise_chunk,
    write_summary,
)
from dovetail_kernels.draw import MAX_CANDIDATES
from dovetail_kernels.interface.sampling import Candidates, Masks, Summary

_ROW_BLOCK = 48
_PITCH = CHUNK + 16  # A power of two would put every row in the same few cache sets.
_LOGITS = _ROW_BLOCK * _PITCH
_SLAB = 64  # Rows of a panel that are packed at a time, from a matrix that came unpacked.
_SLAB_VALUES = _SLAB * PANEL


class _HeadArgs(NamedTuple):
    inputs: Pointer  # `hidden`, as the weight's tile takes it
    input_stride: int
    input_pitch: int
    panels: Pointer
    panel_size: int
    hidden: Pointer
    matrix: Pointer  # in place of panels, if the weight came unpacked
    matrix_stride: int
    bits: Pointer
    mask_of_row: Pointer
    words: int
    heaps: Pointer  # [rows, strips, k]
    parts: Pointer  # [rows, chunks, 3]
    values: Pointer
    ids: Pointer
    peak: Pointer
    logsumexp: Pointer
    entropy: Pointer
    rows: int
    depth: int
    size: int
    k: int
    strips: int
    chunks: int


@inline
def _project(a: _HeadArgs, first: int, rows: int, start: int, width: int, logits: Pointer) -> None:
    """A chunk's logits, summed in the order of `linear`."""
    for row in range(rows):
        for i in range(CHUNK):
            logits[row * _PITCH + i] = 0.0
    hidden = a.hidden + first * a.depth
    slab = stack(_SLAB_VALUES, a.matrix)
    for offset in range(0, width, STRIP * PANEL if present(a.panels) else PANEL):
        column = start + offset
        out = (logits + offset, np.int64(_PITCH))
        if present(a.panels):
            panels = a.panels + column // PANEL * a.panel_size
            inputs = (a.inputs + first * a.input_stride, a.input_pitch)
            count = min(STRIP, (width - offset + PANEL - 1) // PANEL)
            project(rows, a.depth, panels, a.panel_size, count, inputs, out)
            continue
        source = a.matrix + column * a.matrix_stride
        for k in range(0, a.depth, _SLAB):
            depth = min(_SLAB, a.depth - k)
            fill_panel(source + k, a.matrix_stride, a.size - column, depth, slab)
            ahead = source + (a.matrix_stride + k) * PANEL
            multiply(rows, depth, (slab,), (hidden + k, a.depth), out, out, (ahead,))


@entry_point
def _head(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    block, strip = divmod(task, a.strips)
    first = block * _ROW_BLOCK
    rows = min(_ROW_BLOCK, a.rows - first)
    logits = stack(_LOGITS, np.float32)
    for row in range(first, first + rows):
        clear_heap(a.heaps + (row * a.strips + strip) * a.k, a.k)
    for chunk in range(strip * a.chunks // a.strips, (strip + 1) * a.chunks // a.strips):
        start = chunk * CHUNK
        width = min(CHUNK, a.size - start)
        _project(a, first, rows, start, width, logits)
        for row in range(first, first + rows):
            own = logits + (row - first) * _PITCH
            summarise_chunk(own, width, a.parts + (row * a.chunks + chunk) * 3)
            if present(a.bits) and a.mask_of_row[row] >= 0:
                apply_mask(own, width, a.bits + (a.mask_of_row[row] * a.words + start // 32))
            offer_logits(a.heaps + (row * a.strips + strip) * a.k, a.k, own, width, start)


@entry_point
def _merge_strips(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    heap = stack(MAX_CANDIDATES, np.int64)
    whole = NO_PART
    clear_heap(heap, a.k)
    for i in range(a.strips * a.k):
        offer(heap, a.k, a.heaps[row * a.strips * a.k + i])
    write_candidates(heap, a.k, a.values + row * a.k, a.ids + row * a.k)
    for chunk in range(a.chunks):
        whole = add_part(whole, a.parts + (row * a.chunks + chunk) * 3)
    write_summary(whole, a.peak + row, a.logsumexp + row, a.entropy + row)


def head_topk(
    hidden: Tensor,
    inputs: Tensor,
    weight: PanelWeight | Tensor,
    size: int,
    masks: Masks | None,
    best: Candidates,
    summary: Summary,
    threads: int,
) -> list[Launch]:
    rows, depth = hidden.shape
    k = best.ids.shape[1]
    chunks = -(-size // CHUNK)
    strips = min(chunks, 6 * threads)
    panels: Pointer
    matrix: Pointer
    if isinstance(weight, PanelWeight):
        panels = panels_of(weight)
        panel_size = weight.panel_size
        matrix = Absent(torch.float32 if weight.scheme else weight.data.dtype)
        matrix_stride = 0
    else:
        panels = Absent(weight.dtype)
        panel_size = 0
        matrix = weight
        matrix_stride = weight.stride(0)
    arguments = _HeadArgs(
        inputs=inputs,
        input_stride=inputs.stride(0),
        input_pitch=inputs.stride(-2),
        panels=panels,
        panel_size=panel_size,
        hidden=hidden,
        matrix=matrix,
        matrix_stride=matrix_stride,
        bits=masks.bits if masks else Absent(torch.int32),
        mask_of_row=masks.of_row if masks else Absent(torch.int32),
        words=masks.bits.stride(0) if masks else 0,
        heaps=torch.empty(rows, strips, k, dtype=torch.int64),
        parts=torch.empty(rows, chunks, 3, dtype=torch.float32),
        values=best.values,
        ids=best.ids,
        peak=summary.peak,
        logsumexp=summary.logsumexp,
        entropy=summary.entropy,
        rows=rows,
        depth=depth,
        size=size,
        k=k,
        strips=strips,
        chunks=chunks,
    )
    tasks = -(-rows // _ROW_BLOCK) * strips
    return [Launch(_head, tasks, arguments), Launch(_merge_strips, rows, arguments)]
