"""The launches of `mix` on an H100 and their inner loops, for the experts of published models."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton

from benchmarks.no_ops import AbsentChip
from dovetail_kernels.checks.target import CheckTarget
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.gpu.tuning.tiles import tile_for
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.rowwise import SILU
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from tests.kernels.machine_code import product_loops
from tests.kernels.resources import resources_of

META = torch.device("meta")
BF16 = torch.bfloat16
ROUTE = "_route_kernel"
PRODUCT = "_expert_matmul_kernel"
COMBINE = "_combine_kernel"
TO_FP8 = "_quantise_fp8_kernel"


class Shape(NamedTuple):
    experts: int
    top_k: int
    width: int
    inner: int
    biased: bool = False


QWEN3_30B = Shape(experts=128, top_k=8, width=2048, inner=768)
GPT_OSS_20B = Shape(experts=32, top_k=4, width=2880, inner=2880, biased=True)


def launches_of(shape, name, rows):
    """Each launch's kernel, arguments and options. Nothing is compiled."""
    triton.runtime.driver.set_active(AbsentChip(90))
    kernels = triton_kernels(META)
    x = torch.empty(rows, shape.width, dtype=BF16, device=META)

    def stack(N, K):
        matrix = random_quantised(SCHEMES[name], N, K, META) if name else x.new_empty(N, K)
        biases = x.new_empty(shape.experts, N) if shape.biased else None
        one = kernels.linear.pack_stack([matrix], biases)
        return PackedLinear((replace(one, data=one.data.expand(shape.experts, -1, -1)),))

    gate_up = stack(2 * shape.inner, shape.width)
    weights = GatedWeights(gate_up, stack(shape.width, shape.inner), SILU)
    logits = torch.empty(rows, shape.experts, device=META)
    batch = CheckTarget(kernels, BF16).batch(rows)
    launches = []

    def record(kernel, *arguments, **options):
        launches.append((kernel, arguments, options))

    def default_tile(tuner, problem, rows):
        return tile_for(problem.default_tiles, rows)

    with (
        mock.patch.object(triton.JITFunction, "run", record),
        mock.patch.object(Tuner, "tile", default_tile),
    ):
        kernels.experts.mix(x, logits, Gate(shape.top_k), weights, batch, x)
    return launches


def launched_names(shape, name, rows):
    return [kernel.__name__ for kernel, _, _ in launches_of(shape, name, rows)]


def compiled_products(shape, name, rows):
    """For each product: its loop, the weights that a thread takes in one turn, and its spills."""
    products = []
    for kernel, arguments, options in launches_of(shape, name, rows):
        if kernel.__name__ == PRODUCT:
            compiled = kernel.run(*arguments, **options | {"warmup": True})
            (loop,) = product_loops(compiled)
            weights = options["BLOCK_N"] * options["BLOCK_K"] / (32 * options["num_warps"])
            products.append((loop, weights, resources_of(compiled)["spilled"]))
    return products


@pytest.mark.parametrize(
    ("shape", "name", "rows", "expected"),
    [
        (QWEN3_30B, None, 1, [PRODUCT, PRODUCT]),
        (QWEN3_30B, None, 2, [ROUTE, PRODUCT, PRODUCT]),
        (QWEN3_30B, None, 1024, [ROUTE, PRODUCT, PRODUCT]),
        (QWEN3_30B, None, 8192, [ROUTE, PRODUCT, PRODUCT, COMBINE]),
        (QWEN3_30B, "FP8", 1, [TO_FP8, PRODUCT, TO_FP8, PRODUCT]),
        (GPT_OSS_20B, "MXFP4", 1, [PRODUCT, PRODUCT]),
        (GPT_OSS_20B, "MXFP4", 256, [ROUTE, PRODUCT, PRODUCT]),
    ],
)
def test_mix_takes_few_launches(uninterpreted, shape, name, rows, expected):
    assert uninterpreted(launched_names, shape, name, rows) == expected


def test_one_row_of_gpt_oss_spends_at_most_three_instructions_on_a_weight(uninterpreted):
    products = uninterpreted(compiled_products, GPT_OSS_20B, "MXFP4", rows=1)
    assert len(products) == 2
    for loop, weights, spilled in products:
        print(f"{loop.total() / weights:.2f} instructions a weight")
        assert loop.total() / weights <= 3
        assert spilled == 0
        assert loop["LDGSTS"] > 0
        assert loop["HGMMA"] >= 4
        assert loop["LDG"] == loop["STS"] == loop["SHFL"] == loop["HMMA"] == 0
