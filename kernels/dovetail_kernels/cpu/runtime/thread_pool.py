"""A thread pool that runs all the kernels of a step with a single wake-up of its threads.

A launch is a kernel, its arguments and a number of independent tasks. A program is a list of
launches, which the threads run in order without the GIL. Threads claim tasks as they go, and wait
only for tasks that are already claimed. So a descheduled thread with no task delays no other.
"""

import functools
import logging
import queue
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numba
import numpy as np
import torch
from numba import types

from dovetail_kernels.cpu.runtime import native
from dovetail_kernels.cpu.runtime.native import address, fetch_and_add, load_acquire

log = logging.getLogger(__name__)

_POINTERS: dict[object, Any] = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: native.BF16,
    torch.float16: native.FP16,
    torch.int8: types.int8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.int64: types.int64,
    torch.uint8: types.uint8,
}
_WORDS = 32  # A launch's words: the code's address, the task count, the grain, the arguments.
_LINE = 16  # Counters are this many words apart, so that no two share a cache line.
_SPINS = 4000  # A waiting thread spins this many times, about 100 µs, before it sleeps.

ROW_GRAIN = 8
"""The grain of tasks that each pass once over a row, and take no longer than being claimed."""


@dataclass(frozen=True)
class Absent:
    """An optional tensor that is not there: a null pointer to `dtype`."""

    dtype: torch.dtype = torch.float32

    def data_ptr(self) -> int:
        return 0


@dataclass(frozen=True)
class Coded:
    """Panels, as a pointer whose type tells the kernel their format."""

    data: torch.Tensor
    dtype: native.PanelFormat

    def data_ptr(self) -> int:
        return self.data.data_ptr()


@dataclass(frozen=True)
class Launch:
    """`kernel(pointer_to_arguments, task)`, for each task below `tasks`.

    `arguments` is a named tuple of tensors, ints and floats. The kernel sees tensors as pointers.
    """

    kernel: Callable[..., None]
    tasks: int
    arguments: Any
    grain: int = 1
    """How many adjacent tasks a thread claims at a time."""


def _type_of(kind: Any) -> Any:
    if isinstance(kind, native.PanelFormat):
        scheme = kind.scheme
        tile = kind.tile
        return types.CPointer(native.CodeByte(scheme, tile) if scheme else native.PairHalf(tile))
    return {int: types.int64, float: types.float64}.get(kind) or types.CPointer(_POINTERS[kind])


@functools.cache
def _compile(kernel: Callable[..., None], layout: type, kinds: tuple[Any, ...]) -> Any:
    fields = [*map(_type_of, kinds)]
    signature = types.void(types.CPointer(types.NamedTuple(fields, layout)), types.int64)
    started = time.monotonic()
    code = numba.cfunc(signature, cache=True, error_model="numpy")(kernel)
    if not code.cache_hits:
        name = kernel.__name__.strip("_")
        seconds = time.monotonic() - started
        log.info("Compiled the %s kernel in %.1f s. Later starts reuse it.", name, seconds)
    return code


def _encode(launch: Launch) -> bytes:
    kinds: list[Any] = []
    words: list[float] = []
    for value in launch.arguments:
        kind = type(value)
        scalar = kind is int or kind is float
        kinds.append(kind if scalar else value.dtype)
        words.append(value if scalar else value.data_ptr())
    code = _compile(launch.kernel, launch.arguments.__class__, tuple(kinds))
    layout = "qqq" + "".join(["d" if kind is float else "q" for kind in kinds])
    packed = struct.pack(layout, code.address, launch.tasks, launch.grain, *words)
    return packed.ljust(8 * _WORDS, b"\0")


class Program:
    """Launches, compiled and laid out for the threads. Their tensors must outlive it."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        table = bytearray().join(_encode(launch) for launch in launches)
        self.table = np.frombuffer(table, np.int64).reshape(-1, _WORDS)
        self.width = max((-(-launch.tasks // launch.grain) for launch in launches), default=0)

    def keep_alive(self, launches: Sequence[Launch]) -> Self:
        """Keep the storage of the launches' tensors alive, without keeping each view object."""
        values = (value for launch in launches for value in launch.arguments)
        self._memory = {v.untyped_storage() for v in values if isinstance(v, torch.Tensor)}
        return self


@numba.njit(nogil=True, cache=True)
@native.entry_point
def _run_program(table: Any, counters: Any) -> None:
    for index in range(len(table)):
        launch = address(table) + index * _WORDS
        claimed = address(counters) + index * 2 * _LINE
        finished = claimed + _LINE
        tasks = launch[1]
        grain = launch[2]
        done = 0
        first = fetch_and_add(claimed, grain)
        while first < tasks:
            for task in range(first, min(first + grain, tasks)):
                native.call_task(launch[0], launch + 3, task)
                done += 1
            first = fetch_and_add(claimed, grain)
        if done:
            fetch_and_add(finished, done)
        spins = 0
        while load_acquire(finished) < tasks:
            spins += 1
            if spins < _SPINS:
                native.pause()
            else:
                # The last task's thread has probably lost its core. Offer it this one.
                native.sleep_microseconds(20)


def _work(inbox: queue.SimpleQueue[tuple[Any, Any] | None]) -> None:
    while work := inbox.get():
        _run_program(*work)


class ThreadPool:
    """Runs programs on the calling thread and `threads - 1` workers, which sleep in between."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._inbox: queue.SimpleQueue[tuple[Any, Any] | None] = queue.SimpleQueue()
        for _ in range(threads - 1):
            threading.Thread(target=_work, args=(self._inbox,), name="kernels", daemon=True).start()
            weakref.finalize(self, self._inbox.put, None).atexit = False

    def run(self, program: Program) -> None:
        # Counters are new for each run: a worker that wakes after the end finds every task claimed.
        counters = np.zeros(len(program.table) * 2 * _LINE, np.int64)
        for _ in range(min(self.threads, program.width) - 1):
            self._inbox.put((program.table, counters))
        _run_program(program.table, counters)
