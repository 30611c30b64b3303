"""The CPU's tiles for `precision=fast` give the same bits in every form, and have tight loops."""

import json
import os
import platform
import subprocess
import sys

import pytest
import torch

from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.cpu.experts.sorted_copies import Routing
from dovetail_kernels.cpu.linear import bf16, dots, tiles
from dovetail_kernels.cpu.runtime import x86
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from tests.kernels.linear import tile_probe

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


def probe(*arguments, **variables):
    command = [sys.executable, "-m", tile_probe.__name__, *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


@pytest.mark.parametrize("name", ["bf16", "Q8_0", pytest.param("Q4_K", marks=pytest.mark.slow)])
def test_an_expert_gives_the_bits_of_a_dense_layer(name):
    cpu = cpu_kernels(2)
    x = torch.randn(37, 256)
    if name in SCHEMES:
        matrices = [random_quantised(SCHEMES[name], 70, 256) for _ in range(5)]
    else:
        matrices = list(torch.randn(5, 70, 256).bfloat16())
    routing = Routing(
        experts=torch.empty(37, 3, dtype=torch.int32),
        weights=torch.empty(37, 3),
        places=torch.empty(37, 3, dtype=torch.int32),
        starts=torch.empty(6, dtype=torch.int32),
    )
    copies = torch.empty(111, 256)
    out = torch.empty(111, 70)
    cpu.experts.route(torch.randn(37, 5), torch.arange(37, dtype=torch.int32), True, routing)
    cpu.experts.permute(x, routing, copies)
    cpu.experts.grouped_matmul(copies, cpu.linear.pack_stack(matrices), routing, out)
    dense = torch.empty(5, 37, 70)
    for matrix, product in zip(matrices, dense, strict=True):
        cpu.linear.matmul(x, cpu.linear.pack(matrix), product)
    assert torch.equal(out[routing.places], dense[routing.experts, torch.arange(37)[:, None]])


@pytest.mark.parametrize(
    "names",
    [
        ["bf16", "Q8_0"],
        pytest.param(
            ["Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "UINT4"], marks=pytest.mark.slow
        ),
    ],
    ids=" ".join,
)
def test_every_form_gives_the_same_bits_at_both_vector_widths(names):
    other = probe("bits", *names, DOVETAIL_CPU_LANES=str(24 - tile_probe.LANES))
    for name, forms in tile_probe.bits(*names).items():
        assert len({*forms.values(), *other[name].values()}) == 1, (name, forms, other[name])


@pytest.mark.skipif(not x86.HAS_BF16, reason="needs AVX-512 BF16")
def test_the_bf16_instruction_gives_the_plain_forms_bits():
    assert tile_probe.bf16_bits(bf16.NATIVE) == tile_probe.bf16_bits(bf16.PLAIN)


# Where the instruction itself runs, its specification adds little.
@pytest.mark.parametrize(
    "form", [pytest.param(bf16.NATIVE, marks=pytest.mark.slow if x86.HAS_BF16 else ())]
)
def test_the_bf16_instruction_as_specified_gives_the_plain_forms_bits(form, tmp_path):
    specified = probe("specified", form, NUMBA_CACHE_DIR=str(tmp_path))
    assert specified == tile_probe.bf16_bits(bf16.PLAIN)


@pytest.mark.skipif(not x86.HAS_VNNI or tile_probe.LANES != 16, reason="needs AVX-512 VNNI")
@pytest.mark.parametrize(
    "names",
    [["Q8_0"], pytest.param(["Q4_0", "Q5_K", "Q6_K", "MXFP4", "UINT4"], marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_amx_as_specified_gives_the_plain_forms_bits(names, tmp_path):
    modelled = probe("amx_bits", *names, NUMBA_CACHE_DIR=str(tmp_path))
    plain = {name: tiles.sample_product(SCHEMES[name], dots.PLAIN)() for name in names}
    assert modelled["digests"] == {name: tile_probe.digest(out) for name, out in plain.items()}
    assert modelled["products"] and not modelled["faults"]


@pytest.mark.skipif(len(tiles.forms(SCHEMES["Q8_0"])) < 2, reason="needs a special form")
def test_a_form_with_one_wrong_bit_is_not_used(monkeypatch, caplog):
    best, next_best, *_ = tiles.forms(SCHEMES["Q8_0"])
    sound = tiles.sample_product

    def faulty(stored, form):
        out = sound(stored, form)()
        out.view(torch.int32)[0, 7] ^= form == best
        return lambda: out

    monkeypatch.setattr(tiles, "sample_product", faulty)
    monkeypatch.setattr(tiles, "_TIMED", ())
    assert tiles.fast_tile.__wrapped__(SCHEMES["Q8_0"]) == next_best
    assert f"The {best} tile gives wrong bits" in caplog.text


AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"


@on_x86
@pytest.mark.parametrize(
    ("processor", "features", "name", "form", "share"),
    [
        ("znver4", f"{AVX512},+avx512vnni", "Q8_0", dots.VNNI, 0.45),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("cooperlake", f"{AVX512},+avx512bf16", "bf16", "vdpbf16ps", 0.5),
                ("znver4", f"{AVX512},+avx512bf16,+sse4a", "bf16", "vdpbf16ps", 0.5),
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


@on_x86
@pytest.mark.slow
def test_the_amx_form_compiles_to_a_run_of_matrix_instructions(tmp_path):
    features = f"{AVX512},+avx512vnni,+amx-tile,+amx-int8"
    target = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": features}
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "DOVETAIL_CPU_LANES": "", **target}
    block = [line.split()[0] for line in probe("assembly", "Q8_0", dots.AMX, **variables)]
    counts = [block.count(name) for name in ("tileloadd", "tilezero", dots.AMX, "tilestored")]
    assert counts == [5, 4, 4, 4]
