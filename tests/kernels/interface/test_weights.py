"""A back end can pack some rows of a matrix, and overwrite a packed weight in place."""

from dataclasses import replace

import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised

FORMATS = ["bf16", "Q4_K"]


@pytest.fixture
def kernels(device):
    return new_kernels(torch.device(device), threads=2, batch_invariant=True)


def random_matrix(name, rows, depth):
    if name in SCHEMES:
        return random_quantised(SCHEMES[name], rows, depth)
    return torch.randn(rows, depth).bfloat16()


def random_inputs(kernels, depth):
    dtype = kernels.runtime.activation_dtype(torch.bfloat16)
    return torch.randn(3, depth).to(kernels.device, dtype)


def product(kernels, x, weight):
    """It is in fp32, so that no rounding hides the order of a sum."""
    out = torch.empty(len(x), weight.out_features, device=kernels.device)
    kernels.linear.matmul(x, weight, out)
    return out


@pytest.mark.parametrize("name", FORMATS)
def test_some_rows_of_a_matrix_give_the_bits_of_the_whole(kernels, name, monkeypatch):
    # Left to itself, the part would cut K into two spans on a GPU, where the whole has one.
    monkeypatch.setattr("dovetail_kernels.gpu.linear.weight._UNSPLIT_N", 100)
    matrix = random_matrix(name, 100, 1024)
    bias = torch.randn(100).bfloat16()
    x = random_inputs(kernels, 1024)
    whole = product(kernels, x, kernels.linear.pack(matrix, bias))
    rows = torch.arange(37, 70)
    some = kernels.linear.pack(matrix.select(rows) if name in SCHEMES else matrix[rows], bias[rows])
    part = product(kernels, x, kernels.linear.part_of(some, whole_rows=100))
    assert torch.equal(part, whole[:, 37:70])


@pytest.mark.parametrize("name", FORMATS)
def test_a_capture_sees_an_overwritten_weight_as_one_that_was_packed_anew(kernels, name):
    old_bias, new_bias = torch.randn(2, 50).bfloat16()
    new = random_matrix(name, 50, 256)
    weight = kernels.linear.pack(random_matrix(name, 50, 256), old_bias)
    x = random_inputs(kernels, 256)
    out = torch.empty(3, 50, device=kernels.device)
    replay = kernels.runtime.capture(lambda: kernels.linear.matmul(x, weight, out))
    for bias in (new_bias, None):
        kernels.linear.overwrite(weight, new, bias)
        replay()
        assert torch.equal(out, product(kernels, x, kernels.linear.pack(new, bias)))


def test_a_matrix_that_does_not_fit_is_refused_and_changes_nothing(kernels):
    matrix = random_matrix("Q4_K", 8, 256)
    weight = kernels.linear.pack(matrix, torch.ones(8).bfloat16())
    x = random_inputs(kernels, 256)
    before = product(kernels, x, weight)
    reordered = replace(matrix, order=torch.randperm(256, dtype=torch.int32))
    for wrong, bias, message in [
        (random_matrix("Q4_K", 9, 256), None, r"is \(9, 256\), but it must be \(8, 256\)"),
        (random_matrix("bf16", 8, 256), None, "is in torch.bfloat16, but it must be in Scheme"),
        (reordered, None, "columns in another order"),
        (matrix, torch.ones(9), "The new bias"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.linear.overwrite(weight, wrong, bias)
    assert torch.equal(product(kernels, x, weight), before)
