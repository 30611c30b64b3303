"""Launches and programs: what the thread pool runs, and how it is compiled and laid out.

A launch is a kernel, its arguments and a number of independent tasks. A program is a list of
launches, which the threads run in order without the GIL.
"""

import functools
import itertools
import logging
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numba
import numpy as np
import torch
from numba import types

from dovetail_kernels.cpu.runtime import native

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

WORDS = 32
"""The length of a launch in a program's table. These are the places of its parts."""
CODE, TASKS, GRAIN, ARGUMENTS = range(4)

MAX_CLAIMS = (1 << 24) - 1
"""A launch with more tasks gets a coarser grain."""

CLAIM_VALUES = 4096
"""A pass over so many values takes about a microsecond, which is worth a claim."""


def row_grain(width: int) -> int:
    """The grain of tasks that each pass once over a row of this width."""
    return -(-CLAIM_VALUES // width)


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
    spill: torch.Tensor | None = None
    """Memory that the panels point into, which must live as long as they do."""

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
        return types.CPointer(kind.element)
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
    grain = max(launch.grain, -(-launch.tasks // MAX_CLAIMS))
    packed = struct.pack(layout, code.address, launch.tasks, grain, *words)
    return packed.ljust(8 * WORDS, b"\0")


class Program:
    """Launches, compiled and laid out for the threads. Their tensors must outlive it."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        table = bytearray().join(_encode(launch) for launch in launches)
        self._table = np.frombuffer(table, np.int64)
        self.address = self._table.ctypes.data
        self.size = len(table)

    def keep_alive(self, launches: Sequence[Launch]) -> Self:
        """Keep the storage of the launches' tensors alive, without keeping each view object."""
        values = (value for launch in launches for value in launch.arguments)
        owned = ((each.data, each.spill) if isinstance(each, Coded) else (each,) for each in values)
        tensors = itertools.chain.from_iterable(owned)
        self._memory = {t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor)}
        return self
