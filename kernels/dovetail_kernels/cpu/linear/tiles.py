"""Chooses the form of each `fast` tile for this processor. No choice changes a bit.

A form that needs a special instruction is used only after it has given the plain form's bits on a
fixed sample, which holds extreme and denormal values.
"""

import functools
import itertools
import logging
import math
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from dovetail_kernels.cpu.linear import bf16, dots, matmul
from dovetail_kernels.cpu.runtime import amx, x86
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch
from dovetail_kernels.cpu.runtime.program import Program
from dovetail_kernels.cpu.runtime.thread_pool import ThreadPool
from dovetail_kernels.quantised import Quantised, Scheme
from dovetail_kernels.random_weights import random_quantised

log = logging.getLogger(__name__)

Stored = Scheme | torch.dtype

_TIMED = bf16.NATIVE, dots.AMX
"""On some processors these may be slower than the next form, so they must win on the sample."""

_ROWS = 71
_FEW_ROWS = 3  # These are multiplied again by themselves, since few rows have other tiles.
_COLUMNS = 160  # With an odd number of panels, both the paired tiles and the single ones run.
_ORDINARY_FROM = 32  # Compact panels spill extreme columns, so the rest have ordinary values.
_DEPTH = 768


def forms(stored: Stored) -> list[str]:
    """The forms that this processor can run, best first. The last is the plain one."""
    if stored == torch.bfloat16:
        return [bf16.NATIVE] * x86.HAS_BF16 + [bf16.PLAIN]
    if isinstance(stored, Scheme) and stored.code != "e4m3":
        special = {
            dots.AMX: x86.HAS_VNNI and amx.is_usable(),
            dots.VNNI: x86.HAS_VNNI,
            dots.MADD: x86.HAS_BYTES,
        }
        return [form for form, usable in special.items() if usable] + [dots.PLAIN]
    return [""]  # The other types would lose bits in bf16, so they are multiplied in fp32.


@functools.cache
def fast_tile(stored: Stored) -> str:
    *_, plain = candidates = forms(stored)
    product = functools.cache(functools.partial(sample_product, stored))
    for form, next_best in itertools.pairwise(candidates):
        if not same_bits(product(form)(), product(plain)()):
            log.warning("The %s tile gives wrong bits on this machine, so it is not used.", form)
        elif form not in _TIMED or _seconds(product(form)) < _seconds(product(next_best)):
            return form
    return plain


def same_bits(a: Tensor, b: Tensor) -> bool:
    """NaNs count as equal: their signs and payloads reach no answer."""
    return bool(((a.view(torch.int32) == b.view(torch.int32)) | (a.isnan() & b.isnan())).all())


def sample_product(stored: Stored, form: str) -> Callable[[], Tensor]:
    """A function that multiplies the fixed sample with one form of a tile."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        x = _extreme_floats(_ROWS, _DEPTH)
        bias = _extreme_floats(1, _COLUMNS)[0] * 1e-30
        matrix: Tensor | Quantised
        if isinstance(stored, Scheme):
            matrix = _extreme_codes(stored)
        else:
            matrix = _extreme_floats(_COLUMNS, _DEPTH - 1).to(stored)
            matrix[_ORDINARY_FROM:].normal_()
    x = x[:, : matrix.shape[1]].contiguous()
    weight = matmul.new_weight(Arena(), matrix, bias, form)
    pool = ThreadPool(1)
    packing = matmul.pack(matrix, weight)
    pool.run(Program(packing))
    rounding, inputs = matmul.round_inputs(x, weight, Scratch())
    out = torch.empty(_ROWS + _FEW_ROWS, _COLUMNS)
    launches = [*rounding, matmul.linear(inputs, weight, out, 1)]
    launches.append(matmul.linear(inputs[:_FEW_ROWS], weight, out[_ROWS:], 1))
    program = Program(launches).keep_alive(launches)

    def multiply() -> Tensor:
        pool.run(program)
        return out

    return multiply


def _seconds(product: Callable[[], Tensor]) -> float:
    return min(timeit.repeat(product, number=1, repeat=20))


def _extreme_floats(rows: int, depth: int) -> Tensor:
    """Rows of every size. Some are constant, and the products of some are denormal or infinite."""
    sizes = torch.tensor([1, 1, 1e-3, 1e-16, 1e-17, 1e-20, 1e-40, 0, 1e18, 3e37])
    values = torch.randn(rows, depth, dtype=torch.float32) * sizes.repeat(rows)[:rows, None]
    values[10:11] = 1
    values[11:12] = -1
    values[20:21, 5] = math.inf
    values[21:22, 5] = math.nan
    return values


def _extreme_codes(scheme: Scheme) -> Quantised:
    """Two rows hold only the least and the greatest code, which makes the largest sums."""
    matrix = random_quantised(scheme, _COLUMNS, _DEPTH)
    values = matrix.codes.view(torch.uint8) if scheme.offset else matrix.codes
    values[0], values[1] = values.min(), values.max()
    return matrix
