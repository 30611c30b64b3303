"""The largest logit, logsumexp and entropy of each row of unedited logits.

They are summed in the same chunks as in the fused head, so the two agree to the bit.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, function, stack
from dovetail_kernels.cpu.runtime.program import Launch
from dovetail_kernels.cpu.runtime.simd import WIDTH, exp, fma, largest, maximum, splat, total
from dovetail_kernels.cpu.sampling.ranking import load_clean
from dovetail_kernels.draw import FLOAT_MAX
from dovetail_kernels.interface.sampling import Summary

CHUNK = 512

Part = tuple[float, float, float]
"""For logits x with peak m: m, Σ exp(x - m), and Σ (x - m) exp(x - m)."""

NO_PART = (-FLOAT_MAX, 0.0, 0.0)


@function
def summarise_chunk(logits: Pointer, size: int, part: Pointer) -> None:
    peaks = splat(-FLOAT_MAX)
    for i in range(0, size, WIDTH):
        peaks = maximum(load_clean(logits, i, size), peaks)
    peak = largest(peaks)
    masses = splat(0.0)
    moments = splat(0.0)
    for i in range(0, size, WIDTH):
        shifted = maximum(load_clean(logits, i, size) - peak, -200.0)
        weights = exp(shifted)
        masses = masses + weights
        moments = fma(weights, shifted, moments)
    part[0] = peak
    part[1] = total(masses)
    part[2] = total(moments)


@function
def add_part(whole: Part, part: Pointer) -> Part:
    peak = max(whole[0], part[0])
    old = whole[0] - peak
    new = part[0] - peak
    mass = np.exp(old) * whole[1] + np.exp(new) * part[1]
    moment = np.exp(old) * (whole[2] + old * whole[1]) + np.exp(new) * (part[2] + new * part[1])
    return peak, mass, moment


@function
def write_summary(whole: Part, peak: Pointer, logsumexp: Pointer, entropy: Pointer) -> None:
    top, mass, moment = whole
    peak[0] = top if mass > 0.0 else -np.inf
    logsumexp[0] = top + np.log(mass)
    entropy[0] = np.log(mass) - moment / mass if mass > 0.0 else 0.0


class _SummariseArgs(NamedTuple):
    logits: Pointer
    stride: int
    size: int
    peak: Pointer
    logsumexp: Pointer
    entropy: Pointer


@entry_point
def _summarise(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    whole = NO_PART
    part = stack(3, np.float32)
    for start in range(0, a.size, CHUNK):
        summarise_chunk(a.logits + (row * a.stride + start), min(CHUNK, a.size - start), part)
        whole = add_part(whole, part)
    write_summary(whole, a.peak + row, a.logsumexp + row, a.entropy + row)


def summarise(logits: Tensor, summary: Summary) -> Launch:
    arguments = _SummariseArgs(
        logits=logits,
        stride=logits.stride(0),
        size=logits.shape[1],
        peak=summary.peak,
        logsumexp=summary.logsumexp,
        entropy=summary.entropy,
    )
    return Launch(_summarise, len(logits), arguments)
