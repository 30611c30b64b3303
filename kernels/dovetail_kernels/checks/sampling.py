"""Checks of the decode tail: the head, the edits and the draw."""

import torch
from torch import Tensor

from dovetail_kernels.checks import step
from dovetail_kernels.checks.target import ROWS, SIZE, WIDTH, CheckTarget, Pairs
from dovetail_kernels.interface.sampling import Changes, DrawSettings, Masks, PenaltyCounts
from dovetail_kernels.reference import linear
from dovetail_kernels.reference import sampling as reference
from dovetail_kernels.screening import GROUP

_TRUE = torch.tensor(True)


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


def _settings() -> DrawSettings:
    return DrawSettings(
        temperature=torch.tensor([0.0, 1.0, 0.7, 2.0, 1.0, 1.5, 1.3], dtype=torch.float64),
        top_p=torch.tensor([1.0, 0.9, 1.0, 0.5, 1.0, 0.95, 1.0], dtype=torch.float64),
        min_p=torch.tensor([0.0, 0.0, 0.0, 0.0, 0.1, 0.01, 0.0], dtype=torch.float64),
        top_k=torch.tensor([0, 0, 5, 300, 0, 40, 0]),
        seed=torch.randint(2**62, (ROWS,)),
        counter=torch.arange(ROWS),
    )


def head_topk(target: CheckTarget) -> Pairs:
    # Small integers make every product exact, so the ids cannot depend on rounding.
    hidden = target.activations(ROWS, WIDTH).sign()
    matrix = target.matrix(SIZE, WIDTH).sign()
    masks = _masks()
    head = target.kernels.linear.pack(matrix)
    on_device = Masks(*map(target.put, masks))
    best, summary = target.kernels.sampling.head_topk(target.put(hidden), head, SIZE, 20, on_device)
    logits = linear.matmul(hidden, matrix).float()
    masked = reference.edit(logits, masks, _changes(0))
    yield from zip(best, reference.top_k(masked, 20), strict=True)
    yield from zip(summary, reference.summarise(logits), strict=True)


def bound_logits(target: CheckTarget) -> Pairs:
    # Q8_0 holds these weights exactly, and sixteenths are added to them, which it drops.
    matrix = torch.randint(-7, 8, (SIZE, 64)).float()
    matrix[:, ::32] = 127
    dropped = (torch.randn(SIZE, 64).sign() / 16).masked_fill(matrix == 127, 0)
    hidden = target.activations(ROWS, 64).sign()
    weights = ((matrix + dropped) / 64).to(target.dtype)
    hidden[:, ::32] = 0
    hidden[0] = dropped[0].sign()  # The first logit is at its upper bound.
    low, high = target.put(torch.zeros(2, ROWS, SIZE))
    head = target.kernels.linear.pack(weights)
    screen = target.kernels.sampling.pack_screen(weights)
    target.kernels.sampling.bound_logits(target.put(hidden), head, screen, low, high)
    logits = linear.matmul(hidden, weights)
    low = low.cpu()
    high = high.cpu()
    yield (low + high) / 2, linear.matmul(hidden, matrix / 64)
    yield ((low <= logits) & (logits <= high)).all(), _TRUE
    yield (high - low < 0.15).all(), _TRUE


def contenders(target: CheckTarget) -> Pairs:
    logits = _logits()
    settings = _settings()
    low, high = target.put(torch.stack([logits - 0.2, logits + 0.2]))
    on_device = DrawSettings(*map(target.put, settings))
    marks = target.kernels.sampling.contenders(low, high, on_device).cpu()
    expected = reference.contenders(logits - 0.2, logits + 0.2, settings)
    expected = torch.nn.functional.pad(expected, (0, -SIZE % GROUP)).view(ROWS, -1, GROUP).any(2)
    # A back end may be more careful with the noise of the last row, which has no filter.
    yield marks[:-1], expected[:-1].byte()
    yield (marks[-1] >= expected[-1]).all(), _TRUE
    yield marks[-1].sum() < 2 * expected[-1].sum(), _TRUE


def linear_marked(target: CheckTarget) -> Pairs:
    hidden = target.activations(ROWS, WIDTH).sign()
    matrix = target.matrix(SIZE, WIDTH).sign()
    marks = (torch.rand(ROWS, -(-SIZE // GROUP)) < 0.02).byte()
    marks[0, 0] = 1
    out = target.put(torch.full((ROWS, SIZE), torch.nan))
    target.kernels.sampling.linear_marked(
        target.put(hidden), target.kernels.linear.pack(matrix), target.put(marks), out
    )
    skipped = (marks.repeat_interleave(GROUP, 1)[:, :SIZE] == 0) & (out.cpu() == -torch.inf)
    yield out, linear.matmul(hidden, matrix).masked_fill(skipped, -torch.inf)


def summarise(target: CheckTarget) -> Pairs:
    logits = _logits()
    summary = target.kernels.sampling.summarise(target.put(logits))
    yield from zip(summary, reference.summarise(logits), strict=True)


def top_k(target: CheckTarget) -> Pairs:
    logits = _logits()
    best = target.kernels.sampling.top_k(target.put(logits), 20)
    yield from zip(best, reference.top_k(logits, 20), strict=True)


def mask(target: CheckTarget) -> Pairs:
    logits = _logits()
    masks = _masks()
    edited = target.put(logits)
    target.kernels.sampling.mask(edited, Masks(*map(target.put, masks)))
    yield edited, reference.edit(logits, masks, _changes(0))


def change(target: CheckTarget) -> Pairs:
    logits = _logits()
    masks = _masks()
    changes = _changes(300)
    edited = target.put(logits)
    target.kernels.sampling.change(edited, Changes(*map(target.put, changes)))
    yield edited, reference.edit(logits, masks._replace(of_row=torch.full((ROWS,), -1)), changes)


def penalise(target: CheckTarget) -> Pairs:
    logits = _logits()
    frequency, presence = torch.randn(2, ROWS, dtype=torch.float64)
    counts = torch.randint(0, 6, (3, SIZE)) / 2
    slots = torch.arange(ROWS) % 4 - 1
    penalties = PenaltyCounts(counts, slots, torch.rand(ROWS) + 0.5, frequency, presence)
    edited = target.put(logits)
    target.kernels.sampling.penalise(edited, PenaltyCounts(*map(target.put, penalties)))
    yield edited, reference.penalise(logits, penalties)


def sample(target: CheckTarget) -> Pairs:
    logits = _logits()
    settings = _settings()
    tokens = target.kernels.sampling.sample(
        target.put(logits), DrawSettings(*map(target.put, settings))
    )
    yield tokens, reference.sample(logits, settings)
    yield from step.draw(target, settings)


def truncate(target: CheckTarget) -> Pairs:
    logits = _logits()
    settings = _settings()
    tokens = target.put(reference.sample(logits, settings))
    out = target.put(logits)
    target.kernels.sampling.truncate(out, DrawSettings(*map(target.put, settings)), tokens)
    yield out, reference.truncate(logits, settings)
