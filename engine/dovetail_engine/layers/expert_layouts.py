"""The ways in which checkpoints store experts. The tensors that are present tell which it is.

One family can have several, because transformers may save a model in another layout than the
published one.
"""

import itertools
from typing import NamedTuple

from torch import Tensor

from dovetail_engine.layers.mlp import gate_and_up_rows
from dovetail_engine.layers.weights import Stack, TensorSource

_BLOCKS = "mlp", "block_sparse_moe"
_ROUTERS = "gate", "router", "router.layer"


class _Layout(NamedTuple):
    """A name with `{}` is one expert's matrix, and any other is a stack of them all."""

    gate_up: tuple[str, ...]
    """The gate and the up projection, or one tensor with the gate's rows first."""
    down: str


_LAYOUTS = (
    _Layout(
        ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"), "experts.{}.down_proj.weight"
    ),
    _Layout(("experts.{}.w1.weight", "experts.{}.w3.weight"), "experts.{}.w2.weight"),
    _Layout(("experts.gate_proj", "experts.up_proj"), "experts.down_proj"),
    _Layout(("experts.gate_up_proj",), "experts.down_proj"),
    _Layout(("input_linear.weight",), "output_linear.weight"),
)


class ExpertRows(NamedTuple):
    """Which rows of each expert a rank holds. None is all of them."""

    inner: Tensor | None = None
    """Those of the gate, and the same of the up projection."""
    outer: Tensor | None = None
    """Those of the down projection."""


def find_router(source: TensorSource, layer: str) -> tuple[str, str]:
    """The names of a layer's block of experts, and of its router's matrix."""
    names = [
        (f"{layer}.{block}", f"{layer}.{block}.{router}.weight")
        for block, router in itertools.product(_BLOCKS, _ROUTERS)
    ]
    return next((pair for pair in names if pair[1] in source), names[0])


def take_experts(
    source: TensorSource, block: str, count: int, width: int, inner: int, own: ExpertRows
) -> tuple[list[Stack], list[Stack]]:
    """The stacks that make up the gate and up projections, and the one of the down projection."""
    present = (each for each in _LAYOUTS if f"{block}.{each.gate_up[0].format(0)}" in source)
    layout = next(present, _LAYOUTS[0])

    def take(name: str, rows: int, columns: int, selected: Tensor | None) -> Stack:
        if "{}" not in name:
            return Stack(
                source.take_stack(f"{block}.{name}", count, rows, columns, False, selected)
            )
        names = (f"{block}.{name.format(expert)}" for expert in range(count))
        return Stack([source.take_matrix(each, rows, columns, selected) for each in names])

    rows = 2 * inner // len(layout.gate_up)
    selected = own.inner
    if selected is not None and len(layout.gate_up) == 1:
        selected = gate_and_up_rows(selected, inner)
    gate_up = [take(name, rows, width, selected) for name in layout.gate_up]
    return gate_up, [take(layout.down, width, inner, own.outer)]
