"""Quick checks of each kernel against its reference, which `dovetail doctor` runs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.draw import Candidates, Changes, DrawSettings, Masks, PenaltyCounts
from dovetail_kernels.interface import Heads, Kernels, KVCache, Norm, PagedBatch, Rotary, Routing
from dovetail_kernels.quantised import SCHEMES, Scheme
from dovetail_kernels.reference import decoder, experts, sampling
from dovetail_kernels.reference.matrices import random_quantised

Pairs = Iterator[tuple[Tensor, Tensor]]
"""Pairs of a kernel's actual result and the expected one."""

# No size is a multiple of a vector, a tile or a page.
_ROWS, _WIDTH, _SIZE, _TOKENS = 7, 70, 1099, 37
_CONTEXT = 133  # A GPU splits a decode row's context of this length.
_EXPERTS, _TOP_K = 5, 3
_HEADS = Heads(query=4, kv=2, dim=64)
_EPS = 0.5  # A norm's `eps` is large, so that a missing one shows even in bf16.
_FP32_ERROR = 4e-6  # What fp32 arithmetic may lose in a whole operation.
_INT16_ERROR = 3e-4  # What rounding a row of activations to 16-bit integers may lose.


@dataclass(frozen=True)
class CheckTarget:
    """A back end and the type of its weights. Inputs are made on the host, for the reference."""

    kernels: Kernels
    dtype: torch.dtype

    def activations(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.kernels.activation_dtype(self.dtype))

    def matrix(self, rows: int, columns: int) -> Tensor:
        return (torch.randn(rows, columns) / columns**0.5).to(self.dtype)

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, copy=True)

    def blank(self, *shape: int) -> Tensor:
        return self.put(self.activations(*shape).fill_(torch.nan))


def _embed(t: CheckTarget) -> Pairs:
    table, out = t.matrix(_SIZE, _WIDTH), t.blank(_ROWS, _WIDTH)
    ids = torch.randint(_SIZE, (_ROWS,), dtype=torch.int32)
    t.kernels.embed(t.put(ids), t.kernels.pack(table), out)
    yield out, table[ids]


def _linear(t: CheckTarget) -> Pairs:
    matrix = t.matrix(_SIZE, _WIDTH)
    for rows, bias in [(1, None), (_TOKENS, torch.randn(_SIZE).to(t.dtype))]:
        x, out = t.activations(rows, _WIDTH), t.blank(rows, _SIZE)
        t.kernels.linear(t.put(x), t.kernels.pack(matrix, bias), out)
        yield out, decoder.linear(x, matrix, bias)


def _rms_norm(t: CheckTarget) -> Pairs:
    x, add, weight = t.activations(_ROWS, _WIDTH), t.activations(_ROWS, _WIDTH), torch.randn(_WIDTH)
    for added, add_scale in [(None, 1.0), (t.put(add), 1.0), (t.put(add), 0.22)]:
        total = x if added is None else decoder.add_residual(x, add, add_scale)
        residual, out = t.put(x), t.blank(_ROWS, _WIDTH)
        t.kernels.rms_norm(residual, Norm(t.put(weight), _EPS), out, added, add_scale)
        yield residual, total
        yield out, decoder.rms_norm(residual.cpu(), Norm(weight, _EPS))


def _scale(t: CheckTarget) -> Pairs:
    x = t.activations(_ROWS, _WIDTH)
    t.kernels.scale(scaled := t.put(x), 11.3)
    yield scaled, decoder.scale(x, 11.3)


def _silu_gate(t: CheckTarget) -> Pairs:
    gate_up, out = t.activations(_ROWS, 2 * _WIDTH), t.blank(_ROWS, _WIDTH)
    t.kernels.silu_gate(t.put(gate_up), out)
    yield out, decoder.silu_gate(gate_up)


def _routed(t: CheckTarget, renormalise: bool = True) -> tuple[Routing, Tensor, Tensor]:
    """A routing, and the experts and weights that it should have."""
    logits = torch.randn(_TOKENS, _EXPERTS) * 2
    logits[2] = logits[2].round()  # ties
    routing = Routing.empty(_TOKENS, _TOP_K, _EXPERTS, t.kernels.device)
    positions = torch.arange(_TOKENS, dtype=torch.int32)
    t.kernels.route(t.put(logits), t.put(positions), renormalise, routing)
    return routing, *experts.route(logits, _TOP_K, renormalise)


def _route(t: CheckTarget) -> Pairs:
    for renormalise in (True, False):
        routing, chosen, weights = _routed(t, renormalise)
        yield routing.experts.long(), chosen
        yield routing.weights, weights
        yield routing.places.flatten().long(), chosen.flatten().argsort(stable=True).argsort()


def _permute(t: CheckTarget) -> Pairs:
    routing, x = _routed(t)[0], t.activations(_TOKENS, _WIDTH)
    t.kernels.permute(t.put(x), routing, out := t.blank(_TOKENS * _TOP_K, _WIDTH))
    yield out[routing.places], x[:, None].expand(-1, _TOP_K, -1)


def _grouped_linear(t: CheckTarget) -> Pairs:
    (routing, chosen, _), x = _routed(t), t.activations(_TOKENS, _WIDTH)
    matrices = [t.matrix(_CONTEXT, _WIDTH) for _ in range(_EXPERTS)]
    t.kernels.permute(t.put(x), routing, copies := t.blank(_TOKENS * _TOP_K, _WIDTH))
    out = t.blank(len(copies), _CONTEXT)
    t.kernels.grouped_linear(copies, t.kernels.pack_stack(matrices), routing, out)
    yield out[routing.places], experts.project(x, matrices, chosen)


def _combine(t: CheckTarget) -> Pairs:
    (routing, _, weights), x = _routed(t), t.activations(_TOKENS * _TOP_K, _WIDTH)
    t.kernels.combine(t.put(x), routing, out := t.blank(_TOKENS, _WIDTH))
    yield out, experts.combine(x[routing.places.cpu()], weights)


def _cached_steps(
    t: CheckTarget, tokens: int, window: int | None = None
) -> Iterator[tuple[Tensor, PagedBatch, KVCache, tuple[Tensor, ...]]]:
    """Run `rope_and_cache` for a prefill and a decode step. Also yields the reference q, k, v."""
    qkv, angles = t.activations(tokens, _HEADS.fused_width), torch.rand(tokens, _HEADS.dim // 2)
    table, weights = torch.cat([angles.cos(), angles.sin()], dim=1), torch.rand(2, _HEADS.dim) + 0.5
    rotary = Rotary(table, *(Norm(weight, _EPS) for weight in weights))
    on_device = Rotary(t.put(table), *(Norm(t.put(weight), _EPS) for weight in weights))
    pages = torch.randperm(-(-tokens // t.kernels.page_size), dtype=torch.int32)
    cache = t.kernels.new_cache(len(pages), _HEADS, t.dtype)
    for start, end in [(0, tokens - 1), (tokens - 1, tokens)]:
        rows = t.put(qkv[start:end])
        batch = PagedBatch.of(t.kernels, cache, t.put(pages), [(0, range(start, end))], window)
        t.kernels.rope_and_cache(rows, on_device, batch, cache)
        yield rows, batch, cache, decoder.rope(qkv[:end], _HEADS, rotary)


def _rope_and_cache(t: CheckTarget) -> Pairs:
    """Checks the queries. Each back end lays out its own pages, so `attention` checks those."""
    for rows, _, _, (queries, _, _) in _cached_steps(t, _TOKENS):
        yield rows[:, : _HEADS.query * _HEADS.dim], queries[-len(rows) :].flatten(1)


def _attention(t: CheckTarget) -> Pairs:
    for tokens, window, scale in [(_CONTEXT, None, None), (_TOKENS, 20, 0.2)]:
        for rows, batch, cache, (queries, keys, values) in _cached_steps(t, tokens, window):
            stored = queries.to(rows.dtype), keys.to(t.dtype), values.to(t.dtype)
            out = t.blank(len(rows), _HEADS.query * _HEADS.dim)
            t.kernels.attention(rows, batch, cache, window, out, scale)
            yield out, decoder.attention(*stored, window, scale)[-len(rows) :]


def _capture(t: CheckTarget) -> Pairs:
    gate_up, out = t.put(t.activations(_ROWS, 2 * _WIDTH)), t.blank(_ROWS, _WIDTH)
    replay = t.kernels.capture(lambda: t.kernels.silu_gate(gate_up, out))
    gate_up.copy_(t.activations(_ROWS, 2 * _WIDTH))
    replay()
    yield out, decoder.silu_gate(gate_up.cpu())


def _logits() -> Tensor:
    logits = torch.randn(_ROWS, _SIZE) * 3
    logits[1, ::2] = -torch.inf
    logits[2] = logits[2].round()  # ties
    return logits


def _masks() -> Masks:
    bits = torch.randint(-(2**31), 2**31, (2, -(-_SIZE // 32)), dtype=torch.int32)
    return Masks(bits, torch.arange(_ROWS, dtype=torch.int32) % 3 - 1)


def _changes(count: int) -> Changes:
    places = torch.randperm(_ROWS * _SIZE, dtype=torch.int32)[:count]
    return Changes(places // _SIZE, places % _SIZE, torch.rand(count) + 0.5, torch.randn(count))


def _settings(top_k: list[int]) -> DrawSettings:
    temperature = [0.0, 1.0, 0.7, 2.0, 1.0, 1.5, 1.3]
    top_p, min_p = [1.0, 0.9, 1.0, 0.5, 1.0, 0.95, 1.0], [0.0, 0.0, 0.0, 0.0, 0.1, 0.01, 0.0]
    floats = [torch.tensor(values, dtype=torch.float64) for values in (temperature, top_p, min_p)]
    integers = [torch.tensor(top_k), torch.randint(2**62, (_ROWS,)), torch.arange(_ROWS)]
    return DrawSettings(*floats, *integers)


def _head_topk(t: CheckTarget) -> Pairs:
    # Small integers make every product exact, so the ids cannot depend on rounding.
    hidden = t.activations(_ROWS, _WIDTH).sign()
    matrix, masks = t.matrix(_SIZE, _WIDTH).sign(), _masks()
    best, summary = t.kernels.head_topk(
        t.put(hidden), t.kernels.pack(matrix), _SIZE, 20, Masks(*map(t.put, masks))
    )
    logits = decoder.linear(hidden, matrix).float()
    yield from zip(best, sampling.top_k(sampling.edit(logits, masks, _changes(0)), 20), strict=True)
    yield from zip(summary, sampling.summarise(logits), strict=True)


def _summarise(t: CheckTarget) -> Pairs:
    logits = _logits()
    yield from zip(t.kernels.summarise(t.put(logits)), sampling.summarise(logits), strict=True)


def _top_k(t: CheckTarget) -> Pairs:
    logits = _logits()
    yield from zip(t.kernels.top_k(t.put(logits), 20), sampling.top_k(logits, 20), strict=True)


def _mask(t: CheckTarget) -> Pairs:
    logits, masks = _logits(), _masks()
    t.kernels.mask(edited := t.put(logits), Masks(*map(t.put, masks)))
    yield edited, sampling.edit(logits, masks, _changes(0))


def _change(t: CheckTarget) -> Pairs:
    logits, masks, changes = _logits(), _masks(), _changes(300)
    t.kernels.change(edited := t.put(logits), Changes(*map(t.put, changes)))
    yield edited, sampling.edit(logits, masks._replace(of_row=torch.full((_ROWS,), -1)), changes)


def _penalise(t: CheckTarget) -> Pairs:
    logits, (frequency, presence) = _logits(), torch.randn(2, _ROWS, dtype=torch.float64)
    counts, slots = torch.randint(0, 6, (3, _SIZE)) / 2, torch.arange(_ROWS) % 4 - 1
    penalties = PenaltyCounts(counts, slots, torch.rand(_ROWS) + 0.5, frequency, presence)
    t.kernels.penalise(edited := t.put(logits), PenaltyCounts(*map(t.put, penalties)))
    yield edited, sampling.penalise(logits, penalties)


def _sample(t: CheckTarget) -> Pairs:
    logits, settings = _logits(), _settings(top_k=[0, 0, 5, 300, 0, 40, 0])
    tokens = t.kernels.sample(t.put(logits), DrawSettings(*map(t.put, settings)))
    yield tokens, sampling.sample(logits, settings)


def _sample_candidates(t: CheckTarget) -> Pairs:
    logits, settings = _logits(), _settings(top_k=[0, 20, 5, 20, 7, 20, 13])
    values, ids = sampling.top_k(logits, 20)
    best = Candidates(t.put(values.float().contiguous()), t.put(ids.contiguous()))
    tokens = t.kernels.sample_candidates(best, DrawSettings(*map(t.put, settings)))
    yield tokens, sampling.sample(logits, settings)


def _copies(t: CheckTarget) -> Pairs:
    sent = [torch.arange(_ROWS, dtype=torch.int32), _logits()]
    there = t.kernels.upload([tensor.clone().numpy() for tensor in sent])
    yield from zip(map(torch.tensor, t.kernels.download(there)), sent, strict=True)
    t.kernels.copy_to_host(there[1], host := torch.zeros(_ROWS, _SIZE))
    yield torch.tensor(t.kernels.start_download(there[:1])()[0]), sent[0]
    yield host, sent[1]


def _quantised(scheme: Scheme, t: CheckTarget) -> Pairs:
    """`embed`, `linear` and `head_topk`, on one matrix of a scheme."""
    size, depth = 77, 3 * scheme.block
    matrix = random_quantised(scheme, size, depth)
    weight = t.kernels.pack(matrix)
    # Triton rounds the weights to the type of the activations.
    plain = decoder.dequantise(matrix).to(t.kernels.activation_dtype(t.dtype))
    ids = torch.randint(size, (_ROWS,), dtype=torch.int32)
    t.kernels.embed(t.put(ids), weight, out := t.blank(_ROWS, depth))
    yield out, plain[ids]
    for rows in (513, 67, 1):  # A GPU has one kernel for prompts, and several tiles for decode.
        x, out = t.activations(rows, depth), t.blank(rows, size)
        t.kernels.linear(t.put(x), weight, out)
        yield out, (logits := decoder.linear(x, plain))
    # Near ties may fall either way, so an id is judged by the logit that it points to.
    best, summary = t.kernels.head_topk(t.put(x), weight, size, 4, None)
    yield best.values, logits.topk(4).values
    yield best.values, logits.gather(1, best.ids.cpu())
    yield summary.logsumexp, logits.logsumexp(1)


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


def _attention_limit(t: CheckTarget) -> float:
    """Triton also rounds the softmax weights, and a key near a tie may be rounded either way."""
    return _one_rounding(t) + _roundoff(t.dtype)


def _quantised_limit(t: CheckTarget) -> float:
    """The CPU kernels round each row of activations to 16-bit integers."""
    return max(_INT16_ERROR, _product_limit(t))


CHECKS = (
    Check("embed", _embed, _exact),
    Check("linear", _linear, _product_limit),
    Check("rms_norm", _rms_norm, _one_rounding),
    Check("scale", _scale, _one_rounding),
    Check("rope_and_cache", _rope_and_cache, _one_rounding),
    Check("attention", _attention, _attention_limit),
    Check("silu_gate", _silu_gate, _one_rounding),
    Check("route", _route, _fp32),
    Check("permute", _permute, _exact),
    Check("grouped_linear", _grouped_linear, _one_rounding),
    Check("combine", _combine, _one_rounding),
    Check("capture", _capture, _one_rounding),
    Check("head_topk", _head_topk, _fp32),
    Check("summarise", _summarise, _fp32),
    Check("top_k", _top_k, _exact),
    Check("mask", _mask, _exact),
    Check("change", _change, _fp32),
    Check("penalise", _penalise, _fp32),
    Check("sample", _sample, _exact),
    Check("sample_candidates", _sample_candidates, _exact),
    Check("copies", _copies, _exact),
    *(
        Check(f"{name} weights", partial(_quantised, s), _quantised_limit)
        for name, s in SCHEMES.items()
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
    actual, expected = actual.double(), expected.double()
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
