"""Comparisons in torch's own operations, which never wait for the host."""

import torch
from torch import Tensor


class TorchComparisons:
    def count_above(self, logits: Tensor, bounds: Tensor) -> Tensor:
        # Bools would be copied to int64 for the sum. In fp32, a sum of ones is exact in any order.
        ones = torch.gt(logits, bounds[:, None], out=logits.new_empty(logits.shape))
        return ones.sum(1).int()

    def flag_above(self, logits: Tensor, bound: float) -> Tensor:
        return (logits > bound).view(torch.uint8)
