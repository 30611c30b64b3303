"""The row-wise operations of vision towers, against float64. Each is captured and replayed."""

import math

import pytest
import torch

from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference import rowwise as reference
from tests.kernels.tensors import activations, assert_matches, blank


def replay(kernels, operation, *inputs):
    """Capture on zeros, and replay on what `inputs` hold now."""
    given = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    captured = kernels.runtime.capture(operation)
    for tensor, values in zip(inputs, given, strict=True):
        tensor.copy_(values)
    captured()


def random_ids(kernels, low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32).to(kernels.device)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (2, 1152), (2, 6912)])
@pytest.mark.parametrize("adds", [False, True])
def test_layer_norm_keeps_the_sum_only_if_it_has_an_output(kernels, dtype, rows, width, adds):
    x = activations(kernels, dtype, rows, width) + 2
    add = activations(kernels, dtype, rows, width) if adds else None
    weight, bias = torch.randn(2, width, device=kernels.device)
    norm = Norm(weight, 0.5)
    in_place = x.clone()
    kernels.rowwise.layer_norm(in_place, norm, bias, add)
    assert_matches(in_place, reference.layer_norm(x, norm, bias, add))

    summed = x + add if adds else x.clone()
    out = add if adds else blank(x, rows, width)
    replay(kernels, lambda: kernels.rowwise.layer_norm(x, norm, bias, add, out), x, out)
    assert torch.equal(x, summed)
    assert_matches(out, reference.layer_norm(summed, norm, bias))


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (3, 23), (2, 4304)])
def test_the_tanh_form_of_gelu_matches_even_for_huge_values(kernels, dtype, rows, width):
    """At 2.7, the two forms differ most."""
    x = activations(kernels, dtype, rows + 1, width) * 3
    x[0, :5] = torch.tensor([-60_000.0, 60_000.0, 0.0, -2.7, 2.7])
    given = x.clone()
    replay(kernels, lambda: kernels.rowwise.gelu(x[:rows], tanh=True), x)
    assert_matches(x[:rows], reference.gelu(given[:rows], tanh=True))
    assert torch.equal(x[rows], given[rows])


@pytest.mark.parametrize(
    ("low", "high"), [(-0.3, 0.7), (-math.inf, 0), (-1, math.inf), (-math.inf, math.inf)]
)
@pytest.mark.parametrize("width", [3, 1030])
def test_clamp_changes_only_its_own_columns(kernels, dtype, low, high, width):
    wide = activations(kernels, dtype, 3, width + 9)
    x = wide[:, 5 : 5 + width]
    x[1, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    room = activations(kernels, dtype, 3, width + 2)
    for whole, columns in [(room, slice(1, -1)), (wide, slice(5, -4))]:
        expected = whole.clone()
        expected[:, columns] = reference.clamp(x, low, high)
        out = whole[:, columns]
        replay(kernels, lambda out=out: kernels.rowwise.clamp(x, low, high, out), wide, room)
        torch.testing.assert_close(whole, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (2, 1152)])
def test_affine_scales_and_shifts_each_column(kernels, dtype, rows, width):
    x = activations(kernels, dtype, rows + 1, width)
    weight, bias = torch.randn(2, width, device=kernels.device)
    given = x.clone()
    replay(kernels, lambda: kernels.rowwise.affine(x[:rows], weight, bias), x)
    assert_matches(x[:rows], reference.affine(given[:rows], weight, bias))
    assert torch.equal(x[rows], given[rows])


@pytest.mark.parametrize("width", [1, 17, 1100])
def test_take_rows_copies_into_a_slice_and_skips_negative_ids(kernels, dtype, width):
    table = activations(kernels, dtype, 6, width)
    room = activations(kernels, dtype, 7, width)
    ids = torch.tensor([0, 5, -1, 0, 5, -7, 1], dtype=torch.int32, device=kernels.device)
    expected = torch.stack([room[0], table[5], room[2], table[0], table[5], room[5], room[6]])
    replay(kernels, lambda: kernels.rowwise.take_rows(table, ids[1:6], room[1:6]), ids, room)
    assert torch.equal(room, expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (5, 72), (2, 1100)])
def test_take_rows_takes_each_column_by_the_id_of_its_axis(kernels, rows, width):
    table = torch.randn(9, width, device=kernels.device)
    out = torch.randn(rows, width, device=kernels.device)
    all_ids = random_ids(kernels, -2, 9, 3, rows + 6)
    ids = all_ids[:, 3 : 3 + rows]
    axes = random_ids(kernels, 0, 3, width)
    expected = out.clone()
    for row in range(rows):
        for column, axis in enumerate(axes.tolist()):
            if ids[axis, row] >= 0:
                expected[row, column] = table[ids[axis, row], column]
    assert torch.equal(reference.take_rows(table, ids, out, axes), expected.double())
    replay(kernels, lambda: kernels.rowwise.take_rows(table, ids, out, axes), all_ids, out)
    assert torch.equal(out, expected)


def test_tensors_that_a_kernel_would_misread_are_refused(kernels):
    rowwise = kernels.rowwise
    x = torch.ones(4, 4, device=kernels.device)
    wide = torch.ones(4, 8, device=kernels.device)
    ids = random_ids(kernels, 0, 4, 4, 4)
    refused = [
        ("gaps", lambda: rowwise.layer_norm(x, Norm(x[0], 1.0), x[0], out=wide[:, :4])),
        ("gaps", lambda: rowwise.clamp(wide[:, ::2], 0, 1, x)),
        ("must be \\(4, 4\\)", lambda: rowwise.clamp(x, 0, 1, x[:3])),
        ("must be of torch.float32", lambda: rowwise.affine(x, x[0].half(), x[0])),
        ("must be \\(4,\\)", lambda: rowwise.affine(x, x[0], wide[0])),
        ("must be of torch.int32", lambda: rowwise.take_rows(x, ids[0].long(), x)),
        ("must be of torch.float32", lambda: rowwise.take_rows(x.half(), ids[0], x)),
        ("must be \\(4, 4\\)", lambda: rowwise.take_rows(wide, ids[0], x)),
        ("gaps", lambda: rowwise.take_rows(x, ids[0], wide[:, :4])),
        ("gaps", lambda: rowwise.take_rows(x, ids[:, 0], x)),
        ("gaps", lambda: rowwise.take_rows(x, ids.T, x, ids[0])),
        ("must be \\(4, 4\\)", lambda: rowwise.take_rows(x, ids[:, :3], x, ids[0])),
    ]
    for message, operation in refused:
        with pytest.raises(ValueError, match=message):
            operation()
