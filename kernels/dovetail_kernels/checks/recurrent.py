"""Checks of the recurrent layers."""

from collections.abc import Iterator

import torch

from dovetail_kernels.checks.target import WIDTH, CheckTarget, Pairs
from dovetail_kernels.interface.recurrent import (
    INPUTS_KEPT,
    TAPS,
    DeltaShape,
    DeltaWeights,
    StateBatch,
)
from dovetail_kernels.reference import recurrent as reference

_DELTA = DeltaShape(key_heads=2, value_heads=4, key_dim=20, value_dim=40)


def _state_steps(target: CheckTarget) -> Iterator[tuple[slice, StateBatch]]:
    """A prompt, a step that takes three rows back, and a start from a snapshot, which is redone."""
    steps = [(0, 13, 0, 8, 0, 0), (10, 16, 8, 15, 0, 0), (6, 7, 6, 6, 1, 2), (6, 8, 6, 7, 2, 2)]
    for start, end, settled, settles, source, written in steps:
        sequences = torch.tensor([[0, end - start, start, settled, settles, source, written, 0]])
        snapshots = torch.tensor([1 if p == 6 and not start else -1 for p in range(start, end)])
        yield (
            slice(start, end),
            StateBatch(target.put(sequences.int()), target.put(snapshots.int())),
        )


def delta_net(target: CheckTarget) -> Pairs:
    heads = _DELTA.value_heads
    projected = target.activations(16, _DELTA.fused_width)
    taps = torch.randn(TAPS, _DELTA.channels)
    rates = -torch.rand(heads) / 2
    biases = torch.randn(heads)
    norm = torch.randn(_DELTA.value_dim)
    weights = DeltaWeights(taps, rates, biases, norm, 1e-3)
    on_device = DeltaWeights(
        target.put(taps), target.put(rates), target.put(biases), target.put(norm), 1e-3
    )
    expected = reference.delta_net(projected, _DELTA, weights)
    states = target.kernels.recurrent.new_states(3, _DELTA)
    for rows, batch in _state_steps(target):
        scratch = target.put(torch.zeros(len(batch.snapshots), _DELTA.scratch_width))
        out = target.blank(len(scratch), _DELTA.out_width)
        target.kernels.recurrent.delta_net(
            target.put(projected[rows]), on_device, batch, states, scratch, out
        )
        yield out, expected[rows]


def shift(target: CheckTarget) -> Pairs:
    x = target.activations(16, WIDTH)
    history = target.put(torch.full((3, INPUTS_KEPT, WIDTH), torch.nan))
    for rows, batch in _state_steps(target):
        out = target.blank(*x[rows].shape)
        target.kernels.recurrent.shift(target.put(x[rows]), batch, history, out)
        yield out, reference.shift(x)[rows]
