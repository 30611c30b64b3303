"""The Triton matmul, for float and quantised weights, with one order of summation for each weight.

K is cut into spans that depend on the weight's shape alone. Each span is summed from zero, and the
spans' sums are added in order, in fp32. For decode, each span has programs of its own (split-K),
since a narrow weight has too few tiles to fill a GPU, and a second kernel adds the sums. A program
can also do the same additions itself, which needs no scratch memory and gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels import screening
from dovetail_kernels.gpu.linear.quantised import constants, load_weights
from dovetail_kernels.gpu.linear.weight import TritonWeight

_FULL_WIDTH = 16384  # A weight with this many output features has tiles enough without a split.
_SPAN_UNIT = 512
_BLOCK = 1024
_MARKED = tl.constexpr(screening.GROUP)


class Tile(NamedTuple):
    """One program's share of a product."""

    rows: int
    columns: int
    step_bytes: int
    """How much of a row of activations one step of the loop over K reads."""
    warps: int
    split: bool = True
    """Whether a program sums one span of K, or all of them, which takes more registers."""


def span_of(weight: TritonWeight) -> int:
    """The length of the spans that a weight's K is cut into. The last may be shorter."""
    spans = triton.cdiv(_FULL_WIDTH, weight.whole_rows)
    return triton.cdiv(weight.in_features, spans * _SPAN_UNIT) * _SPAN_UNIT


@triton.jit
def _store(
    out: tl.tensor, sums: tl.tensor, bias: tl.tensor, columns: tl.tensor, size: int, mask: tl.tensor
) -> None:
    if bias is not None:
        sums += tl.load(bias + columns, columns < size, 0.0).to(tl.float32)
    tl.store(out + columns, sums.to(out.dtype.element_ty), mask)


@triton.jit
def add_products(
    sums: tl.tensor,
    inputs: tl.tensor,
    has_input: tl.tensor,
    weights: tl.tensor,
    has_weight: tl.tensor,
    start: int,
    end: int,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> tl.tensor:
    """Add a span of K, for the rows that `inputs` `[1, m]` and `weights` `[n, 1]` point to.

    The product is made transposed: tensor cores take their left operand from registers.
    """
    for first in range(start, end, STEP):
        down = first + tl.arange(0, STEP)[:, None]
        x = tl.load(inputs + down, has_input & (down < DEPTH), 0.0)
        if BITS == 0:
            across = first + tl.arange(0, STEP)[None, :]
            w = tl.load(weights + across, has_weight & (across < DEPTH), 0.0)
        else:
            w = load_weights(
                weights, has_weight, first, DEPTH, STEP, BITS, GROUP, BLOCK, CODE, SCALE_BYTES
            )
        sums = tl.dot(w.to(x.dtype), x, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["row_count"])
def _matmul(
    x: tl.tensor,
    matrix: tl.tensor,
    stride: int,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    row_count: int,
    size: int,
    marks: tl.tensor,
    groups: int,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> None:
    """Sum `SPANS` spans of one tile. `out` has `row_count` rows for each program on axis 2."""
    # Row blocks vary fastest, so that those which read the same weights run together.
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    starts = matrix + columns * stride
    present = columns < size
    if marks is not None:
        own = tl.program_id(1) * (COLUMNS // _MARKED) + tl.arange(0, COLUMNS // _MARKED)[:, None]
        if (
            tl.max(tl.load(marks + rows * groups + own, (own < groups) & (rows < row_count), 0))
            == 0
        ):
            tl.store(out + rows * out_stride + columns, float("-inf"), present & (rows < row_count))
            return
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for span in range(SPANS):
        start = (tl.program_id(2) * SPANS + span) * SPAN
        total += add_products(
            tl.zeros([COLUMNS, ROWS], tl.float32),
            x + rows * DEPTH,
            rows < row_count,
            starts,
            present,
            start,
            tl.minimum(start + SPAN, DEPTH),
            DEPTH,
            STEP,
            BITS,
            GROUP,
            BLOCK,
            CODE,
            SCALE_BYTES,
        )
    out += (tl.program_id(2) * row_count + rows) * out_stride
    _store(out, total, bias, columns, size, present & (rows < row_count))


@triton.jit
def _add_spans(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    size: int,
    SPANS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for span in tl.static_range(SPANS):
        total += tl.load(sums + (span * tl.num_programs(0) + row) * size + columns, columns < size)
    _store(out + row * out_stride, total, bias, columns, size, columns < size)


def matmul(
    x: Tensor, weight: TritonWeight, out: Tensor, tile: Tile, marks: Tensor | None = None
) -> None:
    """With `marks`, a tile that has no marked group is filled with -inf. It must not be split."""
    rows, size = out.shape
    span = span_of(weight)
    spans = triton.cdiv(weight.in_features, span)
    splits = spans if tile.split else 1
    sums = x.new_empty((splits * rows, size), dtype=torch.float32) if splits > 1 else out
    _matmul[(triton.cdiv(rows, tile.rows), triton.cdiv(size, tile.columns), splits)](
        *(x, weight.data, weight.data.stride(0), None if splits > 1 else weight.bias),
        *(sums, sums.stride(0), rows, size, marks, 0 if marks is None else marks.shape[1]),
        DEPTH=weight.in_features,
        SPAN=span,
        SPANS=spans // splits,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step_bytes // x.itemsize,
        **constants(weight.scheme),
        num_warps=tile.warps,
        num_stages=3 if weight.scheme else 4,
    )
    if splits > 1:
        _add_spans[(rows, triton.cdiv(size, _BLOCK))](
            sums, weight.bias, out, out.stride(0), size, splits, _BLOCK
        )
