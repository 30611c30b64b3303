"""The interpreter computes as a GPU does. Most of these run on a card too, and so check that."""

from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl

from tests import backends

interpreted = pytest.mark.skipif(backends.ON_GPU, reason="needs the interpreter")
needs_fp8 = pytest.mark.skipif(
    backends.ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8"
)
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _on_triton(monkeypatch):
    with torch.device(backends.select("triton", monkeypatch)), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@triton.jit
def _cast(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@triton.jit
def _operators(a, b, out, scaled, scale, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    x = tl.load(a + at)
    y = tl.load(b + at)
    tl.store(out + at, tl.where(x > y, x - y, y * 1.5))
    tl.store(scaled + at, x * scale)


@triton.jit
def _fma(x, y, z, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, tl.fma(tl.load(x + at), tl.load(y + at), tl.load(z + at)))


@triton.jit
def _functions(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    values = tl.load(x + at)
    tl.store(out + at, tl.exp(values))
    tl.store(out + SIZE + at, tl.exp2(values))
    tl.store(out + 2 * SIZE + at, tl.log(values))
    tl.store(out + 3 * SIZE + at, tl.log2(values))


@triton.jit
def _matmul(a, b, out, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, 16)[None, :]
    acc = tl.zeros((BLOCK_M, 16), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * K + k[None, :])
        right = tl.load(b + k[:, None] * 16 + columns)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    tl.store(out + rows * 16 + columns, acc)


def cast(x, dtype):
    out = torch.zeros(len(x), dtype=dtype)
    _cast[(1,)](x, out, len(x))
    return out


def matmul(a, b, block_m, block_k):
    out = torch.zeros(len(a), 16)
    _matmul[(len(a) // block_m,)](a, b, out, len(b), block_m, block_k)
    return out


def test_casts_to_bf16_round_once_to_the_nearest_even():
    # Two ties, whose even neighbours are below and above, and a value that truncation gets wrong.
    floats = 1 + torch.tensor([1, 3, 1.5, 0]) * 2**-8
    assert cast(floats, torch.bfloat16).tolist() == [1, 1 + 2**-6, 1 + 2**-7, 1]
    integers = torch.tensor([-3, 257, 259, 15], dtype=torch.int32)
    assert cast(integers, torch.bfloat16).tolist() == [-3, 256, 260, 15]


@needs_fp8
@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_fp8_has_subnormals_rounds_to_the_nearest_even_and_saturates(wide):
    every = torch.arange(256, dtype=torch.uint8).view(FP8)
    torch.testing.assert_close(cast(every, wide), every.to(wide), rtol=0, atol=0, equal_nan=True)
    given = [17, 19, 31, 2**-10, 3 * 2**-10, 465, -60000, torch.inf]
    expected = [16, 20, 32, 0, 2**-8, 448, -448, 448]
    assert cast(torch.tensor(given, dtype=wide), FP8).float().tolist() == expected


def test_bf16_operators_round_as_torch_does_and_a_float_argument_is_fp32():
    a, b = torch.randn(2, 256).bfloat16()
    out = torch.zeros_like(a)
    scaled = torch.zeros(256)
    _operators[(1,)](a, b, out, scaled, 0.3, 256)
    assert torch.equal(out, torch.where(a > b, a - b, b * 1.5))
    assert torch.equal(scaled, a.float() * 0.3)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_fma_rounds_once(kind):
    x, y, z = torch.randn(3, 256).to(kind)
    # The product is a tie, and only an addend far below its last bit says which way it goes.
    x[:2] = 1 + torch.finfo(kind).eps
    y[:2] = 1.5
    z[:2] = torch.tensor([1, -1]) * torch.finfo(kind).tiny
    out = torch.zeros_like(x)
    _fma[(1,)](x, y, z, out, 256)

    exact = [
        Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in torch.stack([x, y, z], 1).tolist()
    ]
    for side in (-torch.inf, torch.inf):
        neighbours = out.cpu().nextafter(torch.tensor(side, dtype=kind, device="cpu"))
        for value, got, other in zip(exact, out.tolist(), neighbours.tolist(), strict=True):
            assert abs(Fraction(got) - value) <= abs(Fraction(other) - value)
    assert not torch.equal(out, x * y + z)


@interpreted
def test_exp_and_log_are_rounded_correctly_and_so_alike_on_any_processor():
    x = torch.randn(4096) * torch.logspace(-6, 2.2, 4096)
    x[:7] = torch.tensor([0, 1, torch.inf, -torch.inf, torch.nan, 1e-42, -1e30])
    out = torch.zeros(4, 4096)
    _functions[(1,)](x, out, 4096)
    wide = x.double()
    expected = torch.stack([wide.exp(), wide.exp2(), wide.log(), wide.log2()]).float()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_tile_changes_no_bit_of_a_dot(kind):
    a = torch.randn(64, 128).to(kind)
    b = torch.randn(128, 16).to(kind)
    plain = matmul(a, b, 16, 16)
    torch.testing.assert_close(plain.double(), a.double() @ b.double(), rtol=0, atol=1e-4)
    assert torch.equal(matmul(a, b, 32, 128), plain)
    assert torch.equal(matmul(a, b, 64, 32), plain)


@interpreted
@pytest.mark.parametrize(("kind", "step"), [(torch.bfloat16, 16), (FP8, 32)], ids=str)
def test_a_dot_rounds_its_sum_after_each_step(kind, step):
    a = (torch.randn(16, 128) * 30).to(kind)
    b = (torch.randn(128, 16) * 30).to(kind)
    expected = torch.zeros(16, 16)
    for left, right in zip(a.double().split(step, 1), b.double().split(step), strict=True):
        expected = (expected + left @ right).float()
    assert torch.equal(matmul(a, b, 16, 64), expected)
    assert not torch.equal(expected, (a.double() @ b.double()).float())
