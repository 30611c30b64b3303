"""Kernels on quantised weights, against dequantisation followed by a float64 product."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dovetail_engine.loader.gguf.blocks import GGUF_SCHEMES, to_quantised
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.interface.sampling import Masks
from dovetail_kernels.quantised import SCHEMES, Scheme, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import linear as reference
from tests.kernels.tensors import (
    FP32_ERROR,
    activations,
    blank,
    fp8_core_error,
    multiplied,
    roundoff,
)

BF16 = torch.bfloat16
"""The model's dtype, as it is in production."""

every_scheme = pytest.mark.parametrize("name", SCHEMES)


def matrix_of(name, columns, blocks):
    """Narrow blocks leave the last tile partly empty."""
    return random_quantised(SCHEMES[name], columns, blocks * SCHEMES[name].block)


def product_error(kernels, x, scheme):
    if x.dtype != torch.float32 or scheme.code == "e4m3":
        return FP32_ERROR + fp8_core_error(kernels, x, scheme)
    if kernels.precision == "precise":  # Each row is rounded to int16, and the reference's is not.
        return 2e-4
    return 2e-3 if scheme.scale_bytes == 4 else FP32_ERROR  # See `dots.unpack_run`.


def assert_product(kernels, actual, x, matrix, bias=None):
    """Allow one rounding of the result, and an error in proportion to the size of its terms."""
    weights = reference.round_weights(matrix, x.dtype)
    expected = reference.matmul(multiplied(kernels, x, matrix.scheme), weights, bias)
    scale = x.cpu().double().square().mean(1, keepdim=True).sqrt() * weights.double().norm(dim=1)
    error = (actual.cpu().double() - expected).abs() - roundoff(actual.dtype) * expected.abs()
    limit = product_error(kernels, x, matrix.scheme)
    assert (error / (scale + expected.abs())).max() <= limit


def product(kernels, x, matrix, bias=None):
    out = blank(x, len(x), matrix.shape[0])
    kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), out)
    return out


@pytest.mark.parametrize("name", GGUF_SCHEMES)
def test_a_product_matches_ggufs_dequantisation(kernels, name):
    gguf = pytest.importorskip("gguf")
    from tests.gguf_files import random_blocks

    raw = random_blocks(name, 37, 512, np.random.default_rng(0))
    weights = torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[name]))
    matrix = to_quantised(name, raw)
    x = activations(kernels, BF16, 3, 512)
    torch.testing.assert_close(dequantise(matrix), weights, rtol=1e-6, atol=1e-9)
    assert_product(kernels, product(kernels, x, matrix), x, matrix)


@every_scheme
@pytest.mark.parametrize(
    ("rows", "columns", "blocks"),
    [(1, 1, 1), pytest.param(35, 45, 3, marks=pytest.mark.slow), (67, 33, 3)],
)
def test_a_product_fills_its_columns_of_a_wider_tensor(kernels, name, rows, columns, blocks):
    matrix = matrix_of(name, columns, blocks)
    x = activations(kernels, BF16, rows, matrix.shape[1])
    bias = torch.randn(columns).to(BF16)
    wide = blank(x, rows, columns + 8)
    kernels.linear.matmul(x, kernels.linear.pack(matrix, bias), wide[:, 3:-5])
    assert_product(kernels, wide[:, 3:-5], x, matrix, bias)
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
def test_other_groups_and_widths(kernels, scheme):
    matrix = random_quantised(scheme, 37, 192)
    x = activations(kernels, BF16, 9, 192)
    assert_product(kernels, product(kernels, x, matrix), x, matrix)


def test_columns_that_were_sorted_by_group_multiply_their_own_inputs(kernels):
    matrix = matrix_of("UINT4", 37, 2)
    order = torch.randperm(256)
    x = activations(kernels, BF16, 3, 256)
    out = product(kernels, x, replace(matrix, order=order.int()))
    gathered = x[:, order.to(x.device)].contiguous()
    assert_product(kernels, out, gathered, matrix)
    assert torch.equal(out, product(kernels, gathered, matrix))


@pytest.mark.parametrize("rows", [2, 130])
def test_logits_are_fp32_whatever_the_activations(kernels, dtype, rows):
    matrix = matrix_of("Q6_K", 40, 1)
    x = activations(kernels, dtype, rows, 256)
    out = blank(x.float(), rows, 40)
    kernels.linear.matmul(x, kernels.linear.pack(matrix), out)
    assert_product(kernels, out, x, matrix)


@every_scheme
def test_embedding_returns_the_dequantised_rows(kernels, name):
    matrix = matrix_of(name, 77, 3)
    ids = torch.tensor([76, 0, 8, 15, 16, 8, 33], dtype=torch.int32)
    out = activations(kernels, BF16, len(ids), matrix.shape[1])
    kernels.linear.embed(ids.to(kernels.device), kernels.linear.pack(matrix), out)
    assert torch.equal(out.cpu(), dequantise(matrix)[ids].to(out.dtype))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "Q4_K" else pytest.mark.slow) for name in SCHEMES],
)
def test_the_fused_head_gives_the_best_allowed_logits(kernels, name):
    matrix = matrix_of(name, 160, 1)
    x = activations(kernels, BF16, 3, matrix.shape[1])
    even = torch.full((1, 5), 0x55555555, dtype=torch.int32, device=kernels.device)
    masks = Masks(even, torch.tensor([-1, 0, -1], dtype=torch.int32, device=kernels.device))
    best, summary = kernels.sampling.head_topk(x, kernels.linear.pack(matrix), 150, 4, masks)

    weights = reference.round_weights(matrix, x.dtype)[:150]
    logits = reference.matmul(multiplied(kernels, x, matrix.scheme), weights)
    limits = {"rtol": product_error(kernels, x, matrix.scheme), "atol": 0}
    torch.testing.assert_close(summary.logsumexp.cpu().double(), logits.logsumexp(1), **limits)
    logits[1, 1::2] = -torch.inf
    for expected in (logits.topk(4).values, logits.gather(1, best.ids.cpu())):
        torch.testing.assert_close(best.values.cpu().double(), expected, **limits)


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
    packed = cpu_kernels(1).linear.pack(random_quantised(SCHEMES[name], 128, 1024))
    assert packed.data.nbytes == 128 * 1024 // weights * size


@pytest.mark.parametrize("rows", [3, 512 + 1])
def test_a_captured_quantised_step_reads_its_inputs_anew(kernels, rows):
    matrix = matrix_of("Q4_K", 40, 1)
    x = activations(kernels, BF16, rows, 256)
    weight = kernels.linear.pack(matrix)
    out = blank(x, rows, 40)
    replay = kernels.runtime.capture(lambda: kernels.linear.matmul(x, weight, out))
    for _ in range(2):
        x.normal_()
        replay()
        assert_product(kernels, out, x, matrix)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "fast") for name in SCHEMES),
        *(
            pytest.param(
                name, "precise", marks=() if name in ("Q8_0", "Q4_K") else pytest.mark.slow
            )
            for name in SCHEMES
        ),
    ],
)
def test_on_a_cpu_rows_and_runs_of_any_size_are_right_and_the_same_in_any_batch(name, precision):
    matrix = random_quantised(SCHEMES[name], 300, 768)
    bias = torch.randn(300)
    x = torch.randn(101, 768) * torch.logspace(-3, 3, 101)[:, None]
    if precision == "fast":  # Each run has a scale of its own.
        x[::2] *= torch.logspace(-2, 2, 24).repeat_interleave(32)
    cpu = cpu_kernels(2, precision)
    whole = product(cpu, x, matrix, bias)
    assert_product(cpu, whole, x, matrix, bias)
    for size, threads in [(1, 1), (2, 2), (3, 1), (7, 3), (17, 2)]:
        cpu = cpu_kernels(threads, precision)
        parts = [product(cpu, part, matrix, bias) for part in x[:34].split(size)]
        assert torch.equal(torch.cat(parts), whole[:34])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_on_a_cpu_an_input_that_is_not_finite_spoils_its_own_row_alone(poison):
    x = torch.randn(20, 64)
    x[3, 40] = poison
    out = product(cpu_kernels(2), x, random_quantised(SCHEMES["Q8_0"], 70, 64))
    assert out[3].isnan().all() and out.isfinite().sum() == 19 * 70


@every_scheme
def test_on_a_cpu_the_fused_quantised_head_is_the_dense_one_to_the_bit(name):
    cpu = cpu_kernels(2)
    weight = cpu.linear.pack(matrix_of(name, 5003, 2))
    hidden = torch.randn(7, weight.in_features)
    logits = torch.empty(7, 5003)
    cpu.linear.matmul(hidden, weight, logits)
    dense = [*cpu.sampling.top_k(logits[:, :4990], 33), *cpu.sampling.summarise(logits[:, :4990])]
    best, summary = cpu.sampling.head_topk(hidden, weight, 4990, 33, None)
    assert all(map(torch.equal, [*best, *summary], dense))
