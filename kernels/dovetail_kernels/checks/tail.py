"""Checks of the decode tail: the head, the edits, the draw and the copies."""

import torch
from torch import Tensor

from dovetail_kernels.checks.target import (
    ROWS,
    SIZE,
    WIDTH,
    CheckTarget,
    Pairs,
)
from dovetail_kernels.draw import Candidates, Changes, DrawSettings, Masks, PenaltyCounts
from dovetail_kernels.reference import decoder, sampling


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
    top_p, min_p = [1.0, 0.9, 1.0, 0.5, 1.0, 0.95, 1.0], [0.0, 0.0, 0.0, 0.0, 0.1, 0.01, 0.0]
    floats = [torch.tensor(values, dtype=torch.float64) for values in (temperature, top_p, min_p)]
    integers = [torch.tensor(top_k), torch.randint(2**62, (ROWS,)), torch.arange(ROWS)]
    return DrawSettings(*floats, *integers)


def head_topk(t: CheckTarget) -> Pairs:
    # Small integers make every product exact, so the ids cannot depend on rounding.
    hidden = t.activations(ROWS, WIDTH).sign()
    matrix, masks = t.matrix(SIZE, WIDTH).sign(), _masks()
    best, summary = t.kernels.head_topk(
        t.put(hidden), t.kernels.pack(matrix), SIZE, 20, Masks(*map(t.put, masks))
    )
    logits = decoder.linear(hidden, matrix).float()
    yield from zip(best, sampling.top_k(sampling.edit(logits, masks, _changes(0)), 20), strict=True)
    yield from zip(summary, sampling.summarise(logits), strict=True)


def summarise(t: CheckTarget) -> Pairs:
    logits = _logits()
    yield from zip(t.kernels.summarise(t.put(logits)), sampling.summarise(logits), strict=True)


def top_k(t: CheckTarget) -> Pairs:
    logits = _logits()
    yield from zip(t.kernels.top_k(t.put(logits), 20), sampling.top_k(logits, 20), strict=True)


def mask(t: CheckTarget) -> Pairs:
    logits, masks = _logits(), _masks()
    t.kernels.mask(edited := t.put(logits), Masks(*map(t.put, masks)))
    yield edited, sampling.edit(logits, masks, _changes(0))


def change(t: CheckTarget) -> Pairs:
    logits, masks, changes = _logits(), _masks(), _changes(300)
    t.kernels.change(edited := t.put(logits), Changes(*map(t.put, changes)))
    yield edited, sampling.edit(logits, masks._replace(of_row=torch.full((ROWS,), -1)), changes)


def penalise(t: CheckTarget) -> Pairs:
    logits, (frequency, presence) = _logits(), torch.randn(2, ROWS, dtype=torch.float64)
    counts, slots = torch.randint(0, 6, (3, SIZE)) / 2, torch.arange(ROWS) % 4 - 1
    penalties = PenaltyCounts(counts, slots, torch.rand(ROWS) + 0.5, frequency, presence)
    t.kernels.penalise(edited := t.put(logits), PenaltyCounts(*map(t.put, penalties)))
    yield edited, sampling.penalise(logits, penalties)


def sample(t: CheckTarget) -> Pairs:
    logits, settings = _logits(), _settings(top_k=[0, 0, 5, 300, 0, 40, 0])
    tokens = t.kernels.sample(t.put(logits), DrawSettings(*map(t.put, settings)))
    yield tokens, sampling.sample(logits, settings)


def sample_candidates(t: CheckTarget) -> Pairs:
    logits, settings = _logits(), _settings(top_k=[0, 20, 5, 20, 7, 20, 13])
    values, ids = sampling.top_k(logits, 20)
    best = Candidates(t.put(values.float().contiguous()), t.put(ids.contiguous()))
    tokens = t.kernels.sample_candidates(best, DrawSettings(*map(t.put, settings)))
    yield tokens, sampling.sample(logits, settings)


def copies(t: CheckTarget) -> Pairs:
    sent = [torch.arange(ROWS, dtype=torch.int32), _logits()]
    there = t.kernels.upload([tensor.clone().numpy() for tensor in sent])
    yield from zip(map(torch.tensor, t.kernels.download(there)), sent, strict=True)
    t.kernels.copy_to_host(there[1], host := torch.zeros(ROWS, SIZE))
    yield torch.tensor(t.kernels.start_download(there[:1])()[0]), sent[0]
    yield host, sent[1]
