"""The tokens that a checkpoint never lets its model write."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.sampling import Changes


class Suppression:
    """The bans stay on the device for a whole batch, so a row needs no metadata for them."""

    def __init__(self, kernels: Kernels, tokens: Sequence[int], max_rows: int) -> None:
        self._kernels = kernels
        self.tokens = np.array(tokens, np.int32)
        count = max_rows * len(tokens)
        columns = [
            np.repeat(np.arange(max_rows, dtype=np.int32), len(tokens)),
            np.tile(self.tokens, max_rows),
            np.ones(count, np.float32),
            np.full(count, -np.inf, np.float32),
        ]
        self._columns = (
            [column.clone() for column in kernels.runtime.upload(columns)] if count else []
        )

    def allowed(self, size: int) -> Tensor | None:
        """The bitmask of all other tokens below `size`."""
        if not len(self.tokens):
            return None
        bits = np.ones(-(-size // 32) * 32, np.bool_)
        bits[self.tokens] = False
        words = np.packbits(bits, bitorder="little").view(np.int32)
        return self._kernels.runtime.upload([words])[0]

    def changes(self, rows: int) -> Changes | None:
        if not self._columns:
            return None
        return Changes(*(column[: rows * len(self.tokens)] for column in self._columns))
