"""Checks of the two ends of a captured step, for a back end that has them."""

import torch

from dovetail_kernels.checks.target import ROWS, SIZE, WIDTH, CheckTarget, Pairs
from dovetail_kernels.interface.sampling import DrawSettings
from dovetail_kernels.interface.step import Draws, OutputHead
from dovetail_kernels.reference import linear, sampling


def begin(target: CheckTarget) -> Pairs:
    if target.kernels.step is None:
        return
    tokens = target.put(torch.tensor([7, ~2, 0, ~0], dtype=torch.int32))
    last_tokens = target.put(torch.tensor([40, 41, 42], dtype=torch.int32))
    tables = target.put(torch.zeros(2, 3, dtype=torch.int32))
    updates = target.put(torch.tensor([[4, 0, -1], [8, 9, 10]], dtype=torch.int32))
    target.kernels.step.begin(tokens, last_tokens, tables, updates)
    yield tokens, torch.tensor([7, 42, 0, 40], dtype=torch.int32)
    yield tables, torch.tensor([[9, 0, 0], [0, 8, 0]], dtype=torch.int32)


def draw(target: CheckTarget, settings: DrawSettings) -> Pairs:
    if target.kernels.step is None:
        return
    # These make every product exact, so the tokens cannot depend on rounding.
    hidden = target.activations(ROWS, WIDTH).sign()
    matrix = target.matrix(SIZE, WIDTH).sign() / 4
    room = target.put(torch.empty(ROWS, SIZE))
    head = OutputHead(target.kernels.linear.pack(matrix), SIZE, None, None, room)
    positions = torch.arange(ROWS, dtype=torch.int32)
    rows = positions.flip(0)
    draws = Draws(target.put(rows), target.put(rows), DrawSettings(*map(target.put, settings)))
    last_tokens = target.put(torch.zeros_like(rows))
    tokens = target.put(torch.zeros(ROWS, dtype=torch.int64))
    target.kernels.step.draw(
        target.put(hidden), target.put(positions), head, draws, last_tokens, tokens
    )
    logits = linear.matmul(hidden[rows], matrix).float()
    expected = sampling.sample(logits, settings._replace(counter=settings.counter + rows))
    yield tokens, expected
    yield last_tokens, expected.flip(0).int()
