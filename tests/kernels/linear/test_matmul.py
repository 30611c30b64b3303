"""The Triton matmul: right on every tile, and with the same bits on all of them."""

from unittest import mock

import pytest
import torch

from dovetail_kernels.backends import new_kernels
from dovetail_kernels.checks.target import CheckTarget
from dovetail_kernels.composed.blocks import ComposedBlocks
from dovetail_kernels.gpu.chip import Chip, current_chip
from dovetail_kernels.gpu.linear import tile_tables, tma
from dovetail_kernels.gpu.linear.problem import MatmulProblem
from dovetail_kernels.gpu.linear.weight import MatmulInput, TritonWeight
from dovetail_kernels.gpu.tuning.tiles import Tile, tile_for
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear, PendingNorm
from dovetail_kernels.interface.rowwise import GELU_TANH, SILU, Gating, Norm
from dovetail_kernels.quantised import SCHEMES, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import linear as reference
from tests import backends
from tests.kernels.tensors import activations, assert_matches, blank, fp8_core_error, multiplied

BF16 = torch.bfloat16
FP16 = torch.float16
H100 = Chip(capability=90, multiprocessors=132, shared_bytes=227 << 10)

# A quantised K is cut into two whole spans and a part of one. Most end inside a step.
DEPTHS = {"float": 1100, "Q5_0": 1056, "Q4_K": 1280, "MXFP4": 1120, "FP8": 1152}


@pytest.fixture
def device(monkeypatch):
    return backends.select("triton", monkeypatch)


def matrix_of(name, dtype, rows, depth):
    if name == "float":
        return (torch.randn(rows, depth) / depth**0.5).to(dtype)
    return random_quantised(SCHEMES[name], rows, depth)


def layer(kernels, name, dtype, columns):
    """A packed weight with a bias, and its product in float64."""
    bias = torch.randn(columns).to(dtype)
    matrix = matrix_of(name, dtype, columns, DEPTHS[name])
    plain = matrix if name == "float" else reference.round_weights(matrix, dtype)
    weight = kernels.linear.pack(matrix, bias)
    assert weight.span == (None if name == "float" else 512)
    return weight, lambda x: reference.matmul(multiplied(kernels, x, weight.scheme), plain, bias)


def product(kernels, x, weight):
    """The product, written into the middle of a wider tensor whose edges must stay untouched.

    It is in fp32, as logits are, since rounding to 16 bits would hide most differences.
    """
    wide = blank(x.float(), len(x) + 1, weight.out_features + 8)
    out = wide[:-1, 3:-5]
    kernels.linear.matmul(x, weight, out)
    assert wide.isnan().sum() == wide.numel() - out.numel()
    return out


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float", BF16), ("float", FP16), ("Q5_0", FP16), *((name, BF16) for name in [*DEPTHS][2:])],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_batch(kernels, name, dtype):
    weight, expected = layer(kernels, name, dtype, 21)
    x = activations(kernels, dtype, 131, weight.in_features)
    whole = product(kernels, x, weight)
    assert_matches(whole, expected(x), fp8_core_error(kernels, x, weight.scheme))
    for rows in (slice(130, 131), slice(5, 22), slice(69, 130)):
        assert torch.equal(product(kernels, x[rows], weight), whole[rows])


@pytest.mark.parametrize("gating", [None, SILU], ids=["plain", "gated"])
def test_a_product_by_tma_has_the_bits_of_one_by_pointers(kernels, monkeypatch, gating):
    """The gates and the values both end inside a block, and so do the rows and K."""
    matrix = matrix_of("float", BF16, 300, 136)
    weight = kernels.linear.pack(matrix, torch.randn(300))
    x = activations(kernels, BF16, 131, 136)
    by_tma = mock.Mock(wraps=tma.matmul)
    monkeypatch.setattr(tma, "matmul", by_tma)
    out = blank(x, 131, 150 if gating else 300)
    problem = MatmulProblem.of(MatmulInput(x), weight, gating, out, current_chip())
    run = problem.sample(131)
    expected = run(problem.plain_tile).clone()
    run(problem.plain_tile).fill_(torch.nan)
    assert torch.equal(
        run(tile_tables.fitted(Tile(128, 256, 64, 8, 3), None, problem.chip)), expected
    )
    assert by_tma.call_count == problem.chip.has_tma


def test_another_order_over_k_gives_other_bits(kernels):
    """So the test above would notice spans that follow the row count."""
    weight, _ = layer(kernels, "Q4_K", BF16, 21)
    x = activations(kernels, BF16, 1, weight.in_features)
    in_spans = product(kernels, x, weight)
    vars(weight)["span"] = None
    assert not torch.equal(product(kernels, x, weight), in_spans)


@pytest.mark.parametrize(
    "name", ["float", "MXFP4", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Q5_0", "FP8"))]
)
def test_every_tile_that_tuning_may_choose_gives_the_plain_tiles_bits(kernels, name):
    weight, _ = layer(kernels, name, BF16, 48)
    x = kernels.linear.input_for(activations(kernels, BF16, 1, weight.in_features), weight)
    problem = MatmulProblem.of(x, weight, SILU, blank(weight.bias.float(), 1, 24), current_chip())
    tiles = {tile for rows in (32, 256) for tile in problem.candidates(rows)}
    tiles |= {*problem.default_tiles.values()}
    if not backends.ON_GPU:  # The interpreter knows nothing of warps and stages.
        tiles = {tile._replace(num_warps=4, num_stages=2) for tile in tiles}
    assert len(tiles) > 12
    run = problem.sample(19)
    out = run(problem.plain_tile)
    expected = out.clone()
    assert expected.isfinite().all()
    for tile in tiles:
        out.fill_(torch.nan)
        assert torch.equal(run(tile_tables.fitted(tile, weight.scheme, problem.chip)), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", SCHEMES)
def test_a_weight_in_16_bits_is_within_two_roundings_of_the_files(kernels, name, dtype):
    """The identity matrix reads the weights out. An offset's rounding counts by its own size."""
    matrix = matrix_of(name, dtype, 5, 256)
    weights = product(
        kernels, torch.eye(256).to(kernels.device, dtype), kernels.linear.pack(matrix)
    )
    exact = dequantise(matrix)
    largest = exact.abs().unflatten(1, (-1, matrix.scheme.group)).amax(2)
    size = (
        largest.repeat_interleave(matrix.scheme.group, 1) if matrix.scheme.offset else exact.abs()
    )
    eps = torch.finfo(dtype).eps
    assert ((weights.cpu().T - exact).abs() <= eps * (size + torch.finfo(dtype).tiny)).all()


def test_precise_multiplies_fp8_weights_by_activations_that_are_not_rounded(device):
    kernels = new_kernels(torch.device(device), 1, precision="precise")
    matrix = matrix_of("FP8", BF16, 21, DEPTHS["FP8"])
    for dtype in (BF16, FP16):
        x = activations(kernels, dtype, 3, DEPTHS["FP8"])
        out = product(kernels, x, kernels.linear.pack(matrix))
        assert_matches(out, reference.matmul(x.cpu(), dequantise(matrix)))


def test_an_outlier_costs_no_other_row_or_group_its_fp8_range(kernels):
    matrix = matrix_of("FP8", BF16, 21, 256)
    matrix.codes[:, :128] = 0
    weight = kernels.linear.pack(matrix)
    x = activations(kernels, BF16, 3, 256)
    usual = product(kernels, x, weight)
    x[0, 5] = 1e6
    x[1] = 0
    out = product(kernels, x, weight)
    assert torch.equal(out[::2], usual[::2]) and not out[1].any()


@pytest.mark.parametrize(
    ("name", "gating"),
    [("float", SILU), ("FP8", GELU_TANH), ("MXFP4", Gating(slope=1.702, limit=1.5, offset=1.0))],
)
def test_a_fused_mlp_has_the_bits_of_its_separate_launches(kernels, name, gating):
    """Rows go the separate way when the engine has adapters."""
    width = 640
    inner = 128 if name == "FP8" else 96

    def packed(rows, depth):
        bias = torch.randn(rows).to(BF16)
        return PackedLinear((kernels.linear.pack(matrix_of(name, BF16, rows, depth), bias),))

    mlp = GatedWeights(packed(2 * inner, width), packed(width, inner), gating)
    x = activations(kernels, BF16, 19, width)
    norm = Norm(torch.rand(width, device=kernels.device) + 0.5, 1e-6)

    def run(blocks):
        out = blank(x, *x.shape)
        blocks.gated_mlp(PendingNorm(x, norm, out), mlp, CheckTarget(kernels, BF16).batch(19), out)
        return out

    separate = run(ComposedBlocks(kernels.linear, kernels.rowwise, kernels.lora))
    assert separate.isfinite().all() and torch.equal(run(kernels.blocks), separate)


@pytest.mark.parametrize(
    ("shape", "published"),
    [
        ((6144, 4096), {16: (16, 64), 64: (64, 64), 256: (128, 128)}),
        ((4096, 4096), {16: (16, 32), 32: (32, 32)}),
        ((24576, 4096), {16: (16, 64), 32: (32, 128), 256: (128, 128)}),
    ],
)
def test_the_rule_for_float_tiles_gives_those_published_for_qwen3_8b(shape, published):
    data = torch.empty(shape, dtype=BF16, device="meta")
    weight = TritonWeight(
        *shape, data=data, bias=None, scheme=None, order=None, whole_rows=shape[0]
    )
    table = tile_tables.default_tiles(weight, 2, H100)
    assert {rows: tile_for(table, rows)[:2] for rows in published} == published


def test_rows_of_a_taller_matrix_are_another_problem(kernels):
    """Their spans of K follow the whole matrix, so they need other variants of the kernel."""
    whole = kernels.linear.pack(matrix_of("Q4_0", BF16, 16, 1024))
    part = kernels.linear.part_of(whole, whole_rows=32768)
    x = kernels.linear.input_for(activations(kernels, BF16, 1, 1024), part)
    out = blank(x.values, 1, 16)
    assert len({MatmulProblem.of(x, each, None, out, H100).name for each in (part, whole)}) == 2
