"""The Triton matmul: right on every tile, and with `batch_invariant` the same bits in any batch."""

import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.gpu.linear import matmul
from dovetail_kernels.gpu.linear.dispatch import WarmupTracker
from dovetail_kernels.quantised import SCHEMES, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import linear as reference
from tests import backends
from tests.kernels.tensors import activations, assert_matches, blank

# K is cut into two whole spans and a part of one. Only float weights can end inside a step.
DEPTHS = {"float": 1100, "Q5_0": 1056, "Q4_K": 1280}


@pytest.fixture
def triton_kernels(monkeypatch):
    device = torch.device(backends.select("triton", monkeypatch))
    return lambda batch_invariant: new_kernels(device, 1, batch_invariant)


def layer(kernels, name, dtype, columns):
    """A packed weight with a bias, and its product in float64."""
    depth = DEPTHS[name]
    bias = torch.randn(columns).to(dtype)
    if name == "float":
        matrix = plain = (torch.randn(columns, depth) / depth**0.5).to(dtype)
    else:
        matrix = random_quantised(SCHEMES[name], columns, depth)
        plain = dequantise(matrix).to(dtype)
    weight = kernels.linear.pack(matrix, bias)
    assert 2 < depth / matmul.span_of(weight) < 3
    return weight, lambda x: reference.matmul(x.cpu(), plain, bias)


def product(kernels, x, weight, dtype):
    """The product, written into the middle of a wider tensor whose edges must stay untouched."""
    wide = blank(x.to(dtype), len(x) + 1, weight.out_features + 8)
    out = wide[:-1, 3:-5]
    kernels.linear.matmul(x, weight, out)
    assert wide.isnan().sum() == wide.numel() - out.numel()
    return out


@pytest.mark.parametrize(("rows", "columns"), [(1, 70), (17, 70), (130, 3), (65, 130)])
def test_decode_on_quantised_weights_never_writes_them_out(
    triton_kernels, monkeypatch, rows, columns
):
    monkeypatch.setattr(WarmupTracker, "is_new", lambda *_: False)
    monkeypatch.delattr("dovetail_kernels.gpu.linear.quantised.dequantise")
    kernels = triton_kernels(batch_invariant=False)
    weight, expected = layer(kernels, "Q4_K", torch.bfloat16, columns)
    x = activations(kernels, torch.bfloat16, rows, weight.in_features)
    assert_matches(product(kernels, x, weight, x.dtype), expected(x))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float", torch.bfloat16), ("float", torch.float16), ("Q5_0", torch.bfloat16)],
    ids=str,
)
def test_with_batch_invariant_a_row_has_the_same_bits_in_any_batch(triton_kernels, name, dtype):
    """The output is fp32, as logits are, since rounding to 16 bits would hide most differences."""
    kernels = triton_kernels(batch_invariant=True)
    weight, expected = layer(kernels, name, dtype, 21)
    x = activations(kernels, dtype, 131, weight.in_features)
    whole = product(kernels, x, weight, torch.float32)  # Each program sums all of K.
    assert_matches(whole, expected(x))
    for rows in (slice(130, 131), slice(5, 22), slice(59, 130)):  # K is split.
        assert torch.equal(product(kernels, x[rows], weight, torch.float32), whole[rows])


def test_another_order_over_k_gives_other_bits(triton_kernels, monkeypatch):
    """So the test above would notice spans that follow the row count."""
    kernels = triton_kernels(batch_invariant=True)
    weight, _ = layer(kernels, "float", torch.bfloat16, 21)
    x = activations(kernels, torch.bfloat16, 1, weight.in_features)
    in_spans = product(kernels, x, weight, torch.float32)
    monkeypatch.setattr(matmul, "span_of", lambda _: 2048)
    assert not torch.equal(product(kernels, x, weight, torch.float32), in_spans)


def test_rows_of_a_taller_matrix_get_a_warm_up_of_their_own(triton_kernels, monkeypatch):
    """Their spans of K follow the whole matrix, so they can need other variants of the kernel."""
    kernels = triton_kernels(batch_invariant=True)
    matrix = torch.zeros(64, 32)
    whole = kernels.linear.pack(matrix[:16])
    part = kernels.linear.pack(matrix, rows=range(16))
    x = torch.zeros(1, 32)
    out = torch.zeros(1, 16)
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0")
        warmup = WarmupTracker()
    assert [warmup.is_new(x, weight, out) for weight in (whole, part, part)] == [True, True, False]
