"""Kernels on quantised weights, against dequantisation followed by a float64 product."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dovetail_engine.loader.gguf.blocks import GGUF_SCHEMES, to_quantised
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.gpu.linear.dispatch import FUSED_ROWS
from dovetail_kernels.interface.sampling import Masks
from dovetail_kernels.quantised import SCHEMES, Scheme, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import decoder as reference
from tests.kernels.tensors import (
    FP32_ERROR,
    activations,
    assert_matches,
    blank,
    cublas_error,
    roundoff,
)

every_scheme = pytest.mark.parametrize("name", SCHEMES)


@pytest.fixture
def half():
    """The model's dtype, as it is in production."""
    return torch.bfloat16


def product_error(x):
    """Numba rounds its fp32 activations to int16. Triton takes 16-bit ones as they are."""
    return 2e-4 if x.dtype == torch.float32 else FP32_ERROR


def matrices(name, columns, blocks):
    """A random matrix, and its weights. Narrow blocks leave the last tile partly empty."""
    matrix = random_quantised(SCHEMES[name], columns, blocks * SCHEMES[name].block)
    return matrix, dequantise(matrix)


def assert_product(actual, x, weights, bias=None):
    """Allow one rounding of the result, and an error in proportion to the size of its terms."""
    limit = product_error(x) + cublas_error(actual)
    x, weights = x.cpu().double(), weights.to(x.dtype)  # Triton rounds the weights to `x`'s type.
    scale = x.square().mean(1, keepdim=True).sqrt() * weights.double().norm(dim=1)
    expected = reference.linear(x, weights, bias)
    error = (actual.cpu().double() - expected).abs() - roundoff(actual.dtype) * expected.abs()
    assert (error / (scale + expected.abs())).max() <= limit


@pytest.mark.parametrize("name", GGUF_SCHEMES)
def test_linear_matches_ggufs_dequantisation(kernels, half, name):
    gguf = pytest.importorskip("gguf")
    from tests.gguf_files import random_blocks

    raw = random_blocks(name, 37, 512, np.random.default_rng(0))
    weights = torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[name]))
    x = activations(kernels, half, 3, 512)
    out = blank(x, 3, 37)
    kernels.linear.matmul(x, kernels.linear.pack(to_quantised(name, raw)), out)
    assert_product(out, x, weights)


@every_scheme
@pytest.mark.parametrize(("rows", "columns", "blocks"), [(1, 1, 1), (35, 45, 3), (67, 33, 3)])
def test_linear_fills_its_columns_of_a_wider_tensor(kernels, half, name, rows, columns, blocks):
    matrix, weights = matrices(name, columns, blocks)
    x, bias = activations(kernels, half, rows, weights.shape[1]), torch.randn(columns).to(half)
    wide = blank(x, rows, columns + 8)
    kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), wide[:, 3:-5])
    assert_product(wide[:, 3:-5], x, weights, bias)
    assert wide[:, :3].isnan().all() and wide[:, -5:].isnan().all()


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(8, 64, 64, offset=True, scale_bytes=4),
        Scheme(8, 32, 32, code="e4m3", scale_bytes=4),
        Scheme(4, 32, 32, scale_bytes=4),
    ],
    ids=str,
)
def test_other_groups_and_widths(kernels, half, scheme):
    matrix, x = random_quantised(scheme, 37, 192), activations(kernels, half, 9, 192)
    kernels.linear.matmul(x, kernels.linear.pack(matrix), out := blank(x, 9, 37))
    assert_product(out, x, dequantise(matrix))


def test_columns_that_were_sorted_by_group_multiply_their_own_inputs(kernels, half):
    (matrix, weights), order = matrices("UINT4", 37, 2), torch.randperm(256)
    x = activations(kernels, half, 3, 256)
    kernels.linear.matmul(
        x, kernels.linear.pack(replace(matrix, order=order.int())), out := blank(x, 3, 37)
    )
    assert_product(out, x[:, order.to(x.device)], weights)


@pytest.mark.parametrize("biased", [False, True])
def test_float_weights_fill_their_columns_of_a_wider_tensor(kernels, dtype, biased):
    x, matrix = activations(kernels, dtype, 5, 40), (torch.randn(21, 40) / 6).to(dtype)
    bias = torch.randn(21).to(dtype) if biased else None
    for wide in (blank(x, 5, 29), blank(x.float(), 5, 29)):
        kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), wide[:, 3:-5])
        assert_matches(wide[:, 3:-5], reference.linear(x.cpu(), matrix, bias), cublas_error(wide))
        assert wide[:, :3].isnan().all() and wide[:, -5:].isnan().all()


@pytest.mark.parametrize("rows", [2, FUSED_ROWS + 1])
def test_logits_are_fp32_whatever_the_activations(kernels, dtype, rows):
    matrix, weights = matrices("Q6_K", 40, 1)
    x = activations(kernels, dtype, rows, 256)
    out = blank(x.float(), rows, 40)
    kernels.linear.matmul(x, kernels.linear.pack(matrix), out)
    assert_product(out, x, weights)


def test_a_large_batch_gets_every_slice_of_the_weights(kernels, half, monkeypatch):
    monkeypatch.setattr("dovetail_kernels.gpu.linear.dispatch._WIDENED_BYTES", 1)
    matrix, weights = matrices("Q4_0", 150, 2)
    x, bias = activations(kernels, half, FUSED_ROWS + 1, 64), torch.randn(150).to(half)
    out = blank(x, len(x), 150)
    kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), out)
    assert_product(out, x, weights, bias)


@every_scheme
def test_embedding_returns_the_dequantised_rows(kernels, half, name):
    matrix, weights = matrices(name, 77, 3)
    ids = torch.tensor([76, 0, 8, 15, 16, 8, 33], dtype=torch.int32)
    out = activations(kernels, half, len(ids), weights.shape[1])
    kernels.linear.embed(ids.to(kernels.device), kernels.linear.pack(matrix), out)
    assert torch.equal(out.cpu(), weights[ids].to(out.dtype))


@every_scheme
def test_the_fused_head_gives_the_best_allowed_logits(kernels, half, name):
    matrix, weights = matrices(name, 160, 1)
    x = activations(kernels, half, 3, weights.shape[1])
    even = torch.full((1, 5), 0x55555555, dtype=torch.int32, device=kernels.device)
    masks = Masks(even, torch.tensor([-1, 0, -1], dtype=torch.int32, device=kernels.device))
    best, summary = kernels.sampling.head_topk(x, kernels.linear.pack(matrix), 150, 4, masks)

    logits = reference.linear(x.cpu(), weights[:150].to(x.dtype))
    torch.testing.assert_close(
        summary.logsumexp.cpu().double(), logits.logsumexp(1), rtol=product_error(x), atol=0
    )
    logits[1, 1::2] = -torch.inf
    values, ids = (tensor.cpu() for tensor in best)
    for expected in (logits.topk(4).values, logits.gather(1, ids.long())):
        torch.testing.assert_close(values.double(), expected, rtol=product_error(x), atol=0)


@every_scheme
def test_packed_weights_take_at_most_half_again_their_size_in_the_file(kernels, name):
    file_bits = {"Q8_0": 8.5, "Q4_0": 4.5, "Q5_0": 5.5, "Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625}
    file_bits |= {"MXFP4": 4.25, "FP8": 8, "INT4": 4.125, "UINT4": 4.156}
    weight = kernels.linear.pack(random_quantised(SCHEMES[name], 128, 1024))
    assert 8 * weight.data.untyped_storage().nbytes() <= 1.5 * file_bits[name] * 128 * 1024


@pytest.mark.parametrize("name", GGUF_SCHEMES)
def test_on_a_cpu_packed_weights_take_the_bytes_that_they_take_in_the_file(name):
    gguf = pytest.importorskip("gguf")
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    packed = cpu_kernels(1).pack(random_quantised(SCHEMES[name], 128, 1024))
    assert packed.data.nbytes == 128 * 1024 // weights * size


@pytest.mark.parametrize("rows", [3, FUSED_ROWS + 1])
def test_a_captured_quantised_step_reads_its_inputs_anew(kernels, half, rows):
    matrix, weights = matrices("Q4_K", 40, 1)
    x = activations(kernels, half, rows, 256)
    weight, out = kernels.linear.pack(matrix), blank(x, rows, 40)
    replay = kernels.runtime.capture(lambda: kernels.linear.matmul(x, weight, out))
    for _ in range(2):
        x.normal_()
        replay()
        assert_product(out, x, weights)


@every_scheme
def test_on_a_cpu_a_row_is_the_same_to_the_bit_in_any_batch(name):
    matrix, weights = matrices(name, 77, 3)
    x = torch.randn(41, weights.shape[1]) * torch.logspace(-3, 3, 41)[:, None]

    def product(rows, threads):
        cpu, out = cpu_kernels(threads), torch.empty(len(rows), 77)
        cpu.linear(rows, cpu.pack(matrix), out)
        return out

    whole = product(x, threads=2)
    assert_product(whole, x, weights)
    for size, threads in [(1, 1), (2, 2), (3, 1), (7, 3), (16, 2)]:
        assert torch.equal(torch.cat([product(part, threads) for part in x.split(size)]), whole)


@every_scheme
def test_on_a_cpu_the_fused_quantised_head_is_the_dense_one_to_the_bit(name):
    cpu, (matrix, weights) = cpu_kernels(2), matrices(name, 5003, 2)
    hidden, logits = torch.randn(7, weights.shape[1]), torch.empty(7, 5003)
    weight = cpu.pack(matrix)
    cpu.linear(hidden, weight, logits)
    dense = [*cpu.top_k(logits[:, :4990], 33), *cpu.summarise(logits[:, :4990])]
    best, summary = cpu.head_topk(hidden, weight, 4990, 33, None)
    assert all(map(torch.equal, [*best, *summary], dense))
