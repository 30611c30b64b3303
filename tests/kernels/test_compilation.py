"""Every Triton kernel compiles for each chip, within its shared memory and registers."""

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tests.engine import golden_triton
from tests.kernels.compile_for_chip import compile_kernels
from tests.kernels.resources import resources_of

KIB_PER_BLOCK = {80: 163, 86: 99, 90: 227, 100: 227}


@pytest.mark.parametrize(
    ("chip", "coverage"),
    [
        (80, "tiles"),
        (90, "usual"),
        (100, "tiles"),
        *(pytest.param(chip, "everything", marks=pytest.mark.slow) for chip in KIB_PER_BLOCK),
    ],
)
def test_kernels_compile_ahead_of_time(uninterpreted, chip, coverage):
    variants = uninterpreted(compile_kernels, chip, coverage)
    assert {variant["chip"] for variant in variants} == {chip}
    assert 0 < max(variant["shared"] for variant in variants) <= KIB_PER_BLOCK[chip] * 1024
    if chip == 90:
        assert [variant for variant in variants if variant["spilled"]] == []
    if (chip, coverage) == (90, "usual"):
        golden_triton.check_compiled(variants)


def _hold_kernel(x_ptr, N: tl.constexpr):
    x_ptrs = x_ptr + tl.arange(0, N)
    x = tl.load(x_ptrs)
    tl.debug_barrier()
    tl.store(x_ptrs + 1, x)


def held_by_one_warp(count):
    signature = {"x_ptr": "*fp32", "N": "constexpr"}
    source = triton.compiler.ASTSource(triton.jit(_hold_kernel), signature, {"N": count})
    return resources_of(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1}))


def test_a_kernel_with_more_values_than_registers_is_seen_to_spill(uninterpreted):
    few = uninterpreted(held_by_one_warp, 32 * 64)
    many = uninterpreted(held_by_one_warp, 32 * 512)
    assert few["spilled"] == 0
    assert few["registers"] >= 64
    assert many["spilled"] >= 4 * (512 - 255)
