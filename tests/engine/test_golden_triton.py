"""The Triton path's bits change only with its version, which is in the fingerprint."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from dovetail_engine.layers.rope import Rope
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.backends import new_kernels
from tests import backends
from tests.engine import golden_triton
from tests.kernels.arithmetic import arithmetic_of

QUICK = {
    "qwen3_5_moe bfloat16 fast",
    "gpt_oss MXFP4 fast",
    "llama FP8 fast",
    "llama INT4 fast wide",
    "bert bfloat16 fast",
}


@pytest.mark.skipif(backends.ON_GPU, reason="the hashes are the interpreter's")
@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[] if c in QUICK else pytest.mark.slow) for c in golden_triton.CASES],
)
def test_no_bit_changes_unless_the_version_does(case):
    recorded = golden_triton.recorded()["answers"].get(case)
    assert golden_triton.digest(case) == recorded, golden_triton.ADVICE


def test_a_ropes_table_has_the_bits_of_exact_powers_and_not_of_this_processor(monkeypatch):
    """In fp32, torch's AVX2 and AVX-512 forms both get some of Qwen3's powers wrong."""
    kernels = new_kernels(torch.device(backends.select("triton", monkeypatch)), threads=1)
    table = WeightLoader(None, kernels, torch.bfloat16, positions=4096).rope_table(Rope(1e6), 128)
    powers = torch.tensor([1e6 ** (pair / 64) for pair in range(64)])
    angles = (4095 * (1 / powers)).tolist()
    assert torch.equal(table[4095, :64].cpu(), torch.tensor([*map(math.cos, angles)]))


def _softmax_kernel(x_ptr, N: tl.constexpr, SUMS: tl.constexpr):
    x_ptrs = x_ptr + tl.arange(0, N)
    x = tl.load(x_ptrs)
    x = tl.exp(x - tl.max(x))
    tl.store(x_ptrs, x / tl.sum(x) if SUMS else x)


def softmax_arithmetic(sums, alignment=16, **options):
    signature = {"x_ptr": "*fp32", "N": "constexpr", "SUMS": "constexpr"}
    constants = {"N": 1024, "SUMS": sums}
    aligned = {(0,): [["tt.divisibility", alignment]]}
    source = triton.compiler.ASTSource(triton.jit(_softmax_kernel), signature, constants, aligned)
    return arithmetic_of(triton.compile(source, GPUTarget("cuda", 90, 32), options))


def test_warps_and_layouts_count_as_arithmetic_only_in_a_kernel_that_sums(uninterpreted):
    summing = uninterpreted(softmax_arithmetic, True)
    assert summing != uninterpreted(softmax_arithmetic, True, num_warps=8)
    assert summing != uninterpreted(softmax_arithmetic, True, enable_fp_fusion=False)
    assert summing != uninterpreted(softmax_arithmetic, True, alignment=4)
    assert any(line.startswith("ex2.approx") for line in summing)
    other = uninterpreted(softmax_arithmetic, False)
    assert other == uninterpreted(softmax_arithmetic, False, num_warps=8)
