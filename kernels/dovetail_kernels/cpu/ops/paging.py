"""The layout of KV pages, and the kernel that rotates and fills them.

A page holds `PANEL` tokens. For each head, its keys are one panel with a column per token, and its
values are panels with a row per token: the two shapes that attention multiplies by.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_kernels.cpu.gemm.linear import typed
from dovetail_kernels.cpu.gemm.panels import PANEL, count_panels, panel_row, write_column
from dovetail_kernels.cpu.ops.rowwise import normalise
from dovetail_kernels.cpu.runtime.memory import Arena
from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, inline, present
from dovetail_kernels.cpu.runtime.simd import WIDTH, load, store
from dovetail_kernels.cpu.runtime.thread_pool import ROW_GRAIN, Absent, Launch
from dovetail_kernels.interface import Heads, KVCache, PagedBatch, Rotary

PAGE = PANEL


def new_cache(arena: Arena, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
    keys = arena.zeros((pages, heads.kv, heads.dim, PAGE), dtype, staggered=True)
    values = arena.zeros(
        (pages, heads.kv, count_panels(heads.dim), PAGE, PANEL), dtype, staggered=True
    )
    return KVCache(keys, values, heads)


class _RopeArgs(NamedTuple):
    qkv: Pointer
    table: Pointer
    query_norm: Pointer
    key_norm: Pointer
    value_norm: Pointer
    positions: Pointer
    first_page: Pointer
    pages: Pointer
    keys: Pointer
    values: Pointer
    query_heads: int
    kv_heads: int
    dim: int
    rotary_dim: int
    queries_only: int
    eps: float


@inline
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    for i in range(0, half, WIDTH):
        left = half - i
        cos, sin = load(angles + i, left, 0.0), load(angles + (half + i), left, 0.0)
        low, high = load(head + i, left, 0.0), load(head + (half + i), left, 0.0)
        store(head + i, left, low * cos - high * sin)
        store(head + (half + i), left, high * cos + low * sin)


@entry_point
def _rope_and_cache(arguments: Pointer, row: int) -> None:
    a = arguments[0]
    position = a.positions[row]
    turned = a.query_heads + a.kv_heads
    qkv = a.qkv + row * (turned + a.kv_heads) * a.dim
    for h in range(a.query_heads if a.queries_only else turned):
        head = qkv + h * a.dim
        norm = a.query_norm if h < a.query_heads else a.key_norm
        if present(norm):
            normalise(head, norm, a.eps, a.dim, head)
        if present(a.table):
            _rotate(head, a.table + position * a.rotary_dim, a.rotary_dim // 2)
    if a.queries_only:
        return

    page, slot = a.pages[a.first_page[row] + position // PAGE], position % PAGE
    panels = (a.dim + PANEL - 1) // PANEL
    for h in range(a.kv_heads):
        key, value = qkv + (a.query_heads + h) * a.dim, qkv + (turned + h) * a.dim
        if present(a.value_norm):
            normalise(value, a.value_norm, a.eps, a.dim, value)
        keys = a.keys + (page * a.kv_heads + h) * a.dim * PAGE
        values = a.values + (page * a.kv_heads + h) * panels * PAGE * PANEL
        for d in range(a.dim):
            write_column(panel_row(keys, d), slot, key[d])
            write_column(panel_row(values + d // PANEL * PAGE * PANEL, slot), d % PANEL, value[d])


def rope_and_cache(qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache) -> Launch:
    arguments = _RopeArgs(
        qkv=qkv,
        table=Absent() if rotary.table is None else rotary.table,
        query_norm=rotary.query_norm.weight if rotary.query_norm else Absent(),
        key_norm=rotary.key_norm.weight if rotary.key_norm else Absent(),
        value_norm=rotary.value_norm.weight if rotary.value_norm else Absent(),
        positions=batch.positions,
        first_page=batch.first_page,
        pages=batch.pages,
        keys=typed(cache.keys, None, cache.tile),
        values=typed(cache.values, None, cache.tile),
        query_heads=cache.heads.query,
        kv_heads=cache.heads.kv,
        dim=cache.heads.dim,
        rotary_dim=rotary.dim,
        queries_only=int(rotary.queries_only),
        eps=rotary.query_norm.eps if rotary.query_norm else 0.0,
    )
    return Launch(_rope_and_cache, len(qkv), arguments, ROW_GRAIN)
