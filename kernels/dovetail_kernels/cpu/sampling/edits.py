"""Kernels that apply token masks, penalties and biases to logits, in place."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, function
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    flags_of,
    lane_bits,
    load,
    lowest_bit,
    store,
    where,
)
from dovetail_kernels.interface.sampling import Changes, Masks, PenaltyCounts

_CHANGES_PER_TASK = 8192


@function
def apply_mask(logits: Pointer, size: int, words: Pointer) -> None:
    for i in range(0, size, WIDTH):
        allowed = flags_of(words[i // 32] >> i % 32)
        store(logits + i, size - i, where(allowed, load(logits + i, size - i, 0.0), -np.inf))


class _MaskArgs(NamedTuple):
    logits: Pointer
    stride: int
    size: int
    bits: Pointer
    mask_of_row: Pointer
    words: int


@entry_point
def _mask(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    if a.mask_of_row[row] >= 0:
        apply_mask(a.logits + row * a.stride, a.size, a.bits + a.mask_of_row[row] * a.words)


def mask(logits: Tensor, masks: Masks) -> Launch:
    arguments = _MaskArgs(
        logits=logits,
        stride=logits.stride(0),
        size=logits.shape[1],
        bits=masks.bits,
        mask_of_row=masks.of_row,
        words=masks.bits.stride(0),
    )
    return Launch(_mask, len(logits), arguments)


class _ChangeArgs(NamedTuple):
    logits: Pointer
    stride: int
    rows: Pointer
    ids: Pointer
    penalties: Pointer
    shifts: Pointer
    length: int


@entry_point
def _change(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    for i in range(task * _CHANGES_PER_TASK, min((task + 1) * _CHANGES_PER_TASK, a.length)):
        place = a.logits + (a.rows[i] * a.stride + a.ids[i])
        logit = place[0]
        place[0] = (logit / a.penalties[i] if logit > 0 else logit * a.penalties[i]) + a.shifts[i]


def change(logits: Tensor, changes: Changes) -> Launch:
    count = len(changes.ids)
    tasks = -(-count // _CHANGES_PER_TASK)
    arguments = _ChangeArgs(
        logits=logits,
        stride=logits.stride(0),
        rows=changes.rows,
        ids=changes.ids,
        penalties=changes.penalties,
        shifts=changes.shifts,
        length=count,
    )
    return Launch(_change, tasks, arguments)


class _PenaliseArgs(NamedTuple):
    logits: Pointer
    stride: int
    size: int
    counts: Pointer
    slots: Pointer
    repetition: Pointer
    frequency: Pointer
    presence: Pointer


@entry_point
def _penalise(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    if a.slots[row] < 0:
        return
    logits = a.logits + row * a.stride
    counts = a.counts + a.slots[row] * a.size
    penalty = a.repetition[row]
    frequency = a.frequency[row]
    presence = a.presence[row]
    for start in range(0, a.size, WIDTH):
        is_seen = load(counts + start, a.size - start, 0.0) > 0.0
        seen = lane_bits(is_seen)
        if seen and frequency == 0.0 and presence == 0.0:
            values = load(logits + start, a.size - start, 0.0)
            edited = where(values > 0.0, values / penalty, values * penalty)
            store(logits + start, a.size - start, where(is_seen, edited, values))
            continue
        while seen:
            token = start + lowest_bit(seen)
            seen &= seen - 1
            logit = logits[token]
            times = int(counts[token])
            shift = np.float32(-frequency * times - presence * (times > 0))
            logits[token] = (logit / penalty if logit > 0 else logit * penalty) + shift


def penalise(logits: Tensor, penalties: PenaltyCounts) -> Launch:
    arguments = _PenaliseArgs(
        logits=logits,
        stride=logits.stride(0),
        size=logits.shape[1],
        counts=penalties.counts,
        slots=penalties.slots,
        repetition=penalties.repetition,
        frequency=penalties.frequency,
        presence=penalties.presence,
    )
    return Launch(_penalise, len(logits), arguments)
