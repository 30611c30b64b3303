"""Routes rows to experts, sorts their copies by expert, and adds the copies up again."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.experts.sorted_copies import Routing
from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, inline, present
from dovetail_kernels.cpu.runtime.program import Absent, Launch
from dovetail_kernels.cpu.runtime.simd import WIDTH, exp, fma, load, maximum, splat, store, total


class _RouteArgs(NamedTuple):
    logits: Pointer
    positions: Pointer
    experts: Pointer
    weights: Pointer
    choices: int
    top_k: int
    renormalise: int
    scales: Pointer


@inline
def _choose(logits: Pointer, count: int, top_k: int, experts: Pointer, chosen: Pointer) -> None:
    """Keep the best `top_k` so far in order of id. A better one pushes out the last worst."""
    worst = 0
    for expert in range(count):
        logit = logits[expert] if logits[expert] > -np.inf else np.float32(-np.inf)
        last = min(expert, top_k - 1)
        if expert >= top_k:
            if logit <= chosen[worst]:
                continue
            for slot in range(worst, last):
                experts[slot] = experts[slot + 1]
                chosen[slot] = chosen[slot + 1]
        experts[last] = expert
        chosen[last] = logit
        worst = 0
        for slot in range(1, last + 1):
            if chosen[slot] <= chosen[worst]:
                worst = slot


@entry_point
def _route(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    logits = a.logits + row * a.choices
    experts = a.experts + row * a.top_k
    weights = a.weights + row * a.top_k
    if a.positions[row] < 0:
        for slot in range(a.top_k):
            experts[slot] = -1
            weights[slot] = 0
        return
    _choose(logits, a.choices, a.top_k, experts, weights)
    peak = weights[0]
    masses = splat(0.0)
    for slot in range(1, a.top_k):
        peak = max(peak, weights[slot])
    summed, count = (weights, a.top_k) if a.renormalise else (logits, a.choices)
    for i in range(0, count, WIDTH):
        masses = masses + exp(maximum(load(summed + i, count - i, -np.inf), -np.inf) - peak)
    for i in range(0, a.top_k, WIDTH):
        left = a.top_k - i
        store(weights + i, left, exp(load(weights + i, left, -np.inf) - peak) / total(masses))
    for slot in range(a.top_k if present(a.scales) else 0):
        weights[slot] *= a.scales[experts[slot]]


class _SortArgs(NamedTuple):
    experts: Pointer
    places: Pointer
    starts: Pointer
    adapters: Pointer
    lora_entries: Pointer
    copies: int
    top_k: int
    choices: int


@entry_point
def _sort_copies(arguments: Pointer, _: int) -> None:
    """A counting sort. It fills each expert's places from the back, which leaves its start."""
    a = arguments[0]
    for expert in range(a.choices + 1):
        a.starts[expert] = 0
    for copy in range(a.copies):
        if a.experts[copy] >= 0:
            a.starts[a.experts[copy]] += 1
    for expert in range(a.choices):
        a.starts[expert + 1] += a.starts[expert]
    for copy in range(a.copies - 1, -1, -1):
        expert = a.experts[copy]
        a.places[copy] = -1
        if expert >= 0:
            a.starts[expert] -= 1
            a.places[copy] = a.starts[expert]
            if present(a.adapters):
                slot = a.adapters[copy // a.top_k]
                a.lora_entries[a.places[copy]] = slot * a.choices + expert if slot >= 0 else -1


def route(
    logits: Tensor,
    positions: Tensor,
    renormalise: bool,
    out: Routing,
    scales: Tensor | None,
    adapters: Tensor | None,
) -> list[Launch]:
    rows, count = logits.shape
    top_k = out.experts.shape[1]
    choice = _RouteArgs(
        logits=logits,
        positions=positions,
        experts=out.experts,
        weights=out.weights,
        choices=count,
        top_k=top_k,
        renormalise=int(renormalise),
        scales=Absent() if scales is None else scales,
    )
    order = _SortArgs(
        experts=out.experts,
        places=out.places,
        starts=out.starts,
        adapters=Absent(torch.int32) if adapters is None else adapters,
        lora_entries=Absent(torch.int32) if out.lora_entries is None else out.lora_entries,
        copies=rows * top_k,
        top_k=top_k,
        choices=count,
    )
    return [Launch(_route, rows, choice), Launch(_sort_copies, 1, order)]


class _CopiesArgs(NamedTuple):
    rows: Pointer
    copies: Pointer
    places: Pointer
    weights: Pointer
    top_k: int
    width: int


@entry_point
def _permute(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    source = a.rows + row * a.width
    for copy in range(row * a.top_k, (row + 1) * a.top_k):
        if a.places[copy] >= 0:
            target = a.copies + a.places[copy] * a.width
            for i in range(0, a.width, WIDTH):
                store(target + i, a.width - i, load(source + i, a.width - i, 0.0))


@entry_point
def _combine(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    for i in range(0, a.width, WIDTH):
        sums = splat(0.0)
        for copy in range(row * a.top_k, (row + 1) * a.top_k):
            if a.places[copy] >= 0:
                values = load(a.copies + (a.places[copy] * a.width + i), a.width - i, 0.0)
                sums = fma(values, a.weights[copy], sums)
        store(a.rows + (row * a.width + i), a.width - i, sums)


def _arguments(rows: Tensor, routing: Routing, copies: Tensor) -> _CopiesArgs:
    top_k = routing.places.shape[1]
    return _CopiesArgs(rows, copies, routing.places, routing.weights, top_k, rows.shape[1])


def permute(x: Tensor, routing: Routing, out: Tensor) -> Launch:
    return Launch(_permute, len(x), _arguments(x, routing, out))


def combine(x: Tensor, routing: Routing, out: Tensor) -> Launch:
    return Launch(_combine, len(out), _arguments(out, routing, x))
