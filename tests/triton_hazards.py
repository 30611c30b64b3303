"""Takes away what Triton's interpreter promises and a GPU does not: clean memory, and an order.

Every test on the Triton back end runs under most. They find memory that is read before it is
written, and programs that depend on each other. They cannot find a race inside one program.
"""

import functools
import inspect
import itertools
import random

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tests import triton_speed

_KEEP_SOME_OF_OUT = {"take_rows"}


class _Torch:
    """Gives `monkeypatch` a way to set torch's deterministic mode, and to set it back."""

    @property
    def mode(self):
        return torch.get_deterministic_debug_mode()

    @mode.setter
    def mode(self, value):
        torch.set_deterministic_debug_mode(value)


def poison_allocations(monkeypatch):
    """In its deterministic mode, torch fills `empty` tensors with NaN or the largest integer."""
    monkeypatch.setattr(_Torch(), "mode", "warn")


def poison_outputs(monkeypatch, kernels_class):
    """Fill each operation's `out` with NaN first, so that no earlier result can stand in."""

    def poisoning(operation, signature):
        @functools.wraps(operation)
        def call(*arguments, **keywords):
            given = signature.bind(*arguments, **keywords).arguments
            out = given.pop("out", None)
            inputs = [x.data_ptr() for x in tree_leaves(given) if isinstance(x, torch.Tensor)]
            floats = isinstance(out, torch.Tensor) and out.is_floating_point()
            if not floats or out.data_ptr() in inputs:
                return operation(*arguments, **keywords)
            before = out.clone()
            out.fill_(torch.nan)
            try:
                return operation(*arguments, **keywords)
            except ValueError:  # A call that is refused changes only what it wrote itself.
                out.copy_(before.where(out.isnan(), out))
                raise

        return call

    for name, operation in inspect.getmembers(kernels_class, inspect.isfunction):
        signature = inspect.signature(operation)
        if "out" in signature.parameters and name not in _KEEP_SOME_OF_OUT:
            monkeypatch.setattr(kernels_class, name, poisoning(operation, signature))


def poison_masked_loads(monkeypatch):
    """A masked float with no `other` is undefined. The interpreter would make it zero."""
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def create_masked_load(self, pointers, mask, other, *rest, **named):
        loaded = load(self, pointers, mask, other, *rest, **named)
        if other is None and loaded.dtype.is_floating():
            nan = {"bf16": 0x7FC0, "fp8e4nv": 0x7F}.get(loaded.dtype.name, np.nan)
            loaded.data = np.where(mask.data, loaded.data, nan).astype(loaded.data.dtype)
        return loaded

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", create_masked_load)


def shuffle_programs(monkeypatch):
    """Run each launch's programs in a new order, which is the same in every run of a test."""
    from triton.runtime.interpreter import InterpreterBuilder

    set_dim = InterpreterBuilder.set_grid_dim
    set_index = InterpreterBuilder.set_grid_idx
    generator = random.Random(0)
    left = []

    def set_grid_dim(self, *grid):
        left[:] = itertools.product(*map(range, grid))
        generator.shuffle(left)
        set_dim(self, *grid)

    monkeypatch.setattr(InterpreterBuilder, "set_grid_dim", set_grid_dim)
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda self, *_: set_index(self, *left.pop())
    )


def expose_rounded_bits(monkeypatch):
    """Let the bits that a cast to 16 bits drops flip its last bit. It is for tests of equal bits.

    A sum in another order differs in fp32's last bits, which rounding hides in all but one value in
    thousands. A real model has values enough to show that, and a tiny one does not.
    """
    from triton.runtime.interpreter import InterpreterBuilder

    cast = InterpreterBuilder.cast_impl
    dropped_bits = {"bf16": 0xFFFF, "fp16": 0x1FFF}

    def cast_impl(self, source, target):
        result = cast(self, source, target)
        if source.dtype.name == "fp32" and (mask := dropped_bits.get(target.scalar.name)):
            flips = np.bitwise_count(source.data.view(np.uint32) & mask) & 1
            result.data = (result.data.view(np.uint16) ^ flips).view(result.data.dtype)
        return result

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)


def patch_interpreter(monkeypatch):
    poison_allocations(monkeypatch)
    for kernels_class in _kernel_classes():
        poison_outputs(monkeypatch, kernels_class)
    poison_masked_loads(monkeypatch)
    shuffle_programs(monkeypatch)
    triton_speed.patch_interpreter(monkeypatch)


@functools.cache
def _kernel_classes():
    """The classes that make up the Triton back end."""
    from dovetail_kernels.gpu.backend import triton_kernels

    parts = vars(triton_kernels(torch.device("cpu"))).values()
    return [
        type(part) for part in parts if type(part).__module__.startswith("dovetail_kernels.gpu")
    ]
