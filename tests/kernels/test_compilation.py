"""Every Triton kernel compiles for each chip, within its shared memory and registers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tests.kernels.resources import resources_of

KIB_PER_BLOCK = {80: 163, 86: 99, 90: 227, 100: 227}


@pytest.mark.parametrize(
    ("chip", "flags"),
    [
        *((chip, []) for chip in (80, 90, 100)),
        *(pytest.param(chip, ["--everything"], marks=pytest.mark.slow) for chip in KIB_PER_BLOCK),
    ],
    ids=str,
)
def test_kernels_compile_ahead_of_time(chip, flags):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_for_chip", str(chip), *flags],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
    )
    variants = json.loads(printed)
    assert 0 < max(variant["shared"] for variant in variants) <= KIB_PER_BLOCK[chip] * 1024
    if chip == 90:
        assert [variant for variant in variants if variant["spilled"]] == []


def _hold(x, COUNT: tl.constexpr):
    places = x + tl.arange(0, COUNT)
    values = tl.load(places)
    tl.debug_barrier()
    tl.store(places + 1, values)


def held_by_one_warp(count):
    signature = {"x": "*fp32", "COUNT": "constexpr"}
    source = triton.compiler.ASTSource(triton.jit(_hold), signature, {"COUNT": count})
    return resources_of(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1}))


def test_a_kernel_with_more_values_than_registers_is_seen_to_spill(uninterpreted):
    few, many = (uninterpreted(held_by_one_warp, 32 * each) for each in (64, 512))
    assert (few["spilled"], few["registers"] >= 64) == (0, True)
    assert many["spilled"] >= 4 * (512 - 255)
