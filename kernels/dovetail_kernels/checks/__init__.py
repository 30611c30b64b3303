"""Quick checks of each kernel against its reference, which `dovetail doctor` runs."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.checks import layers, pooling, tail
from dovetail_kernels.checks.target import CheckTarget, Pairs
from dovetail_kernels.quantised import SCHEMES, Scheme

_FP32_ERROR = 4e-6  # What fp32 arithmetic may lose in a whole operation.
_INT16_ERROR = 3e-4  # What rounding a row of activations to 16-bit integers may lose.


class Check(NamedTuple):
    name: str
    compare: Callable[[CheckTarget], Pairs]
    tolerance: Callable[[CheckTarget], float]


def _exact(_: CheckTarget) -> float:
    return 0.0


def _fp32(_: CheckTarget) -> float:
    return _FP32_ERROR


def _roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding to a type."""
    return torch.finfo(dtype).eps / 2


def _one_rounding(t: CheckTarget) -> float:
    """For an operation that computes in fp32 and rounds only its result."""
    return _FP32_ERROR + _roundoff(t.kernels.activation_dtype(t.dtype))


def _product_limit(t: CheckTarget) -> float:
    """cuBLAS may split a sum, and round each part as well as the result."""
    return _one_rounding(t) * (2 if t.kernels.device.type == "cuda" else 1)


def _lora_limit(t: CheckTarget) -> float:
    """Triton also rounds the rows between the two products."""
    return 3 * _one_rounding(t)


def _attention_limit(t: CheckTarget) -> float:
    """Triton also rounds the softmax weights, and a key near a tie may be rounded either way."""
    return _one_rounding(t) + _roundoff(t.dtype)


def _quantised_limit(t: CheckTarget) -> float:
    """The CPU kernels round each row of activations to 16-bit integers."""
    return max(_INT16_ERROR, _product_limit(t))


def _int8_limit(scheme: Scheme, _: CheckTarget) -> float:
    """Under a scale with all of fp32's digits, a group's sum may be off by a part of one unit."""
    return 3e-3 if scheme.scale_bytes == 4 and scheme.code == "integer" else _FP32_ERROR


CHECKS = (
    Check("embed", layers.embed, _exact),
    Check("linear", layers.linear, _product_limit),
    Check("lora", layers.lora, _lora_limit),
    Check("layer_norm", pooling.layer_norm, _one_rounding),
    Check("gelu", pooling.gelu, _one_rounding),
    Check("bidirectional attention", pooling.attention, _attention_limit),
    Check("pool", pooling.pool, _one_rounding),
    Check("rms_norm", layers.rms_norm, _one_rounding),
    Check("scale", layers.scale, _one_rounding),
    Check("softcap", layers.softcap, _fp32),
    Check("rope_and_cache", layers.rope_and_cache, _one_rounding),
    Check("attention", layers.attention, _attention_limit),
    Check("glu", layers.glu, _one_rounding),
    Check("sigmoid_gate", layers.sigmoid_gate, _one_rounding),
    Check("delta_net", layers.delta_net, _one_rounding),
    Check("shift", layers.shift, _exact),
    Check("route", layers.route, _fp32),
    Check("permute", layers.permute, _exact),
    Check("grouped_linear", layers.grouped_linear, _one_rounding),
    Check("combine", layers.combine, _one_rounding),
    Check("capture", layers.capture, _one_rounding),
    Check("head_topk", tail.head_topk, _fp32),
    Check("bound_logits", tail.bound_logits, _fp32),
    Check("contenders", tail.contenders, _exact),
    Check("linear_marked", tail.linear_marked, _exact),
    Check("summarise", tail.summarise, _fp32),
    Check("top_k", tail.top_k, _exact),
    Check("mask", tail.mask, _exact),
    Check("change", tail.change, _fp32),
    Check("penalise", tail.penalise, _fp32),
    Check("sample", tail.sample, _exact),
    Check("sample_candidates", tail.sample_candidates, _exact),
    Check("truncate", tail.truncate, _fp32),
    Check("copies", tail.copies, _exact),
    *(
        Check(f"{name} weights", partial(layers.quantised, s), _quantised_limit)
        for name, s in SCHEMES.items()
    ),
)

FAST_CHECKS = (
    Check("fast linear", layers.fast_linear, _fp32),
    Check("fast attention", layers.attention, lambda t: 4 * _roundoff(t.dtype) + _FP32_ERROR),
    *(
        Check(f"fast {name}", partial(layers.fast_quantised, s), partial(_int8_limit, s))
        for name, s in SCHEMES.items()
    ),
)
"""For the CPU back end under `fast`, whose other operations are those of `precise`."""


class Outcome(NamedTuple):
    passed: bool
    detail: str


def _error(actual: Tensor, expected: Tensor) -> float:
    """The largest `|actual - expected| / (1 + |expected|)`. A wrong id or a NaN is infinite."""
    actual = actual.cpu()
    if actual.shape != expected.shape or not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual = actual.double()
    expected = expected.double()
    errors = ((actual - expected).abs() / (1 + expected.abs())).nan_to_num(math.inf, math.inf)
    return float(errors.masked_fill(actual == expected, 0).max())


def run(check: Check, trial: CheckTarget) -> Outcome:
    """Run one check, on inputs that are the same every time."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            error = max(_error(*pair) for pair in check.compare(trial))
    except Exception as failure:  # A compiler or a driver can raise anything.
        return Outcome(False, f"{type(failure).__name__}: {' '.join(str(failure).split()):.300}")
    limit = check.tolerance(trial)
    if error == math.inf:
        return Outcome(False, "wrong ids, or values that are not finite")
    return Outcome(error <= limit, f"error {error:.1e}, limit {limit:.1e}" if error else "exact")
