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

from dovetail_kernels.cpu.linear import bf16, linear, tiles
from dovetail_kernels.cpu.runtime import thread_pool, x86
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch
from dovetail_kernels.cpu.runtime.native import LANES
from dovetail_kernels.cpu.runtime.simd import emit_fma
from dovetail_kernels.cpu.runtime.x86 import WORDS
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised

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

    for move, by in ((b.and_, -0x10000), (b.shl, 16)):
        factors = (flushed(move(each, WORDS([by] * LANES))) for each in (first, second))
        sums = flushed(emit_fma(b, *factors, flushed(sums)))
    return sums


def specified():
    """Both bf16 forms in a product and in attention, with the instruction spelt out."""
    from dovetail_kernels.checks import CheckTarget, layers
    from dovetail_kernels.cpu.backend import cpu_kernels

    x86.vdpbf16ps, found = _specified_vdpbf16ps, {}
    for form in (bf16.NATIVE, bf16.PLAIN):
        with mock.patch.object(tiles, "fast_tile", return_value=form):
            torch.manual_seed(0)
            target = CheckTarget(cpu_kernels(1, "fast"), torch.bfloat16)
            outputs = [out for out, _ in layers.attention(target)]
        found[form] = [*map(digest, [tiles.sample_product(torch.bfloat16, form)(), *outputs])]
    return found


def assembly(name, form):
    """The instructions of the block that has the most of the form's own."""
    matrix = torch.zeros(64, 256, dtype=torch.bfloat16)
    matrix = random_quantised(SCHEMES[name], 64, 256) if name in SCHEMES else matrix
    weight = linear.new_weight(Arena(), matrix, None, form)
    _, inputs = linear.round_inputs(torch.zeros(8, 256), weight, Scratch())
    compiled, cfunc = [], numba.cfunc

    def keep(*given, **options):
        return lambda kernel: compiled.append(cfunc(*given, **options)(kernel)) or compiled[-1]

    with mock.patch.object(numba, "cfunc", keep):
        thread_pool.Program([linear.linear(inputs, weight, torch.zeros(8, 64), 1)])
    blocks = re.split(r"\n\.LBB|\n\tj[a-z]+\t.*", compiled[0]._library.get_asm_str())
    block = max(blocks, key=lambda text: text.count("vfmadd" if form == bf16.PLAIN else form))
    return [line.strip() for line in block.splitlines() if line.startswith(("\tv", "\t{vex}"))]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
