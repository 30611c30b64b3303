"""Numba extensions for the kernels: raw pointers, stack memory and entry points."""

import operator
import os
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias, TypeVar

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dovetail_kernels.cpu.runtime.cache import cache_key
from dovetail_kernels.quantised import Scheme

T = TypeVar("T")

Pointer: TypeAlias = Any
"""A raw pointer. `p[i]` reads and writes, `p + i` moves, and an absent tensor is null."""

Signed: TypeAlias = tuple[Any, Callable[..., Any]] | None
"""What an intrinsic returns: its signature and the function that emits it."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()

# Numba has no 16-bit floats, so two integer types stand for them in pointers.
BF16 = types.uint16
FP16 = types.int16
E4M3 = types.uint8  # In a panel, a plain byte is an FP8 code whose scale is kept elsewhere.


@dataclass(frozen=True)
class PanelFormat:
    """How a panel is stored and multiplied. As part of a type, each gets its own code."""

    scheme: Scheme | None
    tile: str
    compact: bool = False

    @property
    def element(self) -> types.Integer:
        if self.scheme:
            return CodeByte(self.scheme, self.tile)
        return CompactHalf(self.tile) if self.compact else PairHalf(self.tile)


class CodeByte(types.Integer):
    """A byte of a quantised panel."""

    def __init__(self, scheme: Scheme, tile: str) -> None:
        self.scheme = scheme
        self.tile = tile
        super().__init__("_".join(map(str, ("codes", *astuple(scheme), tile))), 8, signed=True)


class PairHalf(types.Integer):
    """A bf16 value in a panel that keeps each column's values in pairs."""

    layout = "pairs"

    def __init__(self, tile: str) -> None:
        self.tile = tile
        super().__init__(f"{self.layout}_{tile}", 16, signed=False)


class CompactHalf(PairHalf):
    """A word of a compact panel, which expands to pairs."""

    layout = "compact"


register_model(CodeByte)(models.IntegerModel)
register_model(PairHalf)(models.IntegerModel)
register_model(CompactHalf)(models.IntegerModel)

_TARGET = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
FEATURES = frozenset(flag[1:] for flag in _TARGET.split(",") if flag.startswith("+"))
"""Those of the processor that Numba compiles for."""

LANES = int(os.environ.get("DOVETAIL_CPU_LANES") or (16 if "avx512f" in FEATURES else 8))
"""How many floats fit in a register. It sets the layout of weights and pages, never a result."""

inline = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)
function = numba.njit(error_model="numpy", no_cpython_wrapper=True)


CACHE_KEY = cache_key(LANES)


def entry_point(source: Callable[..., T]) -> Callable[..., T]:
    """Mark a function whose compiled code is kept on disk.

    Numba names a cache file after the function, so this puts `CACHE_KEY` in the function's name.
    """
    source.__qualname__ += f"_{CACHE_KEY}"
    return source


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to an LLVM intrinsic or to the C library."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


READ_ONCE = 4
"""In place of a cache's level: fetch a line that no outer cache should keep."""


def emit_prefetch(builder: Any, address: Any, cache: int = 1) -> None:
    """Fetch a line into the level 1 or level 2 cache."""
    address = builder.bitcast(address, I8.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(4 - cache), I32(1))


def emit_prefetches(builder: Any, first: Any, lines: Any, cache: int) -> None:
    """Fetch a number of lines that is known only at run time."""
    first = builder.bitcast(first, I8.as_pointer())
    with cgutils.for_range(builder, lines) as line:
        emit_prefetch(builder, builder.gep(first, [builder.mul(line.index, I64(64))]), cache)


def emit_load(builder: Any, pointer: Any, offset: Any, kind: Any) -> Any:
    """Load a value of any type, at an offset that is counted in the pointer's own."""
    place = builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
    return builder.load(builder.bitcast(place, kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    place = builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
    builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)


def emit_row(builder: Any, strided: Any, index: Any) -> Any:
    """One of the rows that a tuple of a pointer and a stride describes."""
    start, stride = cgutils.unpack_tuple(builder, strided, 2)
    return builder.gep(
        start, [builder.mul(stride, I64(index) if isinstance(index, int) else index)]
    )


def each_case(builder: Any, value: Any, most: int) -> Iterator[int]:
    """Emit a switch on a value from 1 to `most`. The loop's body emits each case."""
    done = builder.append_basic_block()
    switch = builder.switch(value, done)
    for case in range(1, most + 1):
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        yield case
        builder.branch(done)
    builder.position_at_end(done)


@type_callable(operator.add)
def _type_move(_: Any) -> Callable[..., Any]:
    def typer(pointer: Any, count: Any) -> Any:
        is_move = isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)
        return pointer if is_move else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _move(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


@intrinsic
def cast(_: Any, pointer: Any, dtype: Any) -> Signed:
    """The same address, as a pointer to another type."""
    result = types.CPointer(dtype.dtype)
    return result(pointer, dtype), lambda c, b, s, args: b.bitcast(
        args[0], c.get_value_type(result)
    )


@intrinsic
def pointer_at(_: Any, place: Any, dtype: Any) -> Signed:
    """An integer address, as a pointer."""
    result = types.CPointer(dtype.dtype)
    return result(types.int64, dtype), lambda c, b, s, args: b.inttoptr(
        args[0], c.get_value_type(result)
    )


@intrinsic
def address_of(_: Any, pointer: Any) -> Signed:
    """The inverse of `pointer_at`."""
    return types.int64(pointer), lambda c, b, s, args: b.ptrtoint(args[0], I64)


@intrinsic
def present(_: Any, pointer: Any) -> Signed:
    """Whether a pointer is not null."""
    return types.boolean(pointer), lambda c, b, s, args: cgutils.is_not_null(b, args[0])


@intrinsic
def address(_: Any, array: Any) -> Signed:
    """A pointer into an array, which the caller must keep alive."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic(prefer_literal=True)
def stack(_: Any, count: Any, dtype: Any) -> Signed:
    """Allocate a constant number of values on the stack. `dtype` is a NumPy type or a pointer."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(context.get_data_type(dtype.dtype), count.literal_value)
        room.align = 64
        return room

    return types.CPointer(dtype.dtype)(count, dtype), emit


@intrinsic
def copy_bytes(_: Any, source: Any, target: Any, count: Any) -> Signed:
    """The C library's `memcpy`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, args[1], args[0], args[2], 1)

    return types.void(source, target, types.int64), emit


@intrinsic
def call_task(_: Any, code: Any, arguments: Any, task: Any) -> Signed:
    """Call the C function `void code(arguments, task)`, given by its address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [args[1].type, I64])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(types.int64, arguments, types.int64), emit
