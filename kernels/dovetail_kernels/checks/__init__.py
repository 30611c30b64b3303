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
    comparisons,
    experts,
    limits,
    linear,
    lora,
    recurrent,
    rowwise,
    runtime,
    sampling,
)
from dovetail_kernels.checks.target import CheckTarget, Pairs
from dovetail_kernels.quantised import SCHEMES


class Check(NamedTuple):
    name: str
    compare: Callable[[CheckTarget], Pairs]
    tolerance: Callable[[CheckTarget], float]


CHECKS = (
    Check("embed", linear.embed, limits.exact),
    Check("matmul", linear.matmul, limits.product),
    Check("overwrite", linear.overwrite, limits.product),
    Check("lora", lora.add, limits.lora),
    Check("rms_norm", rowwise.rms_norm, limits.one_rounding),
    Check("layer_norm", rowwise.layer_norm, limits.one_rounding),
    Check("scale", rowwise.scale, limits.one_rounding),
    Check("glu", rowwise.glu, limits.one_rounding),
    Check("sigmoid_gate", rowwise.sigmoid_gate, limits.one_rounding),
    Check("gelu", rowwise.gelu, limits.one_rounding),
    Check("clamp", rowwise.clamp, limits.exact),
    Check("affine", rowwise.affine, limits.one_rounding),
    Check("take_rows", rowwise.take_rows, limits.exact),
    Check("pool", rowwise.pool, limits.one_rounding),
    Check("softcap", rowwise.softcap, limits.fp32),
    Check("rope_and_cache", attention.rope_and_cache, limits.one_rounding),
    Check("attention", attention.causal, limits.attention),
    Check("bidirectional attention", attention.bidirectional, limits.attention),
    Check("two-way runs", attention.two_way_runs, limits.attention),
    Check("delta_net", recurrent.delta_net, limits.one_rounding),
    Check("shift", recurrent.shift, limits.exact),
    Check("project", blocks.project, limits.product),
    Check("norm_project", blocks.norm_project, limits.product),
    Check("gated_mlp", blocks.gated_mlp, limits.chain),
    Check("experts", experts.mix, limits.chain),
    Check("head_topk", sampling.head_topk, limits.fp32),
    Check("bound_logits", sampling.bound_logits, limits.fp32),
    Check("contenders", sampling.contenders, limits.exact),
    Check("linear_marked", sampling.linear_marked, limits.exact),
    Check("summarise", sampling.summarise, limits.fp32),
    Check("top_k", sampling.top_k, limits.exact),
    Check("mask", sampling.mask, limits.exact),
    Check("change", sampling.change, limits.fp32),
    Check("penalise", sampling.penalise, limits.fp32),
    Check("sample", sampling.sample, limits.exact),
    Check("truncate", sampling.truncate, limits.fp32),
    Check("capture", runtime.capture, limits.one_rounding),
    Check("copies", runtime.copies, limits.exact),
    Check("comparisons", comparisons.above, limits.exact),
    *(
        Check(
            f"{name} weights", partial(linear.quantised, scheme), partial(limits.quantised, scheme)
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


def run(check: Check, target: CheckTarget) -> Outcome:
    """Run one check, on inputs that are the same every time."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            error = max(_error(*pair) for pair in check.compare(target))
    except Exception as failure:  # A compiler or a driver can raise anything.
        return Outcome(False, f"{type(failure).__name__}: {' '.join(str(failure).split()):.300}")
    limit = check.tolerance(target)
    if error == math.inf:
        return Outcome(False, "wrong ids, or values that are not finite")
    return Outcome(error <= limit, f"error {error:.1e}, limit {limit:.1e}" if error else "exact")
