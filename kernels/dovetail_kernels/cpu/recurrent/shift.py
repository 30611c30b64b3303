"""Gives each row the one before it in its sequence, which may be from an earlier step."""

from typing import NamedTuple

from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, inline
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import copy
from dovetail_kernels.interface.recurrent import (
    COLUMNS,
    COUNT,
    INPUTS_KEPT,
    ROW,
    SOURCE,
    START,
    TARGET,
    StateBatch,
)


class _ShiftArgs(NamedTuple):
    x: Pointer
    history: Pointer
    sequences: Pointer
    snapshots: Pointer
    out: Pointer
    width: int


@inline
def _kept(a: _ShiftArgs, state: int, position: int) -> Pointer:
    return a.history + (state * INPUTS_KEPT + position % INPUTS_KEPT) * a.width


@entry_point
def _shift(arguments: Pointer, sequence: int) -> None:
    a = arguments[0]
    s = a.sequences + sequence * COLUMNS
    for i in range(s[COUNT]):
        row = s[ROW] + i
        position = s[START] + i
        x = a.x + row * a.width
        out = a.out + row * a.width
        if position == 0:
            for column in range(a.width):
                out[column] = 0.0
        else:
            copy(x + -a.width if i else _kept(a, s[SOURCE], position - 1), out, a.width)
        if a.snapshots[row] >= 0:
            copy(out, _kept(a, a.snapshots[row], position - 1), a.width)
        if i == 0:
            copy(out, _kept(a, s[TARGET], position - 1), a.width)
        if s[COUNT] - i <= INPUTS_KEPT:
            copy(x, _kept(a, s[TARGET], position), a.width)


def shift(x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> Launch:
    arguments = _ShiftArgs(x, history, batch.sequences, batch.snapshots, out, x.shape[1])
    return Launch(_shift, len(batch.sequences), arguments)
