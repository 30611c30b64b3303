"""Checks of the decode tail: the head, the edits and the draw."""

import torch
from torch import Tensor

from dovetail_kernels.checks.target import (
    ROWS,
    SIZE,
    WIDTH,
    CheckTarget,
    Pairs,
)
from dovetail_kernels.interface.sampling import (
    Changes,
    DrawSettings,
    Masks,
    PenaltyCounts,
)
from dovetail_kernels.reference import linear
from dovetail_kernels.reference import sampling as reference
from dovetail_kernels.screening import GROUP


def _logits() -> Tensor:
    logits = torch.randn(ROWS, SIZE) * 3
    logits[1, ::2] = -torch.inf
    logits[2] = logits[2].round()  # ties
    return logits


def _masks() -> Masks:
    bits = torch.randint(-(2**31), 2**31, (2, -(-SIZE // 32)), dtype=torch.int32)
    return Masks(bits, torch.arange(ROWS, dtype=torch.int32) % 3 - 1)


def _changes(count: int) -> Changes:
    places = torch.randperm(ROWS * SIZE, dtype=torch.int32)[:count]
    return Changes(places // SIZE, places % SIZE, torch.rand(count) + 0.5, torch.randn(count))


def _settings(top_k: list[int]) -> DrawSettings:
    temperature = [0.0, 1.0, 0.7, 2.0, 1.0, 1.5, 1.3]
    top_p = [1.0, 0.9, 1.0, 0.5, 1.0, 0.95, 1.0]
    min_p = [0.0, 0.0, 0.0, 0.0, 0.1, 0.01, 0.0]
    floats = [torch.tensor(values, dtype=torch.float64) for values in (temperature, top_p, min_p)]
    integers = [torch.tensor(top_k), torch.randint(2**62, (ROWS,)), torch.arange(ROWS)]
    return DrawSettings(*floats, *integers)


def head_topk(t: CheckTarget) -> Pairs:
    # Small integers make every product exact, so the ids cannot depend on rounding.
    hidden = t.activations(ROWS, WIDTH).sign()
    matrix = t.matrix(SIZE, WIDTH).sign()
    masks = _masks()
    best, summary = t.kernels.sampling.head_topk(
        t.put(hidden), t.kernels.linear.pack(matrix), SIZE, 20, Masks(*map(t.put, masks))
    )
    logits = linear.matmul(hidden, matrix).float()
    yield from zip(
        best, reference.top_k(reference.edit(logits, masks, _changes(0)), 20), strict=True
    )
    yield from zip(summary, reference.summarise(logits), strict=True)


def bound_logits(t: CheckTarget) -> Pairs:
    # Q8_0 holds these weights exactly, and sixteenths are added to them, which it drops.
    matrix = torch.randint(-7, 8, (SIZE, 64)).float()
    matrix[:, ::32] = 127
    dropped = (torch.randn(SIZE, 64).sign() / 16).masked_fill(matrix == 127, 0)
    hidden = t.activations(ROWS, 64).sign()
    weights = ((matrix + dropped) / 64).to(t.dtype)
    hidden[:, ::32] = 0
    hidden[0] = dropped[0].sign()  # The first logit is at its upper bound.
    low, high = t.put(torch.zeros(2, ROWS, SIZE))
    packed = t.kernels.linear.pack(weights), t.kernels.sampling.pack_screen(weights)
    t.kernels.sampling.bound_logits(t.put(hidden), *packed, low, high)
    logits = linear.matmul(hidden, weights)
    low = low.cpu()
    high = high.cpu()
    yield (low + high) / 2, linear.matmul(hidden, matrix / 64)
    yield (low <= logits) & (logits <= high), high - low < 0.15


def contenders(t: CheckTarget) -> Pairs:
    logits = _logits()
    settings = _settings(top_k=[0, 0, 5, 300, 0, 40, 0])
    bounds = t.put(torch.stack([logits - 0.2, logits + 0.2]))
    marks = t.kernels.sampling.contenders(
        bounds[0], bounds[1], DrawSettings(*map(t.put, settings))
    ).cpu()
    expected = reference.contenders(logits - 0.2, logits + 0.2, settings)
    expected = torch.nn.functional.pad(expected, (0, -SIZE % GROUP)).view(ROWS, -1, GROUP).any(2)
    # A back end may be more careful with the noise of the last row, which has no filter.
    yield marks[:-1], expected[:-1].byte()
    yield (
        marks[-1] >= expected[-1],
        (marks[-1].sum() < 2 * expected[-1].sum()).expand(len(marks[0])),
    )


def linear_marked(t: CheckTarget) -> Pairs:
    hidden = t.activations(ROWS, WIDTH).sign()
    matrix = t.matrix(SIZE, WIDTH).sign()
    marks = (torch.rand(ROWS, -(-SIZE // GROUP)) < 0.02).byte()
    marks[0, 0] = 1
    out = t.put(torch.full((ROWS, SIZE), torch.nan))
    t.kernels.sampling.linear_marked(
        t.put(hidden), t.kernels.linear.pack(matrix), t.put(marks), out
    )
    skipped = (marks.repeat_interleave(GROUP, 1)[:, :SIZE] == 0) & (out.cpu() == -torch.inf)
    yield out, linear.matmul(hidden, matrix).masked_fill(skipped, -torch.inf)


def summarise(t: CheckTarget) -> Pairs:
    logits = _logits()
    yield from zip(
        t.kernels.sampling.summarise(t.put(logits)), reference.summarise(logits), strict=True
    )


def top_k(t: CheckTarget) -> Pairs:
    logits = _logits()
    yield from zip(
        t.kernels.sampling.top_k(t.put(logits), 20), reference.top_k(logits, 20), strict=True
    )


def mask(t: CheckTarget) -> Pairs:
    logits = _logits()
    masks = _masks()
    t.kernels.sampling.mask(edited := t.put(logits), Masks(*map(t.put, masks)))
    yield edited, reference.edit(logits, masks, _changes(0))


def change(t: CheckTarget) -> Pairs:
    logits = _logits()
    masks = _masks()
    changes = _changes(300)
    t.kernels.sampling.change(edited := t.put(logits), Changes(*map(t.put, changes)))
    yield edited, reference.edit(logits, masks._replace(of_row=torch.full((ROWS,), -1)), changes)


def penalise(t: CheckTarget) -> Pairs:
    logits = _logits()
    frequency, presence = torch.randn(2, ROWS, dtype=torch.float64)
    counts = torch.randint(0, 6, (3, SIZE)) / 2
    slots = torch.arange(ROWS) % 4 - 1
    penalties = PenaltyCounts(counts, slots, torch.rand(ROWS) + 0.5, frequency, presence)
    t.kernels.sampling.penalise(edited := t.put(logits), PenaltyCounts(*map(t.put, penalties)))
    yield edited, reference.penalise(logits, penalties)


def sample(t: CheckTarget) -> Pairs:
    logits = _logits()
    settings = _settings(top_k=[0, 0, 5, 300, 0, 40, 0])
    tokens = t.kernels.sampling.sample(t.put(logits), DrawSettings(*map(t.put, settings)))
    yield tokens, reference.sample(logits, settings)


def truncate(t: CheckTarget) -> Pairs:
    logits = _logits()
    settings = _settings(top_k=[0, 0, 5, 300, 0, 40, 0])
    tokens = t.put(reference.sample(logits, settings))
    t.kernels.sampling.truncate(out := t.put(logits), DrawSettings(*map(t.put, settings)), tokens)
    yield out, reference.truncate(logits, settings)
