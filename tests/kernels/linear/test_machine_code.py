"""The inner loop of the matmul on an H100, for the tiles that a layer of Qwen3-8B gets."""

from unittest import mock

import pytest
import torch
import triton

from benchmarks.no_ops import AbsentChip
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.gpu.tuning.tiles import tile_for
from dovetail_kernels.gpu.tuning.tuner import Tuner
from dovetail_kernels.interface.rowwise import SILU
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from tests.kernels.machine_code import product_loops
from tests.kernels.resources import resources_of

META = torch.device("meta")
BF16 = torch.bfloat16
DOWN = (4096, 12288, None)
GATE_UP = (24576, 4096, SILU)


def compiled_matmul(name, dtype, layer, rows):
    """The loop's opcodes, the weights that a thread takes in one turn, and the bytes spilled."""
    triton.runtime.driver.set_active(AbsentChip(90))
    N, K, gating = layer
    x = torch.empty(rows, K, dtype=dtype, device=META)
    linear = triton_kernels(META).linear
    weight = linear.pack(random_quantised(SCHEMES[name], N, K, META) if name else x.new_empty(N, K))
    run = triton.JITFunction.run
    launches = []

    def compile_only(kernel, *arguments, **options):
        launches.append((run(kernel, *arguments, **options | {"warmup": True}), options))

    def default_tile(tuner, problem, rows):
        return tile_for(problem.default_tiles, rows)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(Tuner, "tile", default_tile),
    ):
        out = x.new_empty(rows, N // 2 if gating else N)
        linear.multiply(linear.input_for(x, weight), weight, out, gating)
    compiled, options = launches[-1]
    loop = product_loops(compiled)[0]
    weights = options["BLOCK_N"] * options["BLOCK_K"] / (32 * options["num_warps"])
    return loop, weights, resources_of(compiled)["spilled"]


def assert_streams(loop, product):
    """All is fetched ahead, nothing goes through shared memory twice, and products overlap."""
    assert loop["LDGSTS"] + loop["UTMALDG"] > 0
    assert loop["LDG"] == loop["STS"] == loop["SHFL"] == loop["HMMA"] == 0
    assert loop["WARPGROUP"] <= 5 and loop[product] >= 4


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("layer", [DOWN, slow(GATE_UP)], ids=["down", "gate_up"])
@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [
        ("INT4", BF16, 2.3),
        ("UINT4", torch.float16, 3.0),
        ("MXFP4", BF16, 3.0),
        ("FP8", BF16, 1.5),
        slow("INT4", torch.float16, 3.0),
        slow("UINT4", BF16, 3.0),
        slow("Q4_0", BF16, 3.0),
        slow("Q8_0", BF16, 3.5),
        slow("Q5_0", BF16, 4.5),
        slow("Q4_K", BF16, 4.6),
        slow("Q5_K", BF16, 5.8),
        slow("Q6_K", BF16, 5.5),
    ],
    ids=str,
)
def test_one_row_spends_few_instructions_on_a_weight(uninterpreted, name, dtype, limit, layer):
    loop, weights, spilled = uninterpreted(compiled_matmul, name, dtype, layer, rows=1)
    print(f"{name} {dtype}: {loop.total() / weights:.2f} instructions a weight")
    assert loop.total() / weights <= limit
    assert spilled == 0
    assert_streams(loop, "QGMMA" if name == "FP8" else "HGMMA")


@pytest.mark.parametrize("name", ["INT4", slow("FP8")])
def test_a_prompt_on_quantised_weights_keeps_the_tensor_cores_busy(uninterpreted, name):
    loop, _, spilled = uninterpreted(compiled_matmul, name, BF16, GATE_UP, rows=8192)
    assert spilled == 0
    assert_streams(loop, "QGMMA" if name == "FP8" else "HGMMA")


def test_a_prompt_on_float_weights_is_loaded_by_tma(uninterpreted):
    """The one loop also holds the way out of each tile, which goes through shared memory."""
    loop, _, spilled = uninterpreted(compiled_matmul, None, BF16, GATE_UP, rows=8192)
    assert spilled == 0
    assert (loop["UTMALDG"], loop["HGMMA"], loop["WARPGROUP"], loop["LDG"]) == (2, 4, 3, 0)
