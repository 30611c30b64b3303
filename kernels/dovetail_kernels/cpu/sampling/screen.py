"""The kernels of the screened head, which `dovetail_kernels.screening` describes."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.linear.bf16 import store_inputs
from dovetail_kernels.cpu.linear.matmul import panels_of, project
from dovetail_kernels.cpu.linear.panels import PANEL, count_panels
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.cpu.runtime.native import Pointer, address, entry_point, function, stack
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import (
    WIDTH,
    copy,
    fma,
    lane_bits,
    load,
    minimum,
    rough_exp,
    splat,
    store,
    total,
    where,
)
from dovetail_kernels.cpu.sampling.noise import bits_from, fraction, noise, noise_key
from dovetail_kernels.cpu.sampling.ranking import (
    BLOCK,
    best_ranks,
    block_maxima,
    load_clean,
    logit_of,
    rank_of,
    token_of,
)
from dovetail_kernels.cpu.sampling.sampler import HOTTEST, LogitRow, noisy_argmax
from dovetail_kernels.draw import GREEDY_BELOW, MAX_CANDIDATES
from dovetail_kernels.interface.sampling import DrawSettings
from dovetail_kernels.screening import GROUP, LEAST_NORM, MARGIN

_CHUNK = 8192
_TASK_PANELS = 64


class _MeasureArgs(NamedTuple):
    hidden: Pointer
    head: Pointer
    taken: Pointer
    norms: Pointer
    depth: int


@entry_point
def _measure(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    squares = splat(0.0)
    unused = stack(WIDTH, np.float32)
    for i in range(row * a.depth, (row + 1) * a.depth, WIDTH):
        values = store_inputs(a.head, unused, 0, load(a.hidden + i, WIDTH, 0.0))
        store(a.taken + i, WIDTH, values)
        squares = fma(values, values, squares)
    a.norms[row] = np.sqrt(total(squares)) + LEAST_NORM


def measure(hidden: Tensor, head: PanelWeight, taken: Tensor, norms: Tensor) -> Launch:
    """The rows as the head's tile takes them, and their lengths."""
    arguments = _MeasureArgs(hidden, panels_of(head), taken, norms, hidden.shape[1])
    return Launch(_measure, len(hidden), arguments)


class _SpreadArgs(NamedTuple):
    low: Pointer
    high: Pointer
    stride: int
    size: int
    radii: Pointer
    norms: Pointer


@entry_point
def _spread(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    row, chunk = divmod(task, (a.size + _CHUNK - 1) // _CHUNK)
    for i in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, a.size), WIDTH):
        at = row * a.stride + i
        left = a.size - i
        rough = load(a.low + at, left, 0.0)
        reach = load(a.radii + i, left, 0.0) * a.norms[row]
        finite = (rough + reach) * 0.0 == 0.0
        store(a.low + at, left, where(finite, rough - reach, -np.inf))
        store(a.high + at, left, where(finite, rough + reach, np.inf))


def spread(low: Tensor, high: Tensor, radii: Tensor, norms: Tensor) -> Launch:
    """Turn the copy's logits, which are in `low`, into the two bounds."""
    rows, size = low.shape
    arguments = _SpreadArgs(low, high, low.stride(0), size, radii, norms)
    return Launch(_spread, rows * -(-size // _CHUNK), arguments)


class _ContendersArgs(NamedTuple):
    low: Pointer
    high: Pointer
    stride: int
    size: int
    marks: Pointer
    groups: int
    temperature: Pointer
    top_p: Pointer
    min_p: Pointer
    top_k: Pointer
    seed: Pointer
    counter: Pointer


@function
def _mark_lucky(low: LogitRow, high: Pointer, key: int, best: int, marks: Pointer) -> None:
    """Mark the tokens whose upper bound and noise could beat the winner among the lower bounds."""
    winner = noisy_argmax(low, rank_of(-np.inf, 0), key, best)
    winning = (logit_of(winner) - low.peak) * low.scale + noise(key, token_of(winner))
    reach = np.exp(MARGIN - winning)
    for i in range(0, low.size, GROUP):
        values = load_clean(high, i, low.size)
        weights = rough_exp(minimum(values - low.peak, 0.0) * low.scale)
        if lane_bits((fraction(bits_from(key, i)) <= weights * reach) & (values > -np.inf)):
            marks[i // GROUP] = 1


@function
def _mark_row(a: _ContendersArgs, r: int, maxima: Any) -> None:
    low = a.low + r * a.stride
    high = a.high + r * a.stride
    marks = a.marks + r * a.groups
    greedy = not (a.temperature[r] >= GREEDY_BELOW and a.top_p[r] > 0.0)
    top_k = 1 if greedy else a.top_k[r]
    temperature = min(a.temperature[r], HOTTEST)
    few = 0 < top_k <= MAX_CANDIDATES
    k = top_k if few else 1
    ranks = stack(MAX_CANDIDATES, np.int64)
    block_maxima(low, a.size, address(maxima))
    found = best_ranks(low, a.size, address(maxima), k, ranks)
    floor: Any = np.float64(logit_of(ranks[k - 1]))
    unfiltered = top_k <= 0 and a.top_p[r] >= 1.0 and a.min_p[r] <= 0.0
    if not few and a.min_p[r] > 0.0:
        floor += (np.log(min(a.min_p[r], 1.0)) - MARGIN) * temperature - abs(floor) * 1e-6
    elif not (few or unfiltered):
        floor = -np.inf
    for group in range(a.groups):
        values = load_clean(high, group * GROUP, a.size)
        marks[group] = lane_bits((values >= floor) & (values > -np.inf)) != 0
    if unfiltered and found:
        row = LogitRow(low, a.size, address(maxima), floor, 1 / temperature, False)
        _mark_lucky(row, high, noise_key(a.seed[r], a.counter[r]), ranks[0], marks)


@entry_point
def _contenders(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    _mark_row(a, row, np.empty((a.size + BLOCK - 1) // BLOCK, np.float32))


def contenders(low: Tensor, high: Tensor, settings: DrawSettings, marks: Tensor) -> Launch:
    arguments = _ContendersArgs(
        low=low,
        high=high,
        stride=low.stride(0),
        size=low.shape[1],
        marks=marks,
        groups=marks.shape[1],
        temperature=settings.temperature,
        top_p=settings.top_p,
        min_p=settings.min_p,
        top_k=settings.top_k,
        seed=settings.seed,
        counter=settings.counter,
    )
    return Launch(_contenders, len(low), arguments)


class _MarkedArgs(NamedTuple):
    inputs: Pointer
    input_stride: int
    panels: Pointer
    panel_size: int
    bias: Pointer
    marks: Pointer
    groups: int
    out: Pointer
    out_stride: int
    rows: int
    size: int
    depth: int


@entry_point
def _linear_marked(arguments: Pointer, task: int) -> None:
    a = arguments[0]
    logits = stack(PANEL, np.float32)
    first = task * _TASK_PANELS * PANEL
    for column in range(first, min(first + _TASK_PANELS * PANEL, a.size), PANEL):
        for row in range(a.rows):
            marked = 0
            for group in range(column // GROUP, min((column + PANEL - 1) // GROUP + 1, a.groups)):
                marked |= a.marks[row * a.groups + group]
            for i in range(PANEL):
                logits[i] = a.bias[column + i] if marked else -np.inf
            if marked:
                panel = a.panels + column // PANEL * a.panel_size
                inputs = (a.inputs + row * a.input_stride, a.input_stride)
                project(1, a.depth, panel, a.panel_size, 1, inputs, (logits, np.int64(PANEL)))
            copy(logits, a.out + (row * a.out_stride + column), min(PANEL, a.size - column))


def linear_marked(inputs: Tensor, head: PanelWeight, marks: Tensor, out: Tensor) -> Launch:
    rows, size = out.shape
    arguments = _MarkedArgs(
        inputs=inputs,
        input_stride=inputs.stride(0),
        panels=panels_of(head),
        panel_size=head.panel_size,
        bias=head.bias,
        marks=marks,
        groups=marks.shape[1],
        out=out,
        out_stride=out.stride(0),
        rows=rows,
        size=size,
        depth=head.in_features,
    )
    return Launch(_linear_marked, -(-count_panels(size) // _TASK_PANELS), arguments)
