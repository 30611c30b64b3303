"""The gated delta net: a causal convolution, a recurrence that goes token by token, and a norm.

A program of the recurrence holds one head's `[value_dim, key_dim]` state in its registers, so a
step reads and writes that state once, however many rows the sequence has.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.recurrent.states import (
    COLUMNS,
    COUNT,
    KEPT,
    LOGGED,
    ROW,
    SETTLED,
    SETTLES,
    SOURCE,
    START,
    TARGET,
    kept,
)
from dovetail_kernels.interface import recurrent
from dovetail_kernels.interface.recurrent import DeltaShape, DeltaStates, DeltaWeights, StateBatch


def new_states(count: int, shape: DeltaShape, device: torch.device) -> DeltaStates:
    heads = shape.value_heads
    return DeltaStates(
        torch.empty(count, heads, shape.value_dim, shape.key_dim, device=device),
        torch.empty(count, heads, recurrent.MAX_UNSETTLED, shape.update_size, device=device),
        torch.empty(count, recurrent.INPUTS_KEPT, shape.channels, device=device),
        shape,
    )


@triton.jit
def _convolve(
    projected: tl.tensor,
    mixed: tl.tensor,
    taps: tl.tensor,
    inputs: tl.tensor,
    sequences: tl.tensor,
    snapshots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one head of one sequence's queries, keys or values."""
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    s = sequences + tl.program_id(0) * COLUMNS
    head = tl.program_id(1)
    count = tl.load(s + COUNT)
    if count == 0:
        return
    start = tl.load(s + START)
    source = tl.load(s + SOURCE)
    target = tl.load(s + TARGET)
    is_value = head >= 2 * KEY_HEADS
    first = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM
    columns = first + tl.maximum(head - 2 * KEY_HEADS, 0) * VALUE_DIM + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < tl.where(is_value, VALUE_DIM, KEY_DIM)
    inputs += columns
    w0 = tl.load(taps + columns, inside, 0.0)
    w1 = tl.load(taps + channels + columns, inside, 0.0)
    w2 = tl.load(taps + 2 * channels + columns, inside, 0.0)
    w3 = tl.load(taps + 3 * channels + columns, inside, 0.0)
    x0 = tl.load(kept(inputs, source, start - 3, channels), inside & (start > 2), 0.0)
    x1 = tl.load(kept(inputs, source, start - 2, channels), inside & (start > 1), 0.0)
    x2 = tl.load(kept(inputs, source, start - 1, channels), inside & (start > 0), 0.0)
    tl.debug_barrier()  # Several threads may hold copies of a value that is about to be replaced.
    tl.store(kept(inputs, target, start - 3, channels), x0, inside & (count + 3 <= KEPT))
    tl.store(kept(inputs, target, start - 2, channels), x1, inside & (count + 2 <= KEPT))
    tl.store(kept(inputs, target, start - 1, channels), x2, inside & (count + 1 <= KEPT))
    first_row = tl.load(s + ROW).to(tl.int64)
    for i in range(count):
        row = first_row + i
        position = start + i
        snapshot = tl.load(snapshots + row)
        if snapshot >= 0:
            tl.store(kept(inputs, snapshot, position - 3, channels), x0, inside)
            tl.store(kept(inputs, snapshot, position - 2, channels), x1, inside)
            tl.store(kept(inputs, snapshot, position - 1, channels), x2, inside)
        given = projected + row * (channels + VALUE_HEADS * (VALUE_DIM + 2))
        x3 = tl.load(given + columns, inside, 0.0).to(tl.float32)
        tl.store(kept(inputs, target, position, channels), x3, inside & (count - i <= KEPT))
        y = tl.fma(x3, w3, tl.fma(x2, w2, tl.fma(x1, w1, x0 * w0)))
        y = y / (1.0 + tl.exp(-y))
        squares = (tl.sum(y * y) + 1e-6) * tl.where(head < KEY_HEADS, KEY_DIM, 1)
        y *= tl.where(is_value, 1.0, 1.0 / tl.sqrt(squares))
        tl.store(mixed + row * (channels + 2 * VALUE_HEADS) + columns, y, inside)
        x0 = x1
        x1 = x2
        x2 = x3


@triton.jit
def _updated(state: tl.tensor, decay: tl.tensor, key: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """The fused product is explicit, so that a logged update rounds as a fresh one does."""
    rows, columns = tl.broadcast(delta[:, None], key[None, :])
    return tl.fma(rows, columns, state * decay)


@triton.jit
def _recur(
    projected: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    matrices: tl.tensor,
    log: tl.tensor,
    sequences: tl.tensor,
    snapshots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """A program takes one value head of one sequence. Its outputs replace its values in `mixed`."""
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    state_size: tl.constexpr = VALUE_HEADS * VALUE_DIM * KEY_DIM
    entry_size: tl.constexpr = KEY_DIM + VALUE_DIM + 1
    s = sequences + tl.program_id(0) * COLUMNS
    head = tl.program_id(1)
    count = tl.load(s + COUNT)
    if count == 0:
        return
    start = tl.load(s + START)
    settled = tl.load(s + SETTLED)
    settles = tl.load(s + SETTLES)
    source = tl.load(s + SOURCE).to(tl.int64)
    target = tl.load(s + TARGET).to(tl.int64)
    ks = tl.arange(0, KEY_BLOCK)
    vs = tl.arange(0, VALUE_BLOCK)
    in_key = ks < KEY_DIM
    in_value = vs < VALUE_DIM
    inside = in_value[:, None] & in_key[None, :]
    places = vs[:, None] * KEY_DIM + ks[None, :]
    matrices += head * VALUE_DIM * KEY_DIM
    log += (target * VALUE_HEADS + head) * LOGGED * entry_size
    state = tl.load(matrices + source * state_size + places, inside & (settled > 0), 0.0)
    tl.debug_barrier()  # Here and below, every thread has read what is written next.
    for i in range(start - settled):
        position = settled + i
        if position == settles:
            tl.store(matrices + target * state_size + places, state, inside)
        entry = log + position % LOGGED * entry_size
        key = tl.load(entry + ks, in_key, 0.0)
        delta = tl.load(entry + KEY_DIM + vs, in_value, 0.0)
        state = _updated(state, tl.load(entry + entry_size - 1), key, delta)

    key_head = head % KEY_HEADS if TILED else head // (VALUE_HEADS // KEY_HEADS)
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)
    first_row = tl.load(s + ROW).to(tl.int64)
    for i in range(count):
        row = first_row + i
        snapshot = tl.load(snapshots + first_row + i)
        if start + i == settles:
            tl.store(matrices + target * state_size + places, state, inside)
        if snapshot >= 0:
            tl.store(matrices + snapshot.to(tl.int64) * state_size + places, state, inside)
        given = projected + (row + 1) * (channels + VALUE_HEADS * (VALUE_DIM + 2)) + head
        beta = 1.0 / (1.0 + tl.exp(-tl.load(given - 2 * VALUE_HEADS).to(tl.float32)))
        decay = tl.exp(rate * _softplus(tl.load(given - VALUE_HEADS).to(tl.float32) + bias))
        x = mixed + row * (channels + 2 * VALUE_HEADS)
        query = tl.load(x + key_head * KEY_DIM + ks, in_key, 0.0)
        key = tl.load(x + (KEY_HEADS + key_head) * KEY_DIM + ks, in_key, 0.0)
        values = x + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + vs
        delta = beta * (tl.load(values, in_value, 0.0) - decay * tl.sum(state * key[None, :], 1))
        state = _updated(state, decay, key, delta)
        tl.debug_barrier()
        tl.store(values, tl.sum(state * query[None, :], 1), in_value)
        if start + i >= settles:
            logged = log + (start + i) % LOGGED * entry_size
            tl.store(logged + ks, key, in_key)
            tl.store(logged + KEY_DIM + vs, delta, in_value)
            tl.store(logged + entry_size - 1, decay)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A series takes over where adding one would lose most of the exponential's bits."""
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def _gated_norm(
    projected: tl.tensor,
    mixed: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    places = heads * DIM + columns
    inside = (heads < HEADS) & (columns < DIM)
    outputs = mixed + row * (CHANNELS + 2 * HEADS) + CHANNELS - HEADS * DIM
    gates = projected + row * (CHANNELS + HEADS * (DIM + 2)) + CHANNELS
    x = tl.load(outputs + places, inside, 0.0)
    gate = tl.load(gates + places, inside, 0.0).to(tl.float32)
    inverse = 1.0 / tl.sqrt(tl.sum(x * x, 1) / DIM + eps)
    normed = x * inverse[:, None] * tl.load(norm + columns, columns < DIM, 0.0)
    gated = normed * (gate / (1.0 + tl.exp(-gate)))
    tl.store(out + row * HEADS * DIM + places, gated.to(out.dtype.element_ty), inside)


def delta_net(
    projected: Tensor,
    weights: DeltaWeights,
    batch: StateBatch,
    states: DeltaStates,
    scratch: Tensor,
    out: Tensor,
) -> None:
    shape = states.shape
    sequences = len(batch.sequences)
    head_block = 8
    sizes = shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim
    key_block, value_block = map(triton.next_power_of_2, sizes[2:])
    _convolve[(sequences, 2 * shape.key_heads + shape.value_heads)](
        *(projected, scratch, weights.taps, states.inputs, batch.sequences, batch.snapshots),
        *(*sizes, max(key_block, value_block)),
        num_warps=1,
    )
    _recur[(sequences, shape.value_heads)](
        *(projected, scratch, weights.rates, weights.biases, states.matrices, states.log),
        *(batch.sequences, batch.snapshots, *sizes, shape.tiled, key_block, value_block),
        num_warps=8,
    )
    _gated_norm[(len(out), triton.cdiv(shape.value_heads, head_block))](
        *(projected, scratch, weights.norm, out, weights.eps),
        *(shape.channels, shape.value_heads, shape.value_dim, head_block, value_block),
    )
