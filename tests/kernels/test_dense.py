"""Linear layers, norms and the activation, against float64."""

import pytest
import torch

from dovetail_kernels.interface import Norm
from dovetail_kernels.reference import decoder as reference
from tests.kernels.tensors import activations, assert_matches, blank


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 1, 1), (1, 100, 37), (5, 16, 64), (7, 33, 3), (13, 250, 130), (200, 47, 66)],
)
@pytest.mark.parametrize("biased", [False, True])
def test_linear_matches_the_reference(kernels, dtype, rows, columns, depth, biased):
    x = activations(kernels, dtype, rows, depth)
    matrix = (torch.randn(columns, depth) / depth**0.5).to(dtype)
    bias = torch.randn(columns).to(dtype) if biased else None
    out = blank(x, rows, columns)
    kernels.linear(x, kernels.pack(matrix, bias), out)
    assert_matches(out, reference.linear(x.cpu(), matrix, bias))


def test_embedding_returns_the_stored_rows(kernels, dtype):
    matrix = torch.randn(77, 19).to(dtype)
    ids = torch.tensor([76, 0, 8, 15, 16, 8, 33], dtype=torch.int32)
    out = activations(kernels, dtype, len(ids), 19)
    kernels.embed(ids.to(kernels.device), kernels.pack(matrix), out)
    assert torch.equal(out.cpu().float(), matrix[ids].float())


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (2, 576), (9, 1000)])
def test_rms_norm_adds_the_residual_and_normalises(kernels, dtype, rows, width):
    x, add = (activations(kernels, dtype, rows, width) for _ in range(2))
    norm = Norm(torch.randn(width, device=kernels.device), 1e-2)
    out, summed = blank(x, rows, width), x + add
    kernels.rms_norm(x, norm, out)
    assert_matches(out, reference.rms_norm(x, norm))
    kernels.rms_norm(x, norm, add, add=add)
    assert torch.equal(x, summed)
    assert_matches(add, reference.rms_norm(summed, norm))


@pytest.mark.parametrize("add_scale", [0.22, 3])
def test_rms_norm_scales_what_it_adds(kernels, dtype, add_scale):
    x, add = (activations(kernels, dtype, 3, 70) for _ in range(2))
    norm = Norm(torch.randn(70, device=kernels.device), 1e-2)
    summed = reference.add_residual(x, add, add_scale)
    kernels.rms_norm(x, norm, add, add, add_scale)
    assert_matches(x, summed)
    assert_matches(add, reference.rms_norm(x, norm))


@pytest.mark.parametrize(("rows", "width", "factor"), [(1, 1, 12), (3, 17, 0.3), (2, 1100, -33.9)])
def test_scale_multiplies_its_rows_in_place_when_replayed(kernels, dtype, rows, width, factor):
    given = activations(kernels, dtype, rows + 1, width)
    x = torch.zeros_like(given)
    replay = kernels.capture(lambda: kernels.scale(x[:rows], factor))
    x.copy_(given)
    replay()
    assert_matches(x[:rows], reference.scale(given[:rows], factor))
    assert torch.equal(x[rows], given[rows])


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (3, 23), (2, 1536)])
def test_silu_gate_matches_the_reference_even_for_huge_gates(kernels, dtype, rows, width):
    gate_up = activations(kernels, dtype, rows, 2 * width) * 4
    gate_up[0, :2] = torch.tensor([-500.0, 500.0])
    out = blank(gate_up, rows, width)
    kernels.silu_gate(gate_up, out)
    assert_matches(out, reference.silu_gate(gate_up))


def test_a_captured_step_reads_its_inputs_anew(kernels, dtype):
    x = activations(kernels, dtype, 3, 20)
    matrix = (torch.randn(40, 20) / 5).to(dtype)
    weight, middle, out = kernels.pack(matrix), blank(x, 3, 40), blank(x, 3, 20)
    replay = kernels.capture(
        lambda: (kernels.linear(x, weight, middle), kernels.silu_gate(middle, out))
    )
    for _ in range(2):
        x.normal_()
        replay()
        assert_matches(middle, reference.linear(x.cpu(), matrix))
        assert_matches(out, reference.silu_gate(middle))
