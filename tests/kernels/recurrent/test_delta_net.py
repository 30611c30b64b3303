"""The delta net gives the reference's outputs, with the same bits wherever its steps end."""

import pytest
import torch

from dovetail_kernels.interface.recurrent import (
    MAX_UNSETTLED,
    TAPS,
    DeltaShape,
    DeltaWeights,
    StateBatch,
)
from dovetail_kernels.reference import recurrent
from tests.kernels.tensors import activations, assert_matches, blank

ODD = DeltaShape(key_heads=1, value_heads=2, key_dim=20, value_dim=37)
LENGTH = 16


class Layer:
    def __init__(self, kernels, shape=ODD, dtype=torch.float32):
        heads = shape.value_heads
        tensors = {
            "taps": torch.randn(TAPS, shape.channels),
            "rates": -torch.randn(heads).abs() / 4,
            "biases": torch.randn(heads) * 3,
            "norm": torch.randn(shape.value_dim),
        }
        on_device = {name: tensor.to(kernels.device) for name, tensor in tensors.items()}
        self.kernels = kernels
        self.shape = shape
        self.dtype = dtype
        self.weights = DeltaWeights(**on_device, eps=1e-3)
        self.projected = self.random(LENGTH)
        self.expected = recurrent.delta_net(
            self.projected.cpu(), shape, DeltaWeights(**tensors, eps=1e-3)
        )
        self.states = kernels.recurrent.new_states(4, shape)
        for tensor in (self.states.matrices, self.states.log, self.states.inputs):
            tensor.fill_(torch.nan)  # What an earlier sequence left must not be read.

    def random(self, rows):
        return activations(self.kernels, self.dtype, rows, self.shape.fused_width)

    def step(self, *sequences, snapshots=()):
        """Each sequence is its rows, and then its columns from `START` on."""
        table = []
        row = 0
        for rows, *columns in sequences:
            table.append([row, len(rows), *columns, 0])
            row += len(rows)
        saved = [dict(snapshots).get(index, -1) for index in range(row)]
        projected = torch.cat([rows for rows, *_ in sequences])
        table.append([0] * 8)  # A sequence of padding.
        batch = StateBatch(
            sequences=torch.tensor(table, dtype=torch.int32, device=projected.device),
            snapshots=torch.tensor(saved, dtype=torch.int32, device=projected.device),
        )
        scratch = blank(projected, row, self.shape.scratch_width).float()
        out = blank(projected, row, self.shape.out_width)
        self.kernels.recurrent.delta_net(projected, self.weights, batch, self.states, scratch, out)
        return out

    def whole(self):
        return self.step((self.projected, 0, 0, LENGTH - 1, 3, 3))


@pytest.mark.parametrize(
    ("shape", "weight_dtype"),
    [
        (ODD, torch.bfloat16),
        (ODD, torch.float16),
        (ODD, torch.float32),
        (DeltaShape(2, 4, 8, 3, tiled=True), torch.float32),
        (DeltaShape(1, 1, 128, 128), torch.float32),
    ],
    ids=str,
)
def test_outputs_match_the_reference(kernels, shape, weight_dtype):
    """The delta net multiplies in fp32 under either precision."""
    layer = Layer(kernels, shape, weight_dtype)
    assert_matches(layer.whole(), layer.expected, inner_error=1e-5)


@pytest.mark.parametrize("chunk", [1, 13])
def test_chunks_beside_another_sequence_give_the_same_bits(kernels, chunk):
    layer = Layer(kernels)
    outputs = []
    for start in range(0, LENGTH, chunk):
        rows = layer.projected[start : start + chunk]
        ours = rows, start, max(start - 1, 0), start + len(rows) - 1, 0, 0
        outputs.append(layer.step((layer.random(1), 0, 0, 0, 1, 1), ours)[1:])
    assert torch.equal(torch.cat(outputs), layer.whole())


@pytest.mark.parametrize("accepted", [0, MAX_UNSETTLED - 1])
def test_a_state_holds_just_the_accepted_draft_tokens(kernels, accepted):
    layer = Layer(kernels)
    start = 6 + accepted
    whole = layer.whole()
    rows = torch.cat([layer.projected[:start], layer.random(MAX_UNSETTLED - 1 - accepted)])
    layer.step((rows, 0, 0, 5, 0, 0))
    # The first row is run twice, and the second before the first is settled.
    for position, settled, settles in [(0, 5, 0), (0, start, 0), (1, start, 0), (2, start, 1)]:
        at = start + position
        out = layer.step((layer.projected[at : at + 1], at, settled, start + settles, 0, 0))
        assert torch.equal(out[0], whole[at])


@pytest.mark.parametrize("position", [2, 12])
def test_a_sequence_goes_on_from_a_snapshot_and_leaves_it_whole(kernels, position):
    layer = Layer(kernels)
    whole = layer.step((layer.projected, 0, 0, LENGTH - 1, 0, 0), snapshots={position: 1})
    for own in (2, 3):
        first = layer.step((layer.projected[position][None], position, position, position, 1, own))
        rest = layer.projected[position + 1 :], position + 1, position, LENGTH - 1, own, own
        assert torch.equal(torch.cat([first, layer.step(rest)]), whole[position:])
