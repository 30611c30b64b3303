"""RMSNorm, scaling and the gated activation, against float64."""

import pytest
import torch

from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference import rowwise as reference
from tests.kernels.tensors import activations, assert_matches, blank


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (2, 576), (9, 1000)])
def test_rms_norm_adds_the_residual_and_normalises(kernels, dtype, rows, width):
    x, add = (activations(kernels, dtype, rows, width) for _ in range(2))
    norm = Norm(torch.randn(width, device=kernels.device), 0.5)
    out = blank(x, rows, width)
    summed = x + add
    kernels.rowwise.rms_norm(x, norm, out)
    assert_matches(out, reference.rms_norm(x, norm))
    kernels.rowwise.rms_norm(x, norm, add, add=add)
    assert torch.equal(x, summed)
    assert_matches(add, reference.rms_norm(summed, norm))


@pytest.mark.parametrize("add_scale", [0.22, 3])
def test_rms_norm_scales_what_it_adds(kernels, dtype, add_scale):
    x, add = (activations(kernels, dtype, 3, 70) for _ in range(2))
    norm = Norm(torch.randn(70, device=kernels.device), 0.5)
    summed = reference.add_residual(x, add, add_scale)
    kernels.rowwise.rms_norm(x, norm, add, add, add_scale)
    assert_matches(x, summed)
    assert_matches(add, reference.rms_norm(x, norm))


@pytest.mark.parametrize(("rows", "width", "factor"), [(1, 1, 12), (3, 17, 0.3), (2, 1100, -33.9)])
def test_scale_multiplies_its_rows_in_place_when_replayed(kernels, dtype, rows, width, factor):
    given = activations(kernels, dtype, rows + 1, width)
    x = torch.zeros_like(given)
    replay = kernels.runtime.capture(lambda: kernels.rowwise.scale(x[:rows], factor))
    x.copy_(given)
    replay()
    assert_matches(x[:rows], reference.scale(given[:rows], factor))
    assert torch.equal(x[rows], given[rows])


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (3, 23), (2, 1536)])
def test_glu_matches_the_reference_even_for_huge_gates(kernels, dtype, rows, width):
    gate_up = activations(kernels, dtype, rows, 2 * width) * 4
    gate_up[0, :2] = torch.tensor([-500.0, 500.0])
    out = blank(gate_up, rows, width)
    kernels.rowwise.glu(gate_up, out)
    assert_matches(out, reference.glu(gate_up))
