"""Intel's matrix instructions. Their eight registers have numbers, and are shaped at run time."""

import ctypes
import functools
import struct
import sys
from collections.abc import Mapping
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from dovetail_kernels.cpu.runtime.native import FEATURES, I8, I64, LANES, call_llvm

ROWS = 16
"""A register has at most so many rows, of at most 64 bytes."""

_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18


@functools.cache
def is_usable() -> bool:
    """Linux kills a process that uses the registers without having asked, and it may refuse."""
    if LANES != 16 or not {"amx-tile", "amx-int8"} <= FEATURES or sys.platform != "linux":
        return False
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def emit(builder: Any, instruction: str, *operands: Any) -> None:
    call_llvm(builder, f"llvm.x86.{instruction}", ir.VoidType(), *operands)


def configure(builder: Any, shapes: Mapping[int, tuple[int, int]]) -> None:
    """Give each register its rows and its bytes in a row, in palette 1."""
    rows, widths = zip(*(shapes.get(register, (0, 0)) for register in range(16)), strict=True)
    layout = struct.pack("<B15x16H16B", 1, *widths, *rows)
    place = cgutils.alloca_once_value(builder, cgutils.make_bytearray(layout))
    emit(builder, "ldtilecfg", _bytes_at(builder, place))


def release(builder: Any) -> None:
    emit(builder, "tilerelease")


def load(builder: Any, register: int, first: Any, stride_bytes: int) -> None:
    emit(builder, "tileloadd64", I8(register), _bytes_at(builder, first), I64(stride_bytes))


def store(builder: Any, register: int, first: Any, stride_bytes: int) -> None:
    emit(builder, "tilestored64", I8(register), _bytes_at(builder, first), I64(stride_bytes))


def zero(builder: Any, register: int) -> None:
    emit(builder, "tilezero", I8(register))


def add_signed_by_unsigned(builder: Any, sums: int, signed: int, unsigned: int) -> None:
    """`sums[m, n] += signed[m, 4k + i] * unsigned[k, 4n + i]`, for every k, and i below 4."""
    emit(builder, "tdpbsud", I8(sums), I8(signed), I8(unsigned))


def _bytes_at(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, I8.as_pointer())
