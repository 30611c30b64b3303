"""Gives each row the one before it in its sequence, which may be from an earlier step."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.recurrent.states import (
    COLUMNS,
    COUNT,
    INPUTS_KEPT,
    ROW,
    SOURCE,
    START,
    TARGET,
    ring_slot,
)
from dovetail_kernels.interface.recurrent import StateBatch

_BLOCK_N = 128


@triton.jit
def _token_shift_kernel(
    x_ptr: tl.tensor,
    history_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`out[t] = x[t - 1]` within a sequence. `history` is a ring of its last rows."""
    seq_ptr = sequences_ptr + tl.program_id(0) * COLUMNS
    num_tokens = tl.load(seq_ptr + COUNT)
    if num_tokens == 0:
        return
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    start = tl.load(seq_ptr + START)
    target = tl.load(seq_ptr + TARGET)
    ring_ptrs = history_ptr + offs_n
    source = tl.load(seq_ptr + SOURCE)
    x = tl.load(ring_slot(ring_ptrs, source, start - 1, N), mask=mask & (start > 0), other=0.0)
    tl.store(ring_slot(ring_ptrs, target, start - 1, N), x, mask=mask & (num_tokens < INPUTS_KEPT))

    first_row = tl.load(seq_ptr + ROW).to(tl.int64)
    for i in range(num_tokens):
        offs = (first_row + i) * N + offs_n
        snapshot = tl.load(snapshots_ptr + first_row + i)
        tl.store(out_ptr + offs, x.to(out_ptr.dtype.element_ty), mask=mask)
        if snapshot >= 0:
            tl.store(ring_slot(ring_ptrs, snapshot, start + i - 1, N), x, mask=mask)
        x = tl.load(x_ptr + offs, mask=mask, other=0.0).to(tl.float32)
        is_kept = num_tokens - i <= INPUTS_KEPT
        tl.store(ring_slot(ring_ptrs, target, start + i, N), x, mask=mask & is_kept)


def shift(x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
    N = x.shape[1]
    grid = (batch.sequences.shape[0], triton.cdiv(N, _BLOCK_N))
    _token_shift_kernel[grid](
        x, history, batch.sequences, batch.snapshots, out, N=N, BLOCK_N=_BLOCK_N, num_warps=1
    )
