"""The check of what adapters add."""

import torch

from dovetail_kernels.checks.target import TOKENS, WIDTH, CheckTarget, Pairs
from dovetail_kernels.interface.lora import LoraPair, LoraShape
from dovetail_kernels.reference import lora as reference


def add(target: CheckTarget) -> Pairs:
    """Two adapters of several ranks, one of which takes a used slot, and rows with neither."""
    shape = LoraShape(slots=3, max_rank=40, in_features=WIDTH, widths=(WIDTH, 9, 33))
    stack = target.kernels.lora.new_stack(shape, target.dtype)
    adapters = {}
    for slot, ranks in [(0, (40, 40, 40)), (0, (3, 0, 37)), (2, (0, 16, 1))]:
        adapters[slot] = [
            LoraPair(target.matrix(rank, WIDTH), target.matrix(width, rank), 0.5 + rank / 80)
            if rank
            else None
            for rank, width in zip(ranks, shape.widths, strict=True)
        ]
        target.kernels.lora.fill(stack, slot, adapters[slot])
    slots = torch.tensor([0, 2, -1, 0, 1] * 4 + [2] * (TOKENS - 20), dtype=torch.int32)
    x = target.activations(TOKENS, WIDTH)
    wide = target.activations(TOKENS, sum(shape.widths) + 5)
    out = target.put(wide)
    target.kernels.lora.add(target.put(x), stack, target.put(slots), out[:, :-5])
    expected = wide.double()
    for slot, pairs in adapters.items():
        for pair, part in zip(pairs, expected[:, :-5].split(shape.widths, 1), strict=True):
            part[slots == slot] += reference.lora(x[slots == slot], pair) if pair else 0
    yield out, expected
