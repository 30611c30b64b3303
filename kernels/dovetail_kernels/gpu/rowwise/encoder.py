"""The operations of encoders and embedders: LayerNorm, GELU and pooling."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.rowwise import Norm

_BLOCK = 1024
_POOLED_ROWS = 32
_POOLED_COLUMNS = 64


@triton.jit
def _layer_norm(
    x: tl.tensor,
    add: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    values += tl.load(add + places, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    normed = centred / tl.sqrt(tl.sum(centred * centred) / WIDTH + eps)
    normed = normed * tl.load(weight + columns, inside, 0.0) + tl.load(bias + columns, inside, 0.0)
    tl.store(x + places, normed.to(x.dtype.element_ty), inside)


def layer_norm(x: Tensor, norm: Norm, bias: Tensor, add: Tensor) -> None:
    rows, width = x.shape
    _layer_norm[(rows,)](x, add, norm.weight, bias, norm.eps, width, triton.next_power_of_2(width))


@triton.jit
def _gelu(x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(places, columns < WIDTH, 0.0).to(tl.float32)
    result = 0.5 * values * (1.0 + tl.erf(values * 0.7071067811865476))
    tl.store(places, result.to(x.dtype.element_ty), columns < WIDTH)


def gelu(x: Tensor) -> None:
    _gelu[(len(x), triton.cdiv(x.shape[1], _BLOCK))](x, x.shape[1], _BLOCK)


@triton.jit
def _pool(
    x: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.load(spans + 2 * index).to(tl.int64)
    count = tl.load(spans + 2 * index + 1)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns < WIDTH)
        sums += tl.load(x + (first + rows) * WIDTH + columns, inside, 0.0).to(tl.float32)
    mean = tl.sum(sums, 0) / count
    tl.store(out + index * WIDTH + columns, mean.to(out.dtype.element_ty), columns < WIDTH)


def pool(x: Tensor, spans: Tensor, out: Tensor) -> None:
    grid = len(out), triton.cdiv(x.shape[1], _POOLED_COLUMNS)
    _pool[grid](x, spans, out, x.shape[1], _POOLED_ROWS, _POOLED_COLUMNS)
