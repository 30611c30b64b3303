"""Checks of the operations that a model's layers use."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dovetail_kernels.checks.target import (
    CONTEXT,
    EPS,
    ROWS,
    SIZE,
    TOKENS,
    WIDTH,
    CheckTarget,
    Pairs,
)
from dovetail_kernels.interface import (
    GELU_TANH,
    Gating,
    Heads,
    KVCache,
    Norm,
    PagedBatch,
    Rotary,
    Routing,
)
from dovetail_kernels.lora import LoraPair, LoraShape
from dovetail_kernels.quantised import Scheme
from dovetail_kernels.random_weights import random_quantised
from dovetail_kernels.recurrent import INPUTS_KEPT, TAPS, DeltaShape, DeltaWeights, StateBatch
from dovetail_kernels.reference import decoder, experts, recurrent

_EXPERTS = 5
_TOP_K = 3
_HEADS = Heads(query=4, kv=2, dim=64)
_DELTA = DeltaShape(key_heads=2, value_heads=4, key_dim=20, value_dim=40)


def embed(t: CheckTarget) -> Pairs:
    table = t.matrix(SIZE, WIDTH)
    out = t.blank(ROWS, WIDTH)
    ids = torch.randint(SIZE, (ROWS,), dtype=torch.int32)
    t.kernels.embed(t.put(ids), t.kernels.pack(table), out)
    yield out, table[ids]


def linear(t: CheckTarget) -> Pairs:
    matrix = t.matrix(SIZE, WIDTH)
    for rows, bias in [(1, None), (TOKENS, torch.randn(SIZE).to(t.dtype))]:
        x = t.activations(rows, WIDTH)
        out = t.blank(rows, SIZE)
        t.kernels.linear(t.put(x), t.kernels.pack(matrix, bias), out)
        yield out, decoder.linear(x, matrix, bias)


def lora(t: CheckTarget) -> Pairs:
    """Two adapters of several ranks, one of which takes a used slot, and rows with neither."""
    shape = LoraShape(slots=3, max_rank=40, in_features=WIDTH, widths=(WIDTH, 9, 33))
    stack = t.kernels.new_lora(shape, t.dtype)
    adapters = {}
    for slot, ranks in [(0, (40, 40, 40)), (0, (3, 0, 37)), (2, (0, 16, 1))]:
        adapters[slot] = [
            LoraPair(t.matrix(rank, WIDTH), t.matrix(width, rank), 0.5 + rank / 80)
            if rank
            else None
            for rank, width in zip(ranks, shape.widths, strict=True)
        ]
        t.kernels.fill_lora(stack, slot, adapters[slot])
    slots = torch.tensor([0, 2, -1, 0, 1] * 4 + [2] * (TOKENS - 20), dtype=torch.int32)
    x = t.activations(TOKENS, WIDTH)
    wide = t.activations(TOKENS, sum(shape.widths) + 5)
    t.kernels.lora(t.put(x), stack, t.put(slots), (out := t.put(wide))[:, :-5])
    expected = wide.double()
    for slot, pairs in adapters.items():
        for pair, part in zip(pairs, expected[:, :-5].split(shape.widths, 1), strict=True):
            part[slots == slot] += decoder.lora(x[slots == slot], pair) if pair else 0
    yield out, expected


def rms_norm(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH)
    add = t.activations(ROWS, WIDTH)
    weight = torch.randn(WIDTH)
    for added, add_scale in [(None, 1.0), (t.put(add), 1.0), (t.put(add), 0.22)]:
        total = x if added is None else decoder.add_residual(x, add, add_scale)
        residual = t.put(x)
        out = t.blank(ROWS, WIDTH)
        t.kernels.rms_norm(residual, Norm(t.put(weight), EPS), out, added, add_scale)
        yield residual, total
        yield out, decoder.rms_norm(residual.cpu(), Norm(weight, EPS))


def scale(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH)
    t.kernels.scale(scaled := t.put(x), 11.3)
    yield scaled, decoder.scale(x, 11.3)
    t.kernels.scale(scaled := t.put(x), 0.7, t.put(add := t.activations(ROWS, WIDTH)))
    yield scaled, decoder.scale(x, 0.7, add)


def softcap(t: CheckTarget) -> Pairs:
    logits = torch.randn(ROWS, SIZE + 5) * 4
    t.kernels.softcap(capped := t.put(logits)[:, :SIZE], 3.0)
    yield capped, decoder.softcap(logits[:, :SIZE], 3.0)


def glu(t: CheckTarget) -> Pairs:
    gate_up = t.activations(ROWS, 2 * WIDTH)
    out = t.blank(ROWS, WIDTH)
    t.kernels.glu(t.put(gate_up), out)
    yield out, decoder.glu(gate_up)
    for gating in (GELU_TANH, Gating(slope=1.702, limit=0.8, offset=1.0)):
        gates = t.put(gate_up[:, :WIDTH].contiguous())
        ups = t.put(gate_up)[:, WIDTH:]
        t.kernels.glu(gates, out := t.blank(ROWS, WIDTH), gating, ups)
        yield out, decoder.glu(gate_up, gating)


def sigmoid_gate(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH)
    add = t.activations(ROWS, WIDTH)
    for gates, added in [(t.activations(ROWS, WIDTH), None), (torch.randn(ROWS, 1), add)]:
        out = t.blank(ROWS, WIDTH)
        t.kernels.sigmoid_gate(t.put(x), t.put(gates), out, None if added is None else t.put(add))
        yield out, decoder.sigmoid_gate(x, gates, added)


def _state_steps(t: CheckTarget) -> Iterator[tuple[slice, StateBatch]]:
    """A prompt, a step that takes three rows back, and a start from a snapshot, which is redone."""
    steps = [(0, 13, 0, 8, 0, 0), (10, 16, 8, 15, 0, 0), (6, 7, 6, 6, 1, 2), (6, 8, 6, 7, 2, 2)]
    for start, end, *places in steps:
        sequences = torch.tensor([[0, end - start, start, *places, 0]])
        snapshots = torch.tensor([1 if p == 6 and not start else -1 for p in range(start, end)])
        yield slice(start, end), StateBatch(t.put(sequences.int()), t.put(snapshots.int()))


def delta_net(t: CheckTarget) -> Pairs:
    heads = _DELTA.value_heads
    projected = t.activations(16, _DELTA.fused_width)
    taps = torch.randn(TAPS, _DELTA.channels)
    rates = -torch.rand(heads) / 2
    biases = torch.randn(heads)
    norm = torch.randn(_DELTA.value_dim)
    weights = DeltaWeights(taps, rates, biases, norm, 1e-3)
    on_device = DeltaWeights(t.put(taps), t.put(rates), t.put(biases), t.put(norm), 1e-3)
    expected = recurrent.delta_net(projected, _DELTA, weights)
    states = t.kernels.new_states(3, _DELTA)
    for rows, batch in _state_steps(t):
        scratch = t.put(torch.zeros(len(batch.snapshots), _DELTA.scratch_width))
        out = t.blank(len(scratch), _DELTA.out_width)
        t.kernels.delta_net(t.put(projected[rows]), on_device, batch, states, scratch, out)
        yield out, expected[rows]


def shift(t: CheckTarget) -> Pairs:
    x = t.activations(16, WIDTH)
    history = t.put(torch.full((3, INPUTS_KEPT, WIDTH), torch.nan))
    for rows, batch in _state_steps(t):
        t.kernels.shift(t.put(x[rows]), batch, history, out := t.blank(*x[rows].shape))
        yield out, recurrent.shift(x)[rows]


def _routed(t: CheckTarget, renormalise: bool = True) -> tuple[Routing, Tensor, Tensor]:
    """A routing, and the experts and weights that it should have."""
    logits = torch.randn(TOKENS, _EXPERTS) * 2
    logits[2] = logits[2].round()  # ties
    routing = Routing.empty(TOKENS, _TOP_K, _EXPERTS, t.kernels.device)
    positions = torch.arange(TOKENS, dtype=torch.int32)
    scales = torch.rand(_EXPERTS) + 0.5
    t.kernels.route(t.put(logits), t.put(positions), renormalise, routing, t.put(scales))
    chosen, weights = experts.route(logits, _TOP_K, renormalise)
    return routing, chosen, weights * scales[chosen]


def route(t: CheckTarget) -> Pairs:
    for renormalise in (True, False):
        routing, chosen, weights = _routed(t, renormalise)
        yield routing.experts.long(), chosen
        yield routing.weights, weights
        yield routing.places.flatten().long(), chosen.flatten().argsort(stable=True).argsort()


def permute(t: CheckTarget) -> Pairs:
    routing = _routed(t)[0]
    x = t.activations(TOKENS, WIDTH)
    t.kernels.permute(t.put(x), routing, out := t.blank(TOKENS * _TOP_K, WIDTH))
    yield out[routing.places], x[:, None].expand(-1, _TOP_K, -1)


def grouped_linear(t: CheckTarget) -> Pairs:
    routing, chosen, _ = _routed(t)
    x = t.activations(TOKENS, WIDTH)
    matrices = [t.matrix(CONTEXT, WIDTH) for _ in range(_EXPERTS)]
    t.kernels.permute(t.put(x), routing, copies := t.blank(TOKENS * _TOP_K, WIDTH))
    out = t.blank(len(copies), CONTEXT)
    biases = torch.randn(_EXPERTS, CONTEXT).to(t.dtype)
    t.kernels.grouped_linear(copies, t.kernels.pack_stack(matrices, biases), routing, out)
    yield out[routing.places], experts.project(x, matrices, chosen) + biases[chosen]


def combine(t: CheckTarget) -> Pairs:
    routing, _, weights = _routed(t)
    x = t.activations(TOKENS * _TOP_K, WIDTH)
    t.kernels.combine(t.put(x), routing, out := t.blank(TOKENS, WIDTH))
    yield out, experts.combine(x[routing.places.cpu()], weights)


def _cached_steps(
    t: CheckTarget, tokens: int, window: int | None = None
) -> Iterator[tuple[Tensor, PagedBatch, KVCache, tuple[Tensor, ...]]]:
    """Run `rope_and_cache` for a prefill and a decode step. Also yields the reference q, k, v."""
    qkv = t.activations(tokens, _HEADS.fused_width)
    angles = torch.rand(tokens, _HEADS.dim // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    weights = torch.rand(3, _HEADS.dim) + 0.5
    rotary = Rotary(table, *(Norm(weight, EPS) for weight in weights))
    on_device = Rotary(t.put(table), *(Norm(t.put(weight), EPS) for weight in weights))
    pages = torch.randperm(-(-tokens // t.kernels.page_size), dtype=torch.int32)
    cache = t.kernels.new_cache(len(pages), _HEADS, t.dtype)
    for start, end in [(0, tokens - 1), (tokens - 1, tokens)]:
        rows = t.put(qkv[start:end])
        batch = PagedBatch.of(t.kernels, cache, t.put(pages), [(0, range(start, end))], window)
        t.kernels.rope_and_cache(rows, on_device, batch, cache)
        yield rows, batch, cache, decoder.rope(qkv[:end], _HEADS, rotary)


def rope_and_cache(t: CheckTarget) -> Pairs:
    """Checks the queries. Each back end lays out its own pages, so `attention` checks those."""
    for rows, _, _, (queries, _, _) in _cached_steps(t, TOKENS):
        yield rows[:, : _HEADS.query * _HEADS.dim], queries[-len(rows) :].flatten(1)


def attention(t: CheckTarget) -> Pairs:
    sunk = torch.randn(_HEADS.query) + 2
    for tokens, window, scale, sinks in [(CONTEXT, None, None, sunk), (TOKENS, 20, 0.2, None)]:
        for rows, batch, cache, (queries, keys, values) in _cached_steps(t, tokens, window):
            stored = queries.to(rows.dtype), keys.to(t.dtype), values.to(t.dtype)
            out = t.blank(len(rows), _HEADS.query * _HEADS.dim)
            t.kernels.attention(
                rows, batch, cache, window, out, scale, None if sinks is None else t.put(sinks)
            )
            yield out, decoder.attention(*stored, window, scale, sinks)[-len(rows) :]


def capture(t: CheckTarget) -> Pairs:
    gate_up = t.put(t.activations(ROWS, 2 * WIDTH))
    out = t.blank(ROWS, WIDTH)
    replay = t.kernels.capture(lambda: t.kernels.glu(gate_up, out))
    gate_up.copy_(t.activations(ROWS, 2 * WIDTH))
    replay()
    yield out, decoder.glu(gate_up.cpu())


def quantised(scheme: Scheme, t: CheckTarget) -> Pairs:
    """`embed`, `linear` and `head_topk`, on one matrix of a scheme."""
    size = 77
    depth = 3 * scheme.block
    matrix = random_quantised(scheme, size, depth)
    weight = t.kernels.pack(matrix)
    # Triton rounds the weights to the type of the activations.
    plain = decoder.dequantise(matrix).to(t.kernels.activation_dtype(t.dtype))
    ids = torch.randint(size, (ROWS,), dtype=torch.int32)
    t.kernels.embed(t.put(ids), weight, out := t.blank(ROWS, depth))
    yield out, plain[ids]
    for rows in (513, 67, 1):  # A GPU has one kernel for prompts, and several tiles for decode.
        x = t.activations(rows, depth)
        out = t.blank(rows, size)
        t.kernels.linear(t.put(x), weight, out)
        yield out, (logits := decoder.linear(x, plain))
    # Near ties may fall either way, so an id is judged by the logit that it points to.
    best, summary = t.kernels.head_topk(t.put(x), weight, size, 4, None)
    yield best.values, logits.topk(4).values
    yield best.values, logits.gather(1, best.ids.cpu())
    yield summary.logsumexp, logits.logsumexp(1)


def fast_linear(t: CheckTarget) -> Pairs:
    matrix = t.matrix(SIZE, WIDTH)
    bias = torch.randn(SIZE).to(t.dtype)
    for rows in (1, TOKENS):
        x = t.activations(rows, WIDTH)
        out = t.blank(rows, SIZE)
        t.kernels.linear(t.put(x), t.kernels.pack(matrix, bias), out)
        yield out, decoder.linear(x.to(t.dtype) if t.dtype == torch.bfloat16 else x, matrix, bias)


def fast_quantised(scheme: Scheme, t: CheckTarget) -> Pairs:
    """The inputs are ones that rounding to int8 does not change."""
    matrix = random_quantised(scheme, 77, 3 * scheme.block)
    for rows in (1, TOKENS):
        x = decoder.round_to_int8(t.activations(rows, 3 * scheme.block))
        out = t.blank(rows, 77)
        t.kernels.linear(t.put(x), t.kernels.pack(matrix), out)
        yield out, decoder.linear(x, decoder.dequantise(matrix))
