"""Which rows of a checkpoint's projections a layer's outputs are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class StoredRows(NamedTuple):
    """A projection as the checkpoint and its adapters store it, or some of its rows."""

    name: str
    """For experts, `{}` stands for each one's number."""
    rows: int
    selected: Tensor | None = None
    """Which of its rows the layer takes, unless it takes them all."""

    @property
    def width(self) -> int:
        return self.rows if self.selected is None else len(self.selected)


Outputs = Mapping[str, int] | Sequence[StoredRows]
"""Projections that lie side by side. Whole ones can be given by name and width."""


def stored_rows(outputs: Outputs) -> list[StoredRows]:
    if isinstance(outputs, Mapping):
        return [StoredRows(name, rows) for name, rows in outputs.items()]
    return list(outputs)


def narrowed(parts: Sequence[StoredRows], outputs: Tensor) -> list[StoredRows]:
    """Just these of the projections' outputs, which are counted across them all."""
    kept = []
    first = 0
    for part in parts:
        own = outputs[(outputs >= first) & (outputs < first + part.width)] - first
        kept.append(part._replace(selected=own if part.selected is None else part.selected[own]))
        first += part.width
    return kept
