"""Checks of paged attention."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dovetail_kernels.checks.target import (
    CONTEXT,
    EPS,
    TOKENS,
    CheckTarget,
    Pairs,
)
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary, plan_batch
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference import attention as reference

_HEADS = Heads(query=4, kv=2, dim=64)
_ENCODER_HEADS = Heads(query=2, kv=2, dim=32)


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
    pages = torch.randperm(-(-tokens // t.kernels.attention.page_size), dtype=torch.int32)
    cache = t.kernels.attention.new_cache(len(pages), _HEADS, t.dtype)
    for start, end in [(0, tokens - 1), (tokens - 1, tokens)]:
        rows = t.put(qkv[start:end])
        batch = plan_batch(
            t.kernels.attention, cache, t.put(pages), [(0, range(start, end))], window
        )
        t.kernels.attention.rope_and_cache(rows, on_device, batch, cache)
        yield rows, batch, cache, reference.rope(qkv[:end], _HEADS, rotary)


def rope_and_cache(t: CheckTarget) -> Pairs:
    """Checks the queries. Each back end lays out its own pages, so `causal` checks those."""
    for rows, _, _, (queries, _, _) in _cached_steps(t, TOKENS):
        yield rows[:, : _HEADS.query * _HEADS.dim], queries[-len(rows) :].flatten(1)


def causal(t: CheckTarget) -> Pairs:
    sunk = torch.randn(_HEADS.query) + 2
    for tokens, window, scale, sinks in [(CONTEXT, None, None, sunk), (TOKENS, 20, 0.2, None)]:
        for rows, batch, cache, (queries, keys, values) in _cached_steps(t, tokens, window):
            stored = queries.to(rows.dtype), keys.to(t.dtype), values.to(t.dtype)
            out = t.blank(len(rows), _HEADS.query * _HEADS.dim)
            t.kernels.attention.attend(
                rows, batch, cache, window, out, scale, None if sinks is None else t.put(sinks)
            )
            yield out, reference.causal(*stored, window, scale, sinks)[-len(rows) :]


def bidirectional(t: CheckTarget) -> Pairs:
    lengths = [CONTEXT, 1, TOKENS]
    pages = -(-CONTEXT // t.kernels.attention.page_size)
    qkv = t.activations(sum(lengths), _ENCODER_HEADS.fused_width)
    cache = t.kernels.attention.new_cache(3 * pages, _ENCODER_HEADS, t.dtype)
    table = t.put(torch.randperm(3 * pages, dtype=torch.int32))
    chunks = [(index * pages, range(length)) for index, length in enumerate(lengths)]
    batch = plan_batch(t.kernels.attention, cache, table, chunks, causal=False)
    t.kernels.attention.rope_and_cache(rows := t.put(qkv), Rotary(None), batch, cache)
    t.kernels.attention.attend(
        rows, batch, cache, None, out := t.blank(len(qkv), 2 * _ENCODER_HEADS.dim)
    )
    for own, result in zip(qkv.split(lengths), out.split(lengths), strict=True):
        queries, keys, values = reference.rope(own, _ENCODER_HEADS, Rotary(None))
        yield result, reference.bidirectional(queries, keys.to(t.dtype), values.to(t.dtype))
