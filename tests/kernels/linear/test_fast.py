"""The tiles of `precision=fast`: their values, and the same bits in every form and batch."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from dovetail_kernels.checks import CheckTarget, layers
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.cpu.linear import dots, tiles
from dovetail_kernels.quantised import SCHEMES, Scheme, dequantise
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.reference import decoder as reference
from tests.kernels.linear import tile_probe

INTEGER_SCHEMES = {name: scheme for name, scheme in SCHEMES.items() if name != "FP8"}
INTEGER_SCHEMES["UINT8"] = Scheme(8, 64, 64, offset=True, scale_bytes=4)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


def product(x, matrix, bias=None, threads=2):
    cpu, out = cpu_kernels(threads, "fast"), torch.empty(len(x), matrix.shape[0])
    cpu.linear(x, cpu.pack(matrix, bias), out)
    return out


def assert_same_in_any_batch(x, matrix, whole, bias=None):
    for size, threads in [(1, 1), (5, 3), (17, 2)]:
        parts = [product(part, matrix, bias, threads) for part in x[:34].split(size)]
        assert torch.equal(torch.cat(parts), whole[:34])


def probe(*arguments, **variables):
    command = [sys.executable, "-m", tile_probe.__name__, *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


@pytest.mark.parametrize(("columns", "depth"), [(1, 1), (33, 37), (300, 530)])
def test_bf16_weights_multiply_inputs_that_are_rounded_to_bf16(columns, depth):
    x, bias = torch.randn(101, depth), torch.randn(columns).bfloat16()
    matrix = (torch.randn(columns, depth) / depth**0.5).bfloat16()
    out = product(x, matrix, bias)
    expected = reference.linear(x.bfloat16(), matrix, bias)
    torch.testing.assert_close(out.double(), expected, rtol=4e-6, atol=4e-6)
    assert_same_in_any_batch(x, matrix, out, bias)


def test_an_embedding_in_pairs_returns_its_rows():
    cpu, matrix, out = cpu_kernels(1, "fast"), torch.randn(77, 19).bfloat16(), torch.empty(4, 19)
    cpu.embed(ids := torch.tensor([76, 0, 15, 33], dtype=torch.int32), cpu.pack(matrix), out)
    assert torch.equal(out, matrix[ids].float())


@pytest.mark.parametrize("name", INTEGER_SCHEMES)
def test_quantised_weights_multiply_inputs_that_are_rounded_to_int8(name):
    matrix, bias = random_quantised(INTEGER_SCHEMES[name], 300, 768), torch.randn(300)
    sizes = torch.logspace(-2, 2, 24).repeat_interleave(32)
    exact = reference.round_to_int8(torch.randn(101, 768) * sizes)
    # A tenth of a step is lost in rounding, except by each run's largest value.
    peaks = exact.unflatten(1, (-1, 32)).abs().amax(2).repeat_interleave(32, 1)
    x = torch.where(exact.abs() < peaks, exact + peaks / 1270, exact)
    out, weights = product(x, matrix, bias), dequantise(matrix)
    scale = exact.square().mean(1, keepdim=True).sqrt() * weights.norm(dim=1)
    limit = 2e-5 if INTEGER_SCHEMES[name].scale_bytes < 4 else 2e-3  # See `dots.unpack_run`.
    assert ((out - reference.linear(exact, weights, bias)).abs() / scale).max() < limit
    assert_same_in_any_batch(x, matrix, out, bias)


def test_columns_that_were_sorted_by_group_multiply_their_own_inputs():
    matrix, order = random_quantised(SCHEMES["UINT4"], 37, 256), torch.randperm(256)
    x = torch.randn(3, 256)
    sorted_by_group = replace(matrix, order=order.int())
    assert torch.equal(product(x, sorted_by_group), product(x[:, order].contiguous(), matrix))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(poison):
    x = torch.randn(20, 64)
    x[3, 40] = poison
    out = product(x, random_quantised(SCHEMES["Q8_0"], 70, 64))
    assert out[3].isnan().all() and out.isfinite().sum() == 19 * 70


@pytest.mark.parametrize("name", ["bf16", "Q4_K"])
def test_an_expert_gives_the_bits_of_a_dense_layer(name):
    cpu, x = cpu_kernels(2, "fast"), torch.randn(37, 256)
    routing, chosen, _ = layers._routed(CheckTarget(cpu, torch.bfloat16))
    matrices = [
        random_quantised(SCHEMES[name], 70, 256)
        if name in SCHEMES
        else torch.randn(70, 256).bfloat16()
        for _ in range(5)
    ]
    cpu.permute(x, routing, copies := torch.empty(111, 256))
    cpu.grouped_linear(copies, cpu.pack_stack(matrices), routing, out := torch.empty(111, 70))
    dense = torch.stack([product(x, matrix) for matrix in matrices], 1)
    assert torch.equal(out[routing.places], dense[torch.arange(37)[:, None], chosen])


@pytest.mark.parametrize(
    "names",
    [
        ["bf16", "Q8_0", "Q6_K"],
        pytest.param(["Q4_0", "Q5_0", "Q4_K", "Q5_K", "MXFP4", "UINT4"], marks=pytest.mark.slow),
    ],
)
def test_every_form_gives_the_same_bits_at_both_vector_widths(names):
    other = probe("bits", *names, DOVETAIL_CPU_LANES=str(24 - tile_probe.LANES))
    for name, forms in tile_probe.bits(*names).items():
        assert len({*forms.values(), *other[name].values()}) == 1, (name, forms, other[name])


def test_the_bf16_instruction_as_specified_gives_the_plain_forms_bits(tmp_path):
    native, plain = probe("specified", NUMBA_CACHE_DIR=str(tmp_path)).values()
    assert native == plain


@pytest.mark.skipif(len(tiles.forms(SCHEMES["Q8_0"])) < 2, reason="needs a special form")
def test_a_form_with_one_wrong_bit_is_not_used(monkeypatch, caplog):
    (best, next_best, *_), sound = tiles.forms(SCHEMES["Q8_0"]), tiles.sample_product

    def faulty(stored, form):
        out = sound(stored, form)()
        out.view(torch.int32)[0, 7] ^= form == best
        return lambda: out

    monkeypatch.setattr(tiles, "sample_product", faulty)
    assert tiles.fast_tile.__wrapped__(SCHEMES["Q8_0"]) == next_best
    assert f"The {best} tile gives wrong bits" in caplog.text


AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"


@on_x86
@pytest.mark.parametrize(
    ("processor", "features", "name", "form", "share"),
    [
        ("znver4", f"{AVX512},+avx512bf16", "bf16", "vdpbf16ps", 0.5),
        ("znver4", f"{AVX512},+avx512vnni", "Q8_0", dots.VNNI, 0.45),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("alderlake", f"{AVX2},+avxvnni", "Q8_0", dots.VNNI, 0.33),
                ("znver3", AVX2, "Q4_0", dots.MADD, 0.22),
                ("skylake-avx512", AVX512, "Q4_0", dots.MADD, 0.25),
                ("znver3", AVX2, "bf16", "fma", 0.5),
            ]
        ),
    ],
)
def test_an_inner_loop_has_its_products_and_little_else(
    processor, features, name, form, share, tmp_path
):
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features, "DOVETAIL_CPU_LANES": ""}
    loop = probe("assembly", name, form, NUMBA_CACHE_DIR=str(tmp_path), **target)
    own = [line for line in loop if ("vfmadd" if form == "fma" else form) in line]
    assert len(own) >= max(24, share * len(loop)), (len(own), len(loop))
    assert all(("zmm" if "avx512f" in features else "ymm") in line for line in own)
