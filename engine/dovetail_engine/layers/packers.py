"""Where a model's values go as it loads: into new device memory, or over what is there.

The first load records each value that the layers keep, in order. An update runs the same `load`
again with another packer, so it fuses, quantises and derives exactly as a fresh start does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dovetail_engine.layers.linear_methods import Packable, describe
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.sampling import Screen


class Kept(NamedTuple):
    """A value that a layer holds."""

    form: str
    """Its kind, shape and format, in words. Only a value of the same form can take its place."""
    value: Any


def _matrix_form(matrix: Packable, bias: Tensor | None) -> str:
    return describe(matrix) if bias is None else f"{describe(matrix)}, with a bias"


def _stack_form(matrices: Sequence[Packable], biases: Tensor | None) -> str:
    return f"{len(matrices)} experts, each {_matrix_form(matrices[0], biases)}"


def _tensor_form(tensor: Tensor) -> str:
    return f"a tensor of the shape {tuple(tensor.shape)}"


_SCREEN = "the head's screen"
_HEAD = "the head"


class FirstPacker:
    """It allocates, and lists what it has given out in `kept`."""

    def __init__(self, kernels: Kernels) -> None:
        self.kept: list[Kept] = []
        self._kernels = kernels

    def pack(self, matrix: Packable, bias: Tensor | None = None) -> Weight:
        weight = self._kernels.linear.pack(matrix, bias)
        return self._record(_matrix_form(matrix, bias), weight)

    def pack_stack(self, matrices: Sequence[Packable], biases: Tensor | None = None) -> Weight:
        stack = self._kernels.linear.pack_stack(matrices, biases)
        return self._record(_stack_form(matrices, biases), stack)

    def pack_screen(self, matrix: Tensor) -> Screen:
        return self._record(_SCREEN, self._kernels.sampling.pack_screen(matrix))

    def keep(self, tensor: Tensor) -> Tensor:
        return self._record(_tensor_form(tensor), tensor)

    def constant(self, name: str, value: float) -> float:
        return self._record(name, value)

    def ties_head(self, equals_embedding: bool) -> bool:
        return self._record(_HEAD, equals_embedding)

    def _record(self, form: str, value: Any) -> Any:
        self.kept.append(Kept(form, value))
        return value


class CheckingPacker:
    """It writes nothing, and raises a `ModelError` at a value that could not take its place."""

    def __init__(self, kept: Sequence[Kept]) -> None:
        self._kept = iter(kept)

    def pack(self, matrix: Packable, bias: Tensor | None = None) -> Weight:
        return self._next(_matrix_form(matrix, bias))

    def pack_stack(self, matrices: Sequence[Packable], biases: Tensor | None = None) -> Weight:
        return self._next(_stack_form(matrices, biases))

    def pack_screen(self, matrix: Tensor) -> Screen:
        return self._next(_SCREEN)

    def keep(self, tensor: Tensor) -> Tensor:
        self._next(_tensor_form(tensor))
        return tensor  # A layer may go on to change it in place.

    def constant(self, name: str, value: float) -> float:
        if value != (served := self._next(name)):
            raise ModelError(f"{name} is {value}, not {served}. Only a restart can change it.")
        return value

    def ties_head(self, equals_embedding: bool) -> bool:
        tied: bool = self._next(_HEAD)
        if tied and not equals_embedding:
            raise ModelError(
                "lm_head.weight differs from the embedding, but the served model ties the two. "
                "Only a restart can untie them."
            )
        return tied

    def _next(self, form: str) -> Any:
        served = next(self._kept, Kept("nothing", None))
        if served.form != form:
            raise ModelError(
                f"The new weights have {form} where the served ones have {served.form}. "
                "Only a restart can change a format."
            )
        return served.value


class OverwritingPacker(CheckingPacker):
    """It writes in place, so captures and graphs see the new values."""

    def __init__(self, kept: Sequence[Kept], kernels: Kernels) -> None:
        super().__init__(kept)
        self._kernels = kernels

    def pack(self, matrix: Packable, bias: Tensor | None = None) -> Weight:
        weight = super().pack(matrix, bias)
        self._kernels.linear.overwrite(weight, matrix, bias)
        return weight

    def pack_stack(self, matrices: Sequence[Packable], biases: Tensor | None = None) -> Weight:
        stack = super().pack_stack(matrices, biases)
        self._kernels.linear.overwrite_stack(stack, matrices, biases)
        return stack

    def pack_screen(self, matrix: Tensor) -> Screen:
        return self._kernels.sampling.pack_screen(matrix, out=super().pack_screen(matrix))

    def keep(self, tensor: Tensor) -> Tensor:
        held: Tensor = self._next(_tensor_form(tensor))
        return held.copy_(tensor)
