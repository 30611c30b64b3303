"""The screened head's kernels: true bounds, exact logits, and no token changed."""

import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.screening import GROUP
from tests.kernels.tensors import settings

SIZE = 2003
DEPTH = 64
DRAWS = {
    "temperature": [0.0, 0.8, 1.0, 0.7, 1.0, 1.0, 1e-4, 30.0],
    "top_k": [0, 3, 0, 0, 0, 500, 0, 0],
    "top_p": [1.0, 0.9, 1.0, 0.9, 0.9, 1.0, 1.0, 1.0],
    "min_p": [0.0, 0.0, 0.0, 0.2, 0.0, 0.0, 0.0, 0.0],
}
NEEDS_EVERYTHING = [4, 5]


@pytest.fixture
def kernels(device):
    return new_kernels(torch.device(device), 2, batch_invariant=True)


def run(kernels, hidden, matrix):
    hidden = hidden.to(kernels.device, kernels.runtime.activation_dtype(matrix.dtype))
    head = kernels.linear.pack(matrix)
    draws = settings(len(hidden), kernels.device, **DRAWS)
    padded = torch.zeros(4, len(hidden), 2016, device=kernels.device)
    whole, low, high, screened = padded[..., :SIZE]
    kernels.linear.matmul(hidden, head, whole)
    kernels.sampling.bound_logits(hidden, head, kernels.sampling.pack_screen(matrix), low, high)
    marks = kernels.sampling.contenders(low, high, draws)
    kernels.sampling.linear_marked(hidden, head, marks, screened)
    marked = marks.repeat_interleave(GROUP, 1)[:, :SIZE].bool()
    assert not ((whole < low) | (whole > high)).any()
    torch.testing.assert_close(screened[marked], whole[marked], rtol=0, atol=0, equal_nan=True)
    fewest = whole.masked_fill(~marked, -torch.inf)
    for logits in (screened, fewest):
        assert torch.equal(
            kernels.sampling.sample(logits, draws), kernels.sampling.sample(whole, draws)
        )
    return marks.float().mean(1).cpu()


@pytest.mark.parametrize(
    "stored", [torch.bfloat16, torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_few_tokens_are_computed_unless_a_row_needs_them_all(kernels, stored):
    shares = run(kernels, torch.randn(8, DEPTH), (torch.randn(SIZE, DEPTH) / 2).to(stored))
    assert (shares[NEEDS_EVERYTHING] == 1).all()
    shares[NEEDS_EVERYTHING] = 0
    assert shares.max() < 0.15


def test_the_precise_tile_is_bounded_too():
    precise = new_kernels(torch.device("cpu"), 2, precision="precise")
    assert run(precise, torch.randn(8, DEPTH), (torch.randn(SIZE, DEPTH) / 2).bfloat16())[0] < 0.15


def test_ties_and_flat_rows_fall_back_alone(kernels):
    hidden = torch.randn(8, DEPTH)
    hidden[1] = 0
    shares = run(kernels, hidden, (torch.randn(50, DEPTH) / 2).repeat(41, 1)[:SIZE].bfloat16())
    assert shares[1] == 1 and shares[0] < 0.7


def test_rows_and_weights_of_extreme_sizes_change_no_token(kernels):
    hidden = torch.randn(8, DEPTH)
    hidden[0, 3] = 1e4
    hidden[1] *= 1e-25
    hidden[2] = 1e30
    hidden[3, 5] = torch.nan
    matrix = torch.randn(SIZE, DEPTH)
    matrix[5] *= 1e-12
    matrix[6] *= 1e9
    matrix[7, 2] = 300.0
    run(kernels, hidden, matrix.bfloat16())
