"""NumPy compares, since torch's threads would go on spinning on the kernels' cores."""

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.runtime.backend import CpuRuntime


class CpuComparisons:
    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def count_above(self, logits: Tensor, bounds: Tensor) -> Tensor:
        rows, row_bounds = self._runtime.download([logits, bounds])
        pairs = zip(rows, row_bounds, strict=True)
        counts = [np.count_nonzero(row > bound) for row, bound in pairs]
        return torch.from_numpy(np.array(counts, np.int32))

    def flag_above(self, logits: Tensor, bound: float) -> Tensor:
        (rows,) = self._runtime.download([logits])
        return torch.from_numpy((rows > bound).view(np.uint8))
