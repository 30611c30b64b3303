"""Quick checks of each kernel against its reference, which `dovetail doctor` runs."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.checks import (
    attention,
    blocks,
    linear,
    lora,
    recurrent,
    rowwise,
    runtime,
    sampling,
)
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
    return _FP32_ERROR + _roundoff(t.activation_dtype)


def _product_limit(t: CheckTarget) -> float:
    """cuBLAS may split a sum, and round each part as well as the result."""
    return _one_rounding(t) * (2 if t.kernels.device.type == "cuda" else 1)


def _lora_limit(t: CheckTarget) -> float:
    """Triton also rounds the rows between the two products."""
    return 3 * _one_rounding(t)


def _attention_limit(t: CheckTarget) -> float:
    """The softmax weights may be rounded too, and a key near a tie may be rounded either way."""
    if t.input_dtype != t.activation_dtype:  # So are the queries.
        return _FP32_ERROR + 4 * _roundoff(t.dtype)
    return _one_rounding(t) + _roundoff(t.dtype)


def _chain_limit(t: CheckTarget) -> float:
    """For products in a row. A value between them that is near a tie may be rounded either way."""
    return _FP32_ERROR + 2 * _roundoff(t.input_dtype)


def _quantised_limit(scheme: Scheme, t: CheckTarget) -> float:
    if t.kernels.precision == "precise":  # The CPU rounds each row to 16-bit integers.
        return max(_INT16_ERROR, _product_limit(t))
    # Under a scale with all of fp32's digits, a group's sum may be off by a part of one unit.
    return 3e-3 if scheme.scale_bytes == 4 and scheme.code == "integer" else _FP32_ERROR


CHECKS = (
    Check("embed", linear.embed, _exact),
    Check("matmul", linear.matmul, _product_limit),
    Check("overwrite", linear.overwrite, _product_limit),
    Check("lora", lora.add, _lora_limit),
    Check("rms_norm", rowwise.rms_norm, _one_rounding),
    Check("layer_norm", rowwise.layer_norm, _one_rounding),
    Check("scale", rowwise.scale, _one_rounding),
    Check("glu", rowwise.glu, _one_rounding),
    Check("sigmoid_gate", rowwise.sigmoid_gate, _one_rounding),
    Check("gelu", rowwise.gelu, _one_rounding),
    Check("pool", rowwise.pool, _one_rounding),
    Check("softcap", rowwise.softcap, _fp32),
    Check("rope_and_cache", attention.rope_and_cache, _one_rounding),
    Check("attention", attention.causal, _attention_limit),
    Check("bidirectional attention", attention.bidirectional, _attention_limit),
    Check("delta_net", recurrent.delta_net, _one_rounding),
    Check("shift", recurrent.shift, _exact),
    Check("project", blocks.project, _product_limit),
    Check("norm_project", blocks.norm_project, _product_limit),
    Check("gated_mlp", blocks.gated_mlp, _chain_limit),
    Check("experts", blocks.mix, _chain_limit),
    Check("head_topk", sampling.head_topk, _fp32),
    Check("bound_logits", sampling.bound_logits, _fp32),
    Check("contenders", sampling.contenders, _exact),
    Check("linear_marked", sampling.linear_marked, _exact),
    Check("summarise", sampling.summarise, _fp32),
    Check("top_k", sampling.top_k, _exact),
    Check("mask", sampling.mask, _exact),
    Check("change", sampling.change, _fp32),
    Check("penalise", sampling.penalise, _fp32),
    Check("sample", sampling.sample, _exact),
    Check("truncate", sampling.truncate, _fp32),
    Check("capture", runtime.capture, _one_rounding),
    Check("copies", runtime.copies, _exact),
    *(
        Check(
            f"{name} weights", partial(linear.quantised, scheme), partial(_quantised_limit, scheme)
        )
        for name, scheme in SCHEMES.items()
    ),
)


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
