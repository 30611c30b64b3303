"""The gated delta net: a causal convolution, and then a recurrence that goes token by token.

With `S` the state before a token, `δ = β(v − decay·Sᵀk)` and the output is `decay·Sᵀq + (k·q)δ`.
The update `S ← decay·S + k ⊗ δ` waits for the next token, so one pass over `S` serves both. The
columns of `S` are independent, and are stored in strips that stay in the first-level cache.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.rowwise.decoder import normalise
from dovetail_kernels.cpu.runtime.memory import Arena
from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, function, inline, stack
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    Vector,
    copy,
    fma,
    load,
    sigmoid,
    splat,
    store,
    total,
)
from dovetail_kernels.interface.recurrent import (
    COLUMNS,
    COUNT,
    INPUTS_KEPT,
    MAX_DELTA_DIM,
    MAX_UNSETTLED,
    ROW,
    SETTLED,
    SETTLES,
    SOURCE,
    START,
    TAPS,
    TARGET,
    DeltaShape,
    DeltaStates,
    DeltaWeights,
    StateBatch,
)

_STRIP = 2 * WIDTH
_STRIP_SIZE = MAX_DELTA_DIM * _STRIP
_LEAST_LOG_DECAY = -40.0  # A smaller decay counts as zero, since denormal products are slow.


def new_states(arena: Arena, count: int, shape: DeltaShape) -> DeltaStates:
    heads = shape.value_heads
    strips = -(-shape.value_dim // _STRIP)
    return DeltaStates(
        arena.zeros((count, heads, strips, shape.key_dim, _STRIP), torch.float32),
        arena.zeros((count, heads, MAX_UNSETTLED, shape.update_size), torch.float32),
        arena.zeros((count, INPUTS_KEPT, shape.channels), torch.float32),
        shape,
    )


class _DeltaArgs(NamedTuple):
    projected: Pointer
    mixed: Pointer
    out: Pointer
    taps: Pointer
    rates: Pointer
    biases: Pointer
    norm: Pointer
    matrices: Pointer
    log: Pointer
    inputs: Pointer
    sequences: Pointer
    snapshots: Pointer
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: int
    channels: int
    fused_width: int
    mixed_width: int
    eps: float


@inline
def _dot(a: Pointer, b: Pointer, count: int) -> float:
    sums = splat(0.0)
    for i in range(0, count, WIDTH):
        sums = fma(load(a + i, count - i, 0.0), load(b + i, count - i, 0.0), sums)
    return total(sums)


@inline
def _kept_input(a: _DeltaArgs, state: int, position: int) -> Pointer:
    return a.inputs + (state * INPUTS_KEPT + position % INPUTS_KEPT) * a.channels


@inline
def _input(a: _DeltaArgs, s: Pointer, position: int) -> Pointer:
    if position < s[START]:
        return _kept_input(a, s[SOURCE], position)
    return a.projected + (s[ROW] + position - s[START]) * a.fused_width


@inline
def _write_gates(a: _DeltaArgs, row: int, head: int) -> None:
    given = a.projected + ((row + 1) * a.fused_width - 2 * a.value_heads + head)
    gates = a.mixed + (row * a.mixed_width + a.channels + head)
    gates[0] = 1.0 / (1.0 + math.exp(-np.float64(given[0])))
    x = np.float64(given[a.value_heads]) + a.biases[head]
    log_decay = a.rates[head] * (max(x, 0.0) + math.log1p(math.exp(-abs(x))))
    gates[a.value_heads] = 0.0 if log_decay < _LEAST_LOG_DECAY else math.exp(log_decay)


@entry_point
def _convolve(arguments: Pointer, task: int) -> None:
    """A task takes one head of one sequence's queries, keys or values."""
    a = arguments[0]
    sequence, head = divmod(task, 2 * a.key_heads + a.value_heads)
    s = a.sequences + sequence * COLUMNS
    value_head = head - 2 * a.key_heads
    if s[COUNT] == 0:
        return
    start = s[START]
    end = s[START] + s[COUNT]
    first = min(head, 2 * a.key_heads) * a.key_dim + max(value_head, 0) * a.value_dim
    dim = a.key_dim if value_head < 0 else a.value_dim
    for position in range(start, end):
        row = s[ROW] + position - start
        oldest = max(position + 1 - TAPS, 0)
        mixed = a.mixed + (row * a.mixed_width + first)
        for i in range(0, dim, WIDTH):
            sums = splat(0.0)
            for p in range(oldest, position + 1):
                tap = a.taps + ((TAPS - 1 - position + p) * a.channels + first + i)
                x = load(_input(a, s, p) + (first + i), dim - i, 0.0)
                sums = fma(x, load(tap, dim - i, 0.0), sums)
            store(mixed + i, dim - i, sums * sigmoid(sums))
        if value_head < 0:
            squares = (_dot(mixed, mixed, dim) + 1e-6) * (dim if head < a.key_heads else 1)
            inverse = 1.0 / np.sqrt(squares)
            for i in range(0, dim, WIDTH):
                store(mixed + i, dim - i, load(mixed + i, dim - i, 0.0) * inverse)
        else:
            _write_gates(a, row, value_head)
        if a.snapshots[row] >= 0:
            for p in range(oldest, position):
                copy(_input(a, s, p) + first, _kept_input(a, a.snapshots[row], p) + first, dim)
    lacking = start if s[SOURCE] == s[TARGET] else max(start + 1 - TAPS, 0)
    for p in range(max(lacking, end - INPUTS_KEPT), end):
        copy(_input(a, s, p) + first, _kept_input(a, s[TARGET], p) + first, dim)


@inline
def _update_and_read(
    strips: tuple[Pointer, Pointer],
    update: tuple[float, Pointer, Vector, Vector],
    key: Pointer,
    query: Pointer,
    dim: int,
) -> tuple[Vector, Vector, Vector, Vector]:
    """Copy a strip with `update` applied, and give both halves of its `Sᵀk` and `Sᵀq`."""
    source, target = strips
    decay, last_key, low_delta, high_delta = update
    key_low = key_high = query_low = query_high = splat(0.0)
    for i in range(dim):
        at = i * _STRIP
        low = fma(low_delta, last_key[i], load(source + at, WIDTH, 0.0) * decay)
        high = fma(high_delta, last_key[i], load(source + (at + WIDTH), WIDTH, 0.0) * decay)
        store(target + at, WIDTH, low)
        store(target + (at + WIDTH), WIDTH, high)
        key_low = fma(low, key[i], key_low)
        key_high = fma(high, key[i], key_high)
        query_low = fma(low, query[i], query_low)
        query_high = fma(high, query[i], query_high)
    return key_low, key_high, query_low, query_high


@function
def _run_strip(a: _DeltaArgs, s: Pointer, head: int, column: int) -> None:
    scratch = stack(_STRIP_SIZE, np.float32)
    dim = a.key_dim
    left = a.value_dim - column
    size = dim * _STRIP
    strips = (a.value_dim + _STRIP - 1) // _STRIP
    matrices = a.matrices + (head * strips + column // _STRIP) * size
    state_size = a.value_heads * strips * size
    entry_size = dim + a.value_dim + 1
    log = a.log + (s[TARGET] * a.value_heads + head) * MAX_UNSETTLED * entry_size
    key_head = head % a.key_heads if a.tiled else head // (a.value_heads // a.key_heads)
    start = s[START]
    source = matrices + s[SOURCE] * state_size
    if s[SETTLED] == 0:
        source = scratch
        for i in range(0, size, WIDTH):
            store(scratch + i, WIDTH, splat(0.0))
    # This update changes nothing. It stands in where the first row follows a settled token.
    update = np.float32(1.0), a.mixed + s[ROW] * a.mixed_width, splat(0.0), splat(0.0)
    for position in range(min(s[SETTLED] + 1, start), start + s[COUNT]):
        if s[SETTLED] < position <= start:
            entry = log + (position - 1) % MAX_UNSETTLED * entry_size
            deltas = entry + (dim + column)
            low = load(deltas, left, 0.0)
            high = load(deltas + WIDTH, left - WIDTH, 0.0)
            update = entry[entry_size - 1], entry, low, high
        row = s[ROW] + max(position - start, 0)
        mixed = a.mixed + row * a.mixed_width
        query = mixed + key_head * dim
        key = mixed + (a.key_heads + key_head) * dim
        target = matrices + s[TARGET] * state_size if position <= s[SETTLES] else scratch
        read = _update_and_read((source, target), update, key, query, dim)
        source = target
        if position < start:
            continue
        if a.snapshots[row] >= 0:
            copy(source, matrices + a.snapshots[row] * state_size, size)
        beta = mixed[a.channels + head]
        decay = mixed[a.channels + a.value_heads + head]
        values = mixed + (2 * a.key_heads * dim + head * a.value_dim + column)
        low = fma(read[0], -decay, load(values, left, 0.0)) * beta
        high = fma(read[1], -decay, load(values + WIDTH, left - WIDTH, 0.0)) * beta
        out = a.out + ((row * a.value_heads + head) * a.value_dim + column)
        overlap = _dot(key, query, dim)
        store(out, left, fma(low, overlap, read[2] * decay))
        store(out + WIDTH, left - WIDTH, fma(high, overlap, read[3] * decay))
        update = decay, key, low, high
        if position >= s[SETTLES]:
            entry = log + position % MAX_UNSETTLED * entry_size
            store(entry + (dim + column), left, low)
            store(entry + (dim + column + WIDTH), left - WIDTH, high)
            if left <= _STRIP:  # The other strips have finished with what this overwrites.
                copy(key, entry, dim)
                entry[entry_size - 1] = decay


@entry_point
def _recur(arguments: Pointer, task: int) -> None:
    """A task takes one value head of one sequence."""
    a = arguments[0]
    sequence, head = divmod(task, a.value_heads)
    s = a.sequences + sequence * COLUMNS
    dim = a.value_dim
    if s[COUNT] == 0:
        return
    for column in range(0, dim, _STRIP):
        _run_strip(a, s, head, column)
    for row in range(s[ROW], s[ROW] + s[COUNT]):
        out = a.out + (row * a.value_heads + head) * dim
        gates = a.projected + (row * a.fused_width + a.channels + head * dim)
        normalise(out, a.norm, a.eps, dim, out)
        for i in range(0, dim, WIDTH):
            gate = load(gates + i, dim - i, 0.0)
            store(out + i, dim - i, load(out + i, dim - i, 0.0) * (gate * sigmoid(gate)))


def delta_net(
    projected: Tensor,
    weights: DeltaWeights,
    batch: StateBatch,
    states: DeltaStates,
    scratch: Tensor,
    out: Tensor,
) -> tuple[Launch, Launch]:
    shape = states.shape
    sequences = len(batch.sequences)
    arguments = _DeltaArgs(
        projected=projected,
        mixed=scratch,
        out=out,
        taps=weights.taps,
        rates=weights.rates,
        biases=weights.biases,
        norm=weights.norm,
        matrices=states.matrices,
        log=states.log,
        inputs=states.inputs,
        sequences=batch.sequences,
        snapshots=batch.snapshots,
        key_heads=shape.key_heads,
        value_heads=shape.value_heads,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        tiled=int(shape.tiled),
        channels=shape.channels,
        fused_width=shape.fused_width,
        mixed_width=shape.scratch_width,
        eps=weights.eps,
    )
    return (
        Launch(_convolve, sequences * (2 * shape.key_heads + shape.value_heads), arguments),
        Launch(_recur, sequences * shape.value_heads, arguments),
    )
