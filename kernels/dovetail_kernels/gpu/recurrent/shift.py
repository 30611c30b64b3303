"""Gives each row the one before it in its sequence, which may be from an earlier step."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.recurrent.states import (
    COLUMNS,
    COUNT,
    KEPT,
    ROW,
    SOURCE,
    START,
    TARGET,
    kept,
)
from dovetail_kernels.interface.recurrent import StateBatch

_BLOCK = 128


@triton.jit
def _shift(
    x: tl.tensor,
    history: tl.tensor,
    sequences: tl.tensor,
    snapshots: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    s = sequences + tl.program_id(0) * COLUMNS
    count = tl.load(s + COUNT)
    if count == 0:
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    start = tl.load(s + START)
    target = tl.load(s + TARGET)
    history += columns
    last = tl.load(kept(history, tl.load(s + SOURCE), start - 1, WIDTH), inside & (start > 0), 0.0)
    tl.store(kept(history, target, start - 1, WIDTH), last, inside & (count < KEPT))
    first_row = tl.load(s + ROW).to(tl.int64)
    for i in range(count):
        places = (first_row + i) * WIDTH + columns
        snapshot = tl.load(snapshots + first_row + i)
        tl.store(out + places, last.to(out.dtype.element_ty), inside)
        if snapshot >= 0:
            tl.store(kept(history, snapshot, start + i - 1, WIDTH), last, inside)
        last = tl.load(x + places, inside, 0.0).to(tl.float32)
        tl.store(kept(history, target, start + i, WIDTH), last, inside & (count - i <= KEPT))


def shift(x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
    grid = len(batch.sequences), triton.cdiv(width := x.shape[1], _BLOCK)
    _shift[grid](x, history, batch.sequences, batch.snapshots, out, width, _BLOCK, num_warps=1)
