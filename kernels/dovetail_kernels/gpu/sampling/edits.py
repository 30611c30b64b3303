"""Kernels that apply token masks, penalties and biases to logits, in place."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.sampling import Changes, Masks, PenaltyCounts

_BLOCK_SIZE = 1024


@triton.jit
def is_allowed(bitmask_ptr: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read each token's bit in a bitmask. Where `mask` is false, the token counts as allowed."""
    words = tl.load(bitmask_ptr + tokens // 32, mask=mask, other=-1)
    return (words >> (tokens % 32)) & 1 != 0


@triton.jit
def _apply_bitmask_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    bitmasks_ptr: tl.tensor,
    stride_bitmasks: int,
    bitmask_ids_ptr: tl.tensor,
    BLOCK_V: tl.constexpr,
) -> None:
    """`logits[row, token] = -inf` where the token's bit in `bitmasks[bitmask_ids[row]]` is 0."""
    row = tl.program_id(0).to(tl.int64)
    bitmask_id = tl.load(bitmask_ids_ptr + row).to(tl.int64)
    if bitmask_id >= 0:
        offs_v = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
        bitmask_ptr = bitmasks_ptr + bitmask_id * stride_bitmasks
        allowed = is_allowed(bitmask_ptr, offs_v, offs_v < vocab_size)
        tl.store(logits_ptr + row * stride_logits + offs_v, float("-inf"), mask=~allowed)


def mask(logits: Tensor, masks: Masks) -> None:
    rows, vocab_size = logits.shape
    grid = (rows, triton.cdiv(vocab_size, _BLOCK_SIZE))
    _apply_bitmask_kernel[grid](
        logits,
        logits.stride(0),
        vocab_size,
        masks.bits,
        masks.bits.stride(0),
        masks.of_row,
        BLOCK_V=_BLOCK_SIZE,
    )


@triton.jit
def _repetition_penalty(logits: tl.tensor, penalty: tl.tensor) -> tl.tensor:
    return tl.where(logits > 0.0, tl.div_rn(logits, penalty), logits * penalty)


@triton.jit(do_not_specialize=["num_changes"])
def _apply_changes_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    rows_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    penalties_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    num_changes: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`x = (x / penalty if x > 0 else x * penalty) + shift`, for each listed row and token."""
    offs = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offs < num_changes
    rows = tl.load(rows_ptr + offs, mask=mask, other=0).to(tl.int64)
    tokens = tl.load(tokens_ptr + offs, mask=mask, other=0)
    logit_ptrs = logits_ptr + (rows * stride_logits + tokens)
    logits = tl.load(logit_ptrs, mask=mask, other=0.0)
    penalties = tl.load(penalties_ptr + offs, mask=mask, other=1.0)
    logits = _repetition_penalty(logits, penalties)
    logits += tl.load(shifts_ptr + offs, mask=mask, other=0.0)
    tl.store(logit_ptrs, logits, mask=mask)


def change(logits: Tensor, changes: Changes) -> None:
    num_changes = changes.ids.shape[0]
    grid = (triton.cdiv(num_changes, _BLOCK_SIZE),)
    _apply_changes_kernel[grid](
        logits,
        logits.stride(0),
        changes.rows,
        changes.ids,
        changes.penalties,
        changes.shifts,
        num_changes,
        BLOCK_SIZE=_BLOCK_SIZE,
    )


@triton.jit(do_not_specialize=["stride_logits"])
def _apply_penalties_kernel(
    logits_ptr: tl.tensor,
    stride_logits: int,
    vocab_size: int,
    counts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    repetition_ptr: tl.tensor,
    frequency_ptr: tl.tensor,
    presence_ptr: tl.tensor,
    BLOCK_V: tl.constexpr,
) -> None:
    """The repetition penalty, and then `x -= frequency * n + presence * (n > 0)`.

    `counts` is `[slots, vocab_size]`: a token's count `n` in the output, plus a half if it is in
    the prompt.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    if slot >= 0:
        offs_v = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
        count_ptrs = counts_ptr + slot * vocab_size + offs_v
        counts = tl.load(count_ptrs, mask=offs_v < vocab_size, other=0.0)
        logit_ptrs = logits_ptr + row * stride_logits + offs_v
        seen = counts > 0.0
        logits = tl.load(logit_ptrs, mask=seen, other=0.0)
        repetition = tl.load(repetition_ptr + row)
        output_counts = counts.to(tl.int32).to(tl.float64)
        shifts = -tl.load(frequency_ptr + row) * output_counts
        shifts -= tl.load(presence_ptr + row) * tl.minimum(output_counts, 1.0)
        logits = _repetition_penalty(logits, repetition)
        tl.store(logit_ptrs, logits + shifts.to(tl.float32), mask=seen)


def penalise(logits: Tensor, penalties: PenaltyCounts) -> None:
    rows, vocab_size = logits.shape
    grid = (rows, triton.cdiv(vocab_size, _BLOCK_SIZE))
    _apply_penalties_kernel[grid](
        logits,
        logits.stride(0),
        vocab_size,
        penalties.counts,
        penalties.slots,
        penalties.repetition,
        penalties.frequency,
        penalties.presence,
        BLOCK_V=_BLOCK_SIZE,
    )
