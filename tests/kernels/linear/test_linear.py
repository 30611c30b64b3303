"""Linear layers and embedding look-ups with float weights, against float64."""

import pytest
import torch

from dovetail_kernels.reference import decoder as reference
from tests.kernels.tensors import activations, assert_matches, blank, cublas_error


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
    kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), out)
    assert_matches(out, reference.linear(x.cpu(), matrix, bias), cublas_error(out))


def test_embedding_returns_the_stored_rows(kernels, dtype):
    matrix = torch.randn(77, 19).to(dtype)
    ids = torch.tensor([76, 0, 8, 15, 16, 8, 33], dtype=torch.int32)
    out = activations(kernels, dtype, len(ids), 19)
    kernels.linear.embed(ids.to(kernels.device), kernels.linear.pack(matrix), out)
    assert torch.equal(out.cpu().float(), matrix[ids].float())


def test_a_captured_step_reads_its_inputs_anew(kernels, dtype):
    x = activations(kernels, dtype, 3, 20)
    matrix = (torch.randn(40, 20) / 5).to(dtype)
    weight, middle, out = kernels.linear.pack(matrix), blank(x, 3, 40), blank(x, 3, 20)
    replay = kernels.runtime.capture(
        lambda: (kernels.linear.matmul(x, weight, middle), kernels.rowwise.glu(middle, out))
    )
    for _ in range(2):
        x.normal_()
        replay()
        assert_matches(middle, reference.linear(x.cpu(), matrix), cublas_error(middle))
        assert_matches(out, reference.glu(middle))
