"""The screened head's kernels: true bounds, exact logits, and no token changed."""

import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.screening import GROUP
from tests.kernels.tensors import settings

SIZE, DEPTH = 2003, 64
DRAWS = {
    "temperature": [0.0, 0.8, 1.0, 0.7, 1.0, 1.0, 1e-4, 30.0],
    "top_k": [0, 3, 0, 0, 0, 500, 0, 0],
    "top_p": [1.0, 0.9, 1.0, 0.9, 0.9, 1.0, 1.0, 1.0],
    "min_p": [0.0, 0.0, 0.0, 0.2, 0.0, 0.0, 0.0, 0.0],
}
NEEDS_EVERYTHING = [4, 5]


@pytest.fixture
def kernels(device):
    return new_kernels(torch.device(device), 2, batch_invariant=True, precision="fast")


def run(kernels, hidden, matrix):
    hidden = hidden.to(kernels.device, kernels.runtime.activation_dtype(matrix.dtype))
    head, draws = kernels.linear.pack(matrix), settings(len(hidden), kernels.device, **DRAWS)
    whole, low, high, screened = torch.zeros(4, len(hidden), 2016, device=kernels.device)[
        ..., :SIZE
    ]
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


def test_few_tokens_are_computed_unless_a_row_needs_them_all(kernels, dtype):
    shares = run(kernels, torch.randn(8, DEPTH), (torch.randn(SIZE, DEPTH) / 2).to(dtype))
    assert (shares[NEEDS_EVERYTHING] == 1).all()
    shares[NEEDS_EVERYTHING] = 0
    assert shares.max() < 0.15


def test_the_precise_tile_is_bounded_too():
    precise = new_kernels(torch.device("cpu"), 2)
    assert run(precise, torch.randn(8, DEPTH), (torch.randn(SIZE, DEPTH) / 2).bfloat16())[0] < 0.15


def test_ties_and_flat_rows_fall_back_alone(kernels):
    hidden = torch.randn(8, DEPTH)
    hidden[1] = 0
    shares = run(kernels, hidden, (torch.randn(50, DEPTH) / 2).repeat(41, 1)[:SIZE].bfloat16())
    assert shares[1] == 1 and shares[0] < 0.7


def test_rows_and_weights_of_extreme_sizes_change_no_token(kernels):
    hidden, matrix = torch.randn(8, DEPTH), torch.randn(SIZE, DEPTH)
    hidden[0, 3], hidden[1], hidden[2], hidden[3, 5] = 1e4, hidden[1] * 1e-25, 1e30, torch.nan
    matrix[5], matrix[6], matrix[7, 2] = matrix[5] * 1e-12, matrix[6] * 1e9, 300.0
    run(kernels, hidden, matrix.bfloat16())
