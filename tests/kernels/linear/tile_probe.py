"""Run in a process of its own, since the vector width and the target are fixed at import.

`bits` prints a digest of each form's products. `assembly` prints the tiles' inner loops.
"""

import hashlib
import json
import re
import sys
from unittest import mock

import numba
import torch

from dovetail_kernels.checks import CheckTarget, attention
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.cpu.linear import bf16, compact, dots, matmul, tiles
from dovetail_kernels.cpu.runtime import amx, program, x86
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch
from dovetail_kernels.cpu.runtime.native import LANES
from dovetail_kernels.cpu.runtime.simd import emit_fma
from dovetail_kernels.cpu.runtime.x86 import WORDS
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from tests.kernels.linear.amx_model import MatrixUnit

FORMATS = {"bf16": torch.bfloat16, **SCHEMES}


def digest(tensor):
    return hashlib.sha256(tensor.nan_to_num(7.0, 8.0, 9.0).numpy()).hexdigest()[:12]


def bits(*names):
    return {
        name: {
            f: digest(tiles.sample_product(FORMATS[name], f)()) for f in tiles.forms(FORMATS[name])
        }
        for name in names
    }


def _specified_vdpbf16ps(b, sums, first, second):
    """Intel's pseudocode: the odd product and then the even, with denormals as zero throughout."""

    def flushed(words):
        words = b.bitcast(words, WORDS)
        tiny = b.icmp_unsigned("==", b.and_(words, WORDS([0x7F800000] * LANES)), WORDS(None))
        return b.bitcast(b.select(tiny, b.and_(words, WORDS([-(2**31)] * LANES)), words), sums.type)

    first, second = (b.bitcast(each, WORDS) for each in (first, second))
    for move, by in ((b.and_, -0x10000), (b.shl, 16)):
        factors = (flushed(move(each, WORDS([by] * LANES))) for each in (first, second))
        sums = flushed(emit_fma(b, *factors, flushed(sums)))
    return sums


def bf16_bits(form):
    """One form of the bf16 tile, in a product and in attention."""
    with mock.patch.object(tiles, "fast_tile", return_value=form):
        torch.manual_seed(0)
        attended = [out for out, _ in attention.causal(CheckTarget(cpu_kernels(1), torch.bfloat16))]
    return [digest(out) for out in (tiles.sample_product(torch.bfloat16, form)(), *attended)]


def specified(form):
    """`bf16_bits`, with the instruction spelt out. Its weights are compact on any processor."""
    compact.TILES = {bf16.NATIVE}
    x86.vdpbf16ps = _specified_vdpbf16ps
    return bf16_bits(form)


def amx_bits(*names):
    """The AMX form's products on a model of the unit, and how many matrix products it made."""
    unit = MatrixUnit()
    amx.emit = unit.emit
    digests = {name: digest(tiles.sample_product(FORMATS[name], dots.AMX)()) for name in names}
    return {"digests": digests, "products": unit.products, "faults": unit.faults}


def assembly(name, form):
    """The instructions of the block that has the most of the form's own."""
    matrix = torch.zeros(64, 256, dtype=torch.bfloat16)
    matrix = random_quantised(SCHEMES[name], 64, 256) if name in SCHEMES else matrix
    weight = matmul.new_weight(Arena(), matrix, None, form)
    _, inputs = matmul.round_inputs(torch.zeros(8, 256), weight, Scratch())
    compiled = []
    cfunc = numba.cfunc

    def keep(*given, **options):
        return lambda kernel: compiled.append(cfunc(*given, **options)(kernel)) or compiled[-1]

    with mock.patch.object(numba, "cfunc", keep):
        program.Program([matmul.linear(inputs, weight, torch.zeros(8, 64), 1)])
    blocks = re.split(r"\n\.LBB|\n\tj[a-z]+\t.*", compiled[0]._library.get_asm_str())
    own = "\tvfmadd" if form == bf16.PLAIN else f"\t{form}"
    block = max(blocks, key=lambda text: text.count(own))
    return [
        line.strip() for line in block.splitlines() if line.startswith(("\tv", "\tt", "\t{vex}"))
    ]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
