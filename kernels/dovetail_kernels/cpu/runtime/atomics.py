"""Numba extensions with which threads meet: atomic words, spinning, and Linux's futex."""

import platform
import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dovetail_kernels.cpu.runtime.native import I32, I64, Signed, call_llvm

_MACHINE = platform.machine()
_FUTEX_CALLS = {"x86_64": 202, "aarch64": 98}
_FUTEX = _FUTEX_CALLS.get(_MACHINE) if platform.system() == "Linux" else None
_WAIT_SHARED = 0
_WAKE_SHARED = 1
_WAIT_PRIVATE = 128
_WAKE_PRIVATE = 129
_NAP_NANOSECONDS = 50_000_000
_POLL_MICROSECONDS = 200  # Where there is no futex, a sleeper looks again this often.


@intrinsic
def load(_: Any, word: Any) -> Signed:
    return types.int64(word), lambda c, b, s, args: b.load_atomic(args[0], "seq_cst", 8)


@intrinsic
def exchange(_: Any, word: Any, value: Any) -> Signed:
    return types.int64(word, types.int64), lambda c, b, s, args: b.atomic_rmw(
        "xchg", *args, "seq_cst"
    )


@intrinsic
def fetch_and_add(_: Any, word: Any, amount: Any) -> Signed:
    return types.int64(word, types.int64), lambda c, b, s, args: b.atomic_rmw(
        "add", *args, "seq_cst"
    )


@intrinsic
def compare_and_swap(_: Any, word: Any, expected: Any, value: Any) -> Signed:
    """Whether the word was as expected, and so has been replaced."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "seq_cst"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@intrinsic
def pause(_: Any) -> Signed:
    """Tell the processor that this thread is spinning."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _MACHINE == "x86_64":
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif _MACHINE in ("aarch64", "arm64"):
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), emit


@intrinsic
def yield_core(_: Any) -> Signed:
    """Let any other thread that is waiting for this core have it."""
    return types.int32(), lambda c, b, s, args: call_llvm(b, "sched_yield", I32)


@intrinsic
def microseconds(_: Any) -> Signed:
    """The monotonic clock."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        now = cgutils.alloca_once(builder, I64, size=2)
        call_llvm(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), now)
        seconds, nanoseconds = (builder.load(builder.gep(now, [I64(i)])) for i in range(2))
        return builder.add(builder.mul(seconds, I64(10**6)), builder.udiv(nanoseconds, I64(1000)))

    return types.int64(), emit


def _emit_futex(builder: Any, word: Any, operation: int, value: Any, timeout: Any = None) -> None:
    kind = ir.FunctionType(I64, [I64], var_arg=True)
    syscall = cgutils.get_or_insert_function(builder.module, kind, "syscall")
    builder.call(syscall, [I64(_FUTEX), word, I64(operation), value, timeout or I64(0)])


@intrinsic
def sleep_on(_: Any, word: Any, value: Any) -> Signed:
    """Sleep until `wake_all`, if the word's low half is still the value's. It may end early."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _FUTEX:
            _emit_futex(builder, args[0], _WAIT_PRIVATE, args[1])
        else:
            call_llvm(builder, "usleep", I32, I32(_POLL_MICROSECONDS))

    return types.void(word, types.int64), emit


@intrinsic
def wake_all(_: Any, word: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _FUTEX:
            _emit_futex(builder, args[0], _WAKE_PRIVATE, I64(2**31 - 1))

    return types.void(word), emit


@intrinsic
def nap_on_shared(_: Any, word: Any, value: Any) -> Signed:
    """`sleep_on`, for a word that processes share. It lasts a twentieth of a second at most."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _FUTEX:
            timespec = ir.Constant.literal_array([I64(0), I64(_NAP_NANOSECONDS)])
            timeout = cgutils.alloca_once_value(builder, timespec)
            _emit_futex(builder, args[0], _WAIT_SHARED, args[1], timeout)
        else:
            call_llvm(builder, "usleep", I32, I32(_POLL_MICROSECONDS))

    return types.void(word, types.int64), emit


@intrinsic
def wake_all_shared(_: Any, word: Any) -> Signed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _FUTEX:
            _emit_futex(builder, args[0], _WAKE_SHARED, I64(2**31 - 1))

    return types.void(word), emit
