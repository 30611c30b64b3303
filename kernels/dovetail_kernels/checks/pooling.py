"""Checks of the operations that encoders and embedders use."""

import torch

from dovetail_kernels.checks.target import CONTEXT, EPS, ROWS, TOKENS, WIDTH, CheckTarget, Pairs
from dovetail_kernels.interface import Heads, Norm, PagedBatch, Rotary
from dovetail_kernels.reference import decoder, encoder

_HEADS = Heads(query=2, kv=2, dim=32)


def layer_norm(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH) + 1
    add = t.activations(ROWS, WIDTH)
    weight, bias = torch.randn(2, WIDTH)
    t.kernels.layer_norm(out := t.put(x), Norm(t.put(weight), EPS), t.put(bias), t.put(add))
    yield out, encoder.layer_norm(x, Norm(weight, EPS), bias, add)


def gelu(t: CheckTarget) -> Pairs:
    x = t.activations(ROWS, WIDTH) * 4
    t.kernels.gelu(out := t.put(x))
    yield out, encoder.gelu(x)


def attention(t: CheckTarget) -> Pairs:
    lengths = [CONTEXT, 1, TOKENS]
    pages = -(-CONTEXT // t.kernels.page_size)
    qkv = t.activations(sum(lengths), _HEADS.fused_width)
    cache = t.kernels.new_cache(3 * pages, _HEADS, t.dtype)
    table = t.put(torch.randperm(3 * pages, dtype=torch.int32))
    chunks = [(index * pages, range(length)) for index, length in enumerate(lengths)]
    batch = PagedBatch.of(t.kernels, cache, table, chunks, causal=False)
    t.kernels.rope_and_cache(rows := t.put(qkv), Rotary(None), batch, cache)
    t.kernels.attention(rows, batch, cache, None, out := t.blank(len(qkv), 2 * _HEADS.dim))
    for own, result in zip(qkv.split(lengths), out.split(lengths), strict=True):
        queries, keys, values = decoder.rope(own, _HEADS, Rotary(None))
        yield result, encoder.attention(queries, keys.to(t.dtype), values.to(t.dtype))


def pool(t: CheckTarget) -> Pairs:
    x = t.activations(CONTEXT, WIDTH)
    spans = torch.tensor([[0, TOKENS], [CONTEXT - 1, 1]]).int()
    t.kernels.pool(t.put(x), t.put(spans), out := t.blank(2, WIDTH))
    yield out, encoder.pool(x, spans)
