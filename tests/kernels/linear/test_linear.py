"""Linear layers and embedding look-ups with float weights, against float64."""

import pytest
import torch

from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.reference import linear as reference
from dovetail_kernels.reference.rowwise import glu
from tests.kernels.tensors import activations, assert_matches, blank, cublas_error, multiplied


def assert_product(kernels, out, x, matrix, bias=None):
    expected = reference.matmul(multiplied(kernels, x, matrix.dtype), matrix, bias)
    assert_matches(out, expected, cublas_error(out))


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "biased"),
    [
        (1, 1, 1, True),
        (1, 100, 37, False),
        (5, 16, 64, True),
        (7, 33, 3, False),
        (13, 250, 130, True),
        (200, 47, 66, False),
    ],
)
def test_a_product_matches_the_reference(kernels, dtype, rows, columns, depth, biased):
    x = activations(kernels, dtype, rows, depth)
    matrix = (torch.randn(columns, depth) / depth**0.5).to(dtype)
    bias = torch.randn(columns).to(dtype) if biased else None
    out = blank(x, rows, columns)
    kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), out)
    assert_product(kernels, out, x, matrix, bias)


@pytest.mark.parametrize("biased", [False, True])
def test_a_product_fills_its_columns_of_a_wider_tensor(kernels, dtype, biased):
    x = activations(kernels, dtype, 5, 40)
    matrix = (torch.randn(21, 40) / 6).to(dtype)
    bias = torch.randn(21).to(dtype) if biased else None
    for wide in (blank(x, 5, 29), blank(x.float(), 5, 29)):
        kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), wide[:, 3:-5])
        assert_product(kernels, wide[:, 3:-5], x, matrix, bias)
        assert wide[:, :3].isnan().all() and wide[:, -5:].isnan().all()


@pytest.mark.parametrize("precision", ["fast", "precise"])
def test_on_a_cpu_a_row_is_rounded_as_the_precision_says_and_the_same_in_any_batch(precision):
    x = torch.randn(101, 531)
    matrix = (torch.randn(300, 531) / 23).bfloat16()
    bias = torch.randn(300).bfloat16()

    def product(rows, threads):
        cpu = cpu_kernels(threads, precision)
        out = torch.empty(len(rows), 300)
        cpu.linear.matmul(rows, cpu.linear.pack(matrix, bias), out)
        return out

    whole = product(x, threads=2)
    inputs = x.bfloat16() if precision == "fast" else x
    assert_matches(whole, reference.matmul(inputs, matrix, bias))
    for size, threads in [(1, 1), (5, 3), (17, 2)]:
        parts = [product(part, threads) for part in x[:34].split(size)]
        assert torch.equal(torch.cat(parts), whole[:34])


def test_embedding_returns_the_stored_rows(kernels, dtype):
    matrix = torch.randn(77, 19).to(dtype)
    ids = torch.tensor([76, 0, 8, 15, 16, 8, 33], dtype=torch.int32)
    out = activations(kernels, dtype, len(ids), 19)
    kernels.linear.embed(ids.to(kernels.device), kernels.linear.pack(matrix), out)
    assert torch.equal(out.cpu().float(), matrix[ids].float())


def test_a_captured_step_reads_its_inputs_anew(kernels):
    x = activations(kernels, torch.bfloat16, 3, 20)
    matrix = (torch.randn(40, 20) / 5).bfloat16()
    weight = kernels.linear.pack(matrix)
    middle = blank(x, 3, 40)
    out = blank(x, 3, 20)

    def step():
        kernels.linear.matmul(x, weight, middle)
        kernels.rowwise.glu(middle, out)

    replay = kernels.runtime.capture(step)
    for _ in range(2):
        x.normal_()
        replay()
        assert_product(kernels, middle, x, matrix)
        assert_matches(out, glu(middle))
