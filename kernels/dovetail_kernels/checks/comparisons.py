"""The check of comparisons, on rows with ties, NaN and padding."""

import torch

from dovetail_kernels.checks.target import ROWS, SIZE, WIDTH, CheckTarget, Pairs


def above(target: CheckTarget) -> Pairs:
    compare = target.kernels.comparisons
    matrix = torch.randint(-3, 3, (ROWS, SIZE)).float()
    matrix[:, 1] = torch.nan
    matrix[:, 2] = -torch.inf
    bounds = matrix[:, 0].clone()
    there = target.put(matrix)[:, :WIDTH]
    counts = (matrix[:, :WIDTH] > bounds[:, None]).sum(1, dtype=torch.int32)
    yield compare.count_above(there, target.put(bounds)), counts
    yield compare.flag_above(there, -torch.inf), matrix[:, :WIDTH].isfinite().to(torch.uint8)
