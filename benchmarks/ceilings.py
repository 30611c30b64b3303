"""What this processor can do at best: bare loops of one instruction, and a plain read of memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.linear import bf16, dots
from dovetail_kernels.cpu.runtime import native, x86
from dovetail_kernels.cpu.runtime.memory import Arena
from dovetail_kernels.cpu.runtime.native import F32, I64, LANES, Pointer, Signed
from dovetail_kernels.cpu.runtime.program import Launch, Program
from dovetail_kernels.cpu.runtime.simd import WIDTH, emit_fma, load, splat, total
from dovetail_kernels.cpu.runtime.thread_pool import ThreadPool

_CHAINS = 12
_TURNS = 1 << 18
_FLOATS = ir.VectorType(F32, LANES)
_READ_BYTES = 1 << 30
_STREAM_FLOATS = 1 << 16
_TURN_LINES = 8  # With fewer, the loops' own instructions would slow the read.


def _fma(b: Any, x: Any, y: Any) -> Any:
    floats = b.bitcast(y, _FLOATS)
    return emit_fma(b, floats, floats, b.bitcast(x, _FLOATS))


_INSTRUCTIONS: dict[str, tuple[int, Callable[[Any, Any, Any], Any]]] = {
    bf16.PLAIN: (1, _fma),
    bf16.NATIVE: (2, lambda b, x, y: x86.vdpbf16ps(b, b.bitcast(x, _FLOATS), y, y)),
    dots.VNNI: (4, lambda b, x, y: x86.vpdpbusd(b, x, y, y)),
    dots.MADD: (4, x86.pmaddubsw),
}
"""By tile: the multiply-adds of its instruction in each word, and how to emit it."""


class _Args(NamedTuple):
    memory: Pointer
    count: int


def _bare_loop(tile: str) -> Callable[..., None]:
    @intrinsic
    def turn(_: Any, memory: Any, turns: Any) -> Signed:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            other, *starts = (
                native.emit_load(b, args[0], i * LANES, x86.WORDS) for i in range(_CHAINS + 1)
            )
            chains = [cgutils.alloca_once_value(b, start) for start in starts]
            with cgutils.for_range(b, args[1]):
                for chain in chains:
                    result = _INSTRUCTIONS[tile][1](b, b.load(chain), other)
                    b.store(b.bitcast(result, x86.WORDS), chain)
            for i, chain in enumerate(chains):
                native.emit_store(b, args[0], I64(i * LANES), b.load(chain))

        return types.void(memory, types.int64), emit

    def kernel(arguments: Pointer, task: int) -> None:
        turn(arguments[0].memory + task * 1024, arguments[0].count)

    return kernel


def _read(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    sums = splat(0.0)
    first = a.memory + task * a.count * _STREAM_FLOATS
    for i in range(0, _STREAM_FLOATS, _TURN_LINES * WIDTH):
        some = splat(0.0)
        for stream in range(a.count):
            for line in range(_TURN_LINES):
                some = some + load(first + (stream * _STREAM_FLOATS + i + line * WIDTH), WIDTH, 0.0)
        sums = sums + some
    first[0] = total(sums) * np.float32(0)


class Work(NamedTuple):
    run: Callable[[], object]
    amount: float


def _work(pool: ThreadPool, launch: Launch, amount: float) -> Work:
    return Work(functools.partial(pool.run, Program([launch]).keep_alive([launch])), amount)


@functools.cache
def instruction_loop(pool: ThreadPool, tile: str) -> Work:
    """Its amount is in operations, of which a multiply-add is two."""
    tasks = 16 * pool.threads
    tile = dots.VNNI if tile == dots.AMX else tile  # AMX is held against what it replaces.
    tile = tile if tile in _INSTRUCTIONS else bf16.PLAIN
    launch = Launch(_bare_loop(tile), tasks, _Args(torch.zeros(tasks * 1024), _TURNS))
    return _work(pool, launch, 2 * _INSTRUCTIONS[tile][0] * LANES * _CHAINS * _TURNS * tasks)


@functools.cache
def plain_reads(pool: ThreadPool) -> list[Work]:
    """Each thread reads 1, 2, 4 or 8 places at a time. The fastest depends on the processor."""
    memory = Arena().zeros((_READ_BYTES // 4,), torch.float32).fill_(1)
    launches = (
        Launch(_read, len(memory) // (streams * _STREAM_FLOATS), _Args(memory, streams))
        for streams in (1, 2, 4, 8)
    )
    return [_work(pool, launch, _READ_BYTES) for launch in launches]
