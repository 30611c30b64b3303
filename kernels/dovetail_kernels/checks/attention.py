"""Checks of paged attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.checks.target import CONTEXT, EPS, TOKENS, CheckTarget, Pairs
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary, plan_batch
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.reference import attention as reference

_HEADS = Heads(query=4, kv=2, dim=64)
_ENCODER_HEADS = Heads(query=2, kv=2, dim=32)


class _CachedStep(NamedTuple):
    """A step after `rope_and_cache`, and the reference's results for its sequence so far."""

    rows: Tensor
    batch: PagedBatch
    cache: KVCache
    queries: Tensor
    keys: Tensor
    values: Tensor


def _rotary(target: CheckTarget, tokens: int, scaled: bool) -> Rotary:
    """With `scaled`, it has a checkpoint's FP8 scales, and some keys and values saturate."""
    angles = torch.rand(tokens, _HEADS.dim // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = [Norm(weight, EPS) for weight in torch.rand(3, _HEADS.dim) + 0.5]
    rotary = Rotary(table, *norms)
    if target.has_fp8_cache:
        # A last bit could tip a key or a value to the next code, so they get only exact operations.
        quarter_turns = (4 * angles).floor() * (torch.pi / 2)
        table = torch.cat([quarter_turns.cos(), quarter_turns.sin()], dim=1).round()
        rotary = Rotary(table, query_norm=norms[0])
    if not scaled:
        return rotary
    key_scales = torch.tensor([0.004, 0.3])
    return replace(rotary, key_scales=key_scales, value_scales=key_scales.flip(0))


def _on_device(target: CheckTarget, rotary: Rotary) -> Rotary:
    parts = vars(rotary).items()
    tensors = {name: target.put(x) for name, x in parts if isinstance(x, Tensor)}
    norms = {name: Norm(target.put(x.weight), x.eps) for name, x in parts if isinstance(x, Norm)}
    moved: dict[str, Any] = tensors | norms
    return replace(rotary, **moved)


def _cached_steps(
    target: CheckTarget,
    tokens: int,
    window: int | None = None,
    scaled: bool = False,
    rope_positions: Tensor | None = None,
) -> Iterator[_CachedStep]:
    """A prefill, and then a decode step."""
    attention = target.kernels.attention
    qkv = target.activations(tokens, _HEADS.fused_width)
    rotary = _rotary(target, tokens, scaled)
    on_device = _on_device(target, rotary)
    if rope_positions is not None and rotary.table is not None:
        rotary = replace(rotary, table=rotary.table[rope_positions])
    pages = target.put(torch.randperm(-(-tokens // attention.page_size), dtype=torch.int32))
    cache = attention.new_cache(len(pages), _HEADS, target.dtype)
    for start, end in [(0, tokens - 1), (tokens - 1, tokens)]:
        rows = target.put(qkv[start:end])
        batch = plan_batch(attention, cache, pages, [(0, range(start, end))], window)
        if rope_positions is not None:
            batch = replace(batch, rope_positions=target.put(rope_positions[start:end]))
        attention.rope_and_cache(rows, on_device, batch, cache)
        queries, keys, values = reference.rope(qkv[:end], _HEADS, rotary)
        keys = target.as_cached(keys, rotary.key_scales)
        values = target.as_cached(values, rotary.value_scales)
        yield _CachedStep(rows, batch, cache, queries, keys, values)


def rope_and_cache(target: CheckTarget) -> Pairs:
    """Checks the queries. Each back end lays out its own pages, so `causal` checks those."""
    for rope_positions in (None, torch.randperm(TOKENS, dtype=torch.int32)):
        for step in _cached_steps(target, TOKENS, rope_positions=rope_positions):
            queries = step.rows[:, : _HEADS.query * _HEADS.dim]
            yield queries, step.queries[-len(queries) :].flatten(1)


def causal(target: CheckTarget) -> Pairs:
    yield from _causal(target, CONTEXT, sinks=torch.randn(_HEADS.query) + 2)
    yield from _causal(target, TOKENS, window=20, scale=0.2, scaled=True)


def _causal(
    target: CheckTarget,
    tokens: int,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    scaled: bool = False,
) -> Pairs:
    on_device = None if sinks is None else target.put(sinks)
    for step in _cached_steps(target, tokens, window, scaled):
        out = target.blank(len(step.rows), _HEADS.query * _HEADS.dim)
        target.kernels.attention.attend(
            step.rows, step.batch, step.cache, window, out, scale, on_device
        )
        expected = reference.causal(
            queries=target.as_kept(step.queries),
            keys=step.keys,
            values=step.values,
            window=window,
            scale=scale,
            sinks=sinks,
            rounded=target.rounds_attention,
        )
        yield out, expected[-len(out) :]


def two_way_runs(target: CheckTarget) -> Pairs:
    """Among causal rows, a run that is longer than the window sees itself to its end."""
    window = 12
    step = next(_cached_steps(target, TOKENS, window))
    horizons = torch.arange(len(step.rows), dtype=torch.int32)
    horizons[5:30] = 29
    batch = replace(step.batch, last_positions=target.put(horizons))
    out = target.blank(len(step.rows), _HEADS.query * _HEADS.dim)
    target.kernels.attention.attend(step.rows, batch, step.cache, window, out)
    expected = reference.causal(
        queries=target.as_kept(step.queries),
        keys=step.keys,
        values=step.values,
        window=window,
        rounded=target.rounds_attention,
        horizons=horizons,
    )
    yield out, expected


def bidirectional(target: CheckTarget) -> Pairs:
    attention = target.kernels.attention
    lengths = [CONTEXT, 1, TOKENS]
    pages = -(-CONTEXT // attention.page_size)
    qkv = target.activations(sum(lengths), _ENCODER_HEADS.fused_width)
    cache = attention.new_cache(3 * pages, _ENCODER_HEADS, target.dtype)
    table = target.put(torch.randperm(3 * pages, dtype=torch.int32))
    chunks = [(index * pages, range(length)) for index, length in enumerate(lengths)]
    batch = plan_batch(attention, cache, table, chunks, causal=False)
    rows = target.put(qkv)
    out = target.blank(len(qkv), _ENCODER_HEADS.query * _ENCODER_HEADS.dim)
    attention.rope_and_cache(rows, Rotary(None), batch, cache)
    attention.attend(rows, batch, cache, None, out)
    for sequence, actual in zip(qkv.split(lengths), out.split(lengths), strict=True):
        queries, keys, values = reference.rope(sequence, _ENCODER_HEADS, Rotary(None))
        expected = reference.bidirectional(
            queries,
            target.as_cached(keys),
            target.as_cached(values),
            rounded=target.rounds_attention,
        )
        yield actual, expected
