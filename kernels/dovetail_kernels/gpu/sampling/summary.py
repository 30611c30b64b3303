"""The largest logit, logsumexp and entropy of each row, computed by chunks and then merged."""

import triton
import triton.language as tl
from torch import Tensor

from dovetail_kernels.gpu.sampling.ranking import FLOAT_MAX, clean
from dovetail_kernels.interface.sampling import Summary

_CHUNK = 2048


@triton.jit
def summarise_chunk(logits: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """For clean logits x with peak m: m, Σ exp(x - m), and Σ (x - m) exp(x - m)."""
    peak = tl.maximum(tl.max(logits, AXIS), -FLOAT_MAX)
    shifted = tl.maximum(logits - tl.expand_dims(peak, AXIS), -200.0)
    weights = tl.exp(shifted)
    return peak, tl.sum(weights, AXIS), tl.sum(weights * shifted, AXIS)


@triton.jit
def _summarise_chunks(
    logits: tl.tensor, stride: int, size: int, parts: tl.tensor, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = clean(tl.load(logits + row * stride + places, places < size, float("-inf")))
    peak, mass, moment = summarise_chunk(values, 0)
    part = parts + (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(part, peak)
    tl.store(part + 1, mass)
    tl.store(part + 2, moment)


@triton.jit
def _merge_parts(parts: tl.tensor, count: int, summary: tl.tuple, PARTS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, PARTS) < count
    part = parts + (row * count + tl.arange(0, PARTS)) * 3
    peaks = tl.load(part, inside, -FLOAT_MAX)
    masses = tl.load(part + 1, inside, 0.0)
    peak = tl.max(peaks)
    shifts = tl.maximum(peaks - peak, -200.0)
    mass = tl.sum(tl.exp(shifts) * masses)
    moment = tl.sum(tl.exp(shifts) * (tl.load(part + 2, inside, 0.0) + shifts * masses))
    peak_out, logsumexp_out, entropy_out = summary
    tl.store(peak_out + row, tl.where(mass > 0.0, peak, float("-inf")))
    tl.store(logsumexp_out + row, peak + tl.log(mass))
    tl.store(entropy_out + row, tl.where(mass > 0.0, tl.log(mass) - moment / mass, 0.0))


def merge_parts(parts: Tensor) -> Summary:
    """`parts` is `[rows, chunks, 3]`, each as `summarise_chunk` gives it."""
    rows, count, _ = parts.shape
    summary = Summary.empty(rows, parts.device)
    _merge_parts[(rows,)](parts, count, tuple(summary), triton.next_power_of_2(count))
    return summary


def summarise(logits: Tensor) -> Summary:
    rows, size = logits.shape
    parts = logits.new_empty((rows, triton.cdiv(size, _CHUNK), 3))
    _summarise_chunks[parts.shape[:2]](logits, logits.stride(0), size, parts, _CHUNK)
    return merge_parts(parts)
