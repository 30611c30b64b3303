"""Where a worker keeps the tokens that the host has not read, under async scheduling.

They lie in one table on the device, with a column for each request slot. A step stands in for such
a token with a placeholder: `~cell`, which is negative.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dovetail_engine.protocol.step import MAX_DRAFT

DRAWN = 0
"""This row holds the slot's last token. The next ones hold the draw after each draft token."""
PREVIOUS = DRAWN + MAX_DRAFT + 1
"""The token before the last one, once a draft has been verified."""
DRAFT = PREVIOUS + 1
"""The first draft token, with the others in the next rows."""
REJECTED = DRAFT + MAX_DRAFT
"""How many tokens of the slot's last draft were not accepted."""
ROWS = REJECTED + 1

Index = TypeVar("Index", int, np.ndarray)


@dataclass(frozen=True)
class TokenCells:
    """A cell is a place in the flat table, so a slot's last token has the slot's own number."""

    slots: int

    def at(self, row: int | Index, slot: Index) -> Index:
        return row * self.slots + slot
