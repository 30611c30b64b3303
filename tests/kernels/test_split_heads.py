"""On a GPU, a rank's few heads are summed in the order that all of a layer's are.

Triton lays a sum out by the alignment of its rows, which can follow a count of heads. That leaves
no trace in the interpreter, so the kernels are compiled for sm_90 and their layouts are compared.
"""

from unittest import mock

import pytest
import torch
import triton

from benchmarks.no_ops import AbsentChip
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.interface.attention import Heads, Rotary
from dovetail_kernels.interface.recurrent import COLUMNS, TAPS, DeltaShape, DeltaWeights, StateBatch
from dovetail_kernels.interface.rowwise import Norm
from tests.kernels.arithmetic import arithmetic_of
from tests.kernels.compile_for_chip import META, empty, new_cache

ROWS = 8
BF16 = torch.bfloat16


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def call_attention(kernels, heads):
    cache, batch = new_cache(kernels, heads, BF16, ROWS)
    norm = Norm(floats(heads.dim), 1e-6)
    qkv = empty(ROWS, heads.fused_width, dtype=BF16)
    kernels.attention.rope_and_cache(qkv, Rotary(floats(64, heads.dim), norm, norm), batch, cache)
    out = empty(ROWS, heads.query * heads.dim, dtype=BF16)
    kernels.attention.attend(qkv, batch, cache, None, out)


def call_delta_net(kernels, shape):
    by_head = floats(shape.value_heads)
    taps = floats(TAPS, shape.channels)
    kernels.recurrent.delta_net(
        empty(ROWS, shape.fused_width, dtype=BF16),
        DeltaWeights(taps, by_head, by_head, floats(shape.value_dim), 1e-6),
        StateBatch(empty(4, COLUMNS), empty(ROWS)),
        kernels.recurrent.new_states(4, shape),
        floats(ROWS, shape.scratch_width),
        empty(ROWS, shape.out_width, dtype=BF16),
    )


def compiled_arithmetic(shape):
    triton.runtime.driver.set_active(AbsentChip(90))
    run = triton.JITFunction.run
    found = {}

    def compile_only(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        found[compiled.name] = arithmetic_of(compiled)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        call = call_attention if isinstance(shape, Heads) else call_delta_net
        call(triton_kernels(META), shape)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whole", "share"),
    [
        (Heads(32, 4, 128), Heads(16, 2, 128)),
        (Heads(32, 4, 128), Heads(4, 1, 128)),
        (Heads(8, 2, 256), Heads(1, 1, 256)),
        *(
            (DeltaShape(16, heads, 128, 128), DeltaShape(16 // size, heads // size, 128, 128))
            for heads, size in [(32, 2), (48, 4), (16, 8), (48, 16)]
        ),
    ],
    ids=str,
)
def test_a_share_of_the_heads_compiles_to_the_same_sums(uninterpreted, whole, share):
    expected = uninterpreted(compiled_arithmetic, whole)
    assert any(line.startswith("reduce") for lines in expected.values() for line in lines)
    assert uninterpreted(compiled_arithmetic, share) == expected
