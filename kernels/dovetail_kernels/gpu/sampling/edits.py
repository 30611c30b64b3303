"""Kernels that apply token masks, penalties and biases to logits, in place."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.interface.sampling import Changes, Masks, PenaltyCounts

_BLOCK = 1024


@triton.jit
def is_allowed(bits: tl.tensor, tokens: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Read each token's bit in a mask. Where `inside` is false, the token counts as allowed."""
    return (tl.load(bits + tokens // 32, inside, -1) >> (tokens % 32)) & 1 != 0


@triton.jit
def _mask(
    logits: tl.tensor,
    stride: int,
    size: int,
    bits: tl.tensor,
    words: int,
    mask_of_row: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    mask = tl.load(mask_of_row + row).to(tl.int64)
    if mask >= 0:
        tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        allowed = is_allowed(bits + mask * words, tokens, tokens < size)
        tl.store(logits + row * stride + tokens, float("-inf"), ~allowed)


def mask(logits: Tensor, masks: Masks) -> None:
    rows, size = logits.shape
    _mask[(rows, triton.cdiv(size, _BLOCK))](
        logits, logits.stride(0), size, masks.bits, masks.bits.stride(0), masks.of_row, _BLOCK
    )


@triton.jit(do_not_specialize=["count"])
def _change(
    logits: tl.tensor,
    stride: int,
    rows: tl.tensor,
    ids: tl.tensor,
    penalties: tl.tensor,
    shifts: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    places = tl.load(rows + at, inside, 0).to(tl.int64) * stride + tl.load(ids + at, inside, 0)
    logit = tl.load(logits + places, inside, 0.0)
    penalty = tl.load(penalties + at, inside, 1.0)
    penalised = tl.where(logit > 0.0, tl.div_rn(logit, penalty), logit * penalty)
    tl.store(logits + places, penalised + tl.load(shifts + at, inside, 0.0), inside)


def change(logits: Tensor, changes: Changes) -> None:
    count = len(changes.ids)
    _change[(triton.cdiv(count, _BLOCK),)](logits, logits.stride(0), *changes, count, _BLOCK)


@triton.jit(do_not_specialize=["stride"])
def _penalise(
    logits: tl.tensor,
    stride: int,
    size: int,
    counts: tl.tensor,
    slots: tl.tensor,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot >= 0:
        tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        count = tl.load(counts + slot * size + tokens, tokens < size, 0.0)
        places = logits + row * stride + tokens
        seen = count > 0.0
        logit = tl.load(places, seen, 0.0)
        penalty = tl.load(repetition + row)
        times = count.to(tl.int32).to(tl.float64)
        shift = -tl.load(frequency + row) * times - tl.load(presence + row) * tl.minimum(times, 1.0)
        penalised = tl.where(logit > 0.0, tl.div_rn(logit, penalty), logit * penalty)
        tl.store(places, penalised + shift.to(tl.float32), seen)


def penalise(logits: Tensor, penalties: PenaltyCounts) -> None:
    rows, size = logits.shape
    _penalise[(rows, triton.cdiv(size, _BLOCK))](logits, logits.stride(0), size, *penalties, _BLOCK)
