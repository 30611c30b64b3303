"""Reads adapters on a mixture of experts, under any of the names that PEFT gives them.

PEFT adapts each expert as a module of its own, or a stack of them all as one parameter.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dovetail_engine.loader.lora.files import WEIGHTS, read_header
from dovetail_kernels.interface.lora import LoraPair

Shapes = Mapping[str, tuple[int, int]]
"""The outputs and inputs of each projection that an adapter can add to."""

_RENAMES = [
    (r"(\.base_layer)+$", ""),  # PEFT nests one wrapper for each adapted parameter of a module.
    (r"\.((mlp|block_sparse_moe)\.(gate|router|router\.layer)|router\.proj)$", ".router"),
    (r"\.(mlp|block_sparse_moe)(?=\.experts\b)", ""),
    (r"(?<=\d\.)w1$", "gate_proj"),
    (r"(?<=\d\.)w2$", "down_proj"),
    (r"(?<=\d\.)w3$", "up_proj"),
]
_DOWN_MATRIX = re.compile(r"\.experts\.(?P<expert>\d+\.)?.*lora_A\.weight$")


def plain_name(module: str) -> str:
    """The name of a module's `StoredRows`. Families differ in what they call the same thing."""
    for pattern, replacement in _RENAMES:
        module = re.sub(pattern, replacement, module)
    return module


class ExpertStack(NamedTuple):
    """One parameter that holds a matrix for each expert."""

    parameter: str
    experts: int
    inputs: int
    widths: dict[str, int]
    """The name and the outputs of each projection in a matrix. `{}` is the expert's number."""

    @property
    def outputs(self) -> int:
        return sum(self.widths.values())

    def split(self, pair: LoraPair) -> Iterator[tuple[str, LoraPair]]:
        """In PEFT's layout, an expert's rows of A are adjacent, and its columns of B are not."""
        downs = pair.down.unflatten(0, (self.experts, -1))
        ups = pair.up.unflatten(1, (-1, self.experts)).permute(2, 0, 1).contiguous()
        for expert, (down, up) in enumerate(zip(downs, ups, strict=True)):
            for name, part in zip(self.widths, up.split([*self.widths.values()]), strict=True):
                yield name.format(expert), LoraPair(down, part, pair.scale)


def find_stack(name: str, inputs: int, outputs: int, shapes: Shapes) -> ExpertStack | None:
    """The parameter of the module `name` that has this shape. PEFT's tensors do not name it."""
    count = sum(key.startswith(f"{name}.") and key.endswith(".down_proj") for key in shapes)
    layouts = [
        ("gate_up_proj", ["gate_proj", "up_proj"]),
        ("gate_up_proj", ["gate_up_proj"]),
        ("down_proj", ["down_proj"]),
    ]
    for parameter, projections in layouts:
        if shape := shapes.get(f"{name}.0.{projections[0]}"):
            widths = {f"{name}.{{}}.{projection}": shape[0] for projection in projections}
            stack = ExpertStack(parameter, count, shape[1], widths)
            if (stack.inputs, stack.outputs) == (inputs, outputs):
                return stack
    return None


def highest_expert_rank(folders: Iterable[Path], experts: int) -> int:
    """Among these adapters, on a model with this many experts. It is 0 if none adapts one."""
    ranks = [0]
    for folder in folders:
        # An adapter that cannot be read is refused when it is asked for.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            for name, tensor in read_header(folder / WEIGHTS).tensors.items():
                if found := _DOWN_MATRIX.search(name):
                    ranks.append(tensor["shape"][0] // (1 if found["expert"] else experts))
    return max(ranks)
