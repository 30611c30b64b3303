"""The layout of KV pages, and the kernel that rotates and fills them.

A page holds `PANEL` tokens. For each head, its keys are one panel with a column per token, and its
values are panels with a row per token: the two shapes that attention multiplies by.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.cpu.attention import fp8
from dovetail_kernels.cpu.linear.matmul import typed
from dovetail_kernels.cpu.linear.panels import PANEL, count_panels, panel_row, write_column
from dovetail_kernels.cpu.rowwise.decoder import normalise
from dovetail_kernels.cpu.runtime.memory import Arena
from dovetail_kernels.cpu.runtime.native import Pointer, entry_point, inline, present, stack
from dovetail_kernels.cpu.runtime.program import Absent, Launch, row_grain
from dovetail_kernels.cpu.runtime.simd import WIDTH, load, store
from dovetail_kernels.interface.attention import MAX_HEAD_DIM, Heads, PagedBatch, Rotary
from dovetail_kernels.kv_pages import CODE_DTYPE, SCALE_DTYPE, KVPages

PAGE = PANEL


@dataclass(frozen=True)
class PanelCache(KVPages):
    tile: str
    """As in `PanelWeight`."""


def new_cache(arena: Arena, pages: int, heads: Heads, dtype: torch.dtype, tile: str) -> PanelCache:
    keys = arena.zeros((pages, heads.kv, heads.dim, PAGE), dtype, staggered=True)
    values = arena.zeros(
        (pages, heads.kv, count_panels(heads.dim), PAGE, PANEL), dtype, staggered=True
    )
    return PanelCache(heads, keys, values, tile)


def new_fp8_cache(arena: Arena, pages: int, heads: Heads) -> PanelCache:
    codes = new_cache(arena, pages, heads, CODE_DTYPE, tile="")
    scales = arena.zeros((pages, heads.kv, PAGE, 2), SCALE_DTYPE, staggered=True)
    return replace(codes, scales=scales, scale_pitch=PAGE)


class _RopeArgs(NamedTuple):
    qkv: Pointer
    table: Pointer
    query_norm: Pointer
    key_norm: Pointer
    value_norm: Pointer
    key_scales: Pointer
    value_scales: Pointer
    positions: Pointer
    rope_positions: Pointer
    first_page: Pointer
    pages: Pointer
    keys: Pointer
    values: Pointer
    scales: Pointer
    scale_pitch: int
    rows: int
    row_block: int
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
        cos = load(angles + i, left, 0.0)
        sin = load(angles + (half + i), left, 0.0)
        low = load(head + i, left, 0.0)
        high = load(head + (half + i), left, 0.0)
        store(head + i, left, low * cos - high * sin)
        store(head + (half + i), left, high * cos + low * sin)


@inline
def _turn_head(a: _RopeArgs, row: int, index: int, norm: Pointer) -> None:
    head = a.qkv + (row * (a.query_heads + 2 * a.kv_heads) + index) * a.dim
    if present(norm):
        normalise(head, norm, a.eps, a.dim, head)
    if present(a.table):
        _rotate(head, a.table + a.rope_positions[row] * a.rotary_dim, a.rotary_dim // 2)


@inline
def _cache_head(a: _RopeArgs, row: int, h: int) -> None:
    key = a.qkv + (row * (a.query_heads + 2 * a.kv_heads) + a.query_heads + h) * a.dim
    value = key + a.kv_heads * a.dim
    position = a.positions[row]
    if present(a.value_norm):
        normalise(value, a.value_norm, a.eps, a.dim, value)
    here = a.pages[a.first_page[row] + position // PAGE] * a.kv_heads + h
    slot = position % PAGE
    if fp8.is_fp8(a.keys):
        scales = a.scales + 2 * (here * a.scale_pitch + slot)
        key_codes = stack(MAX_HEAD_DIM, np.float32)
        value_codes = stack(MAX_HEAD_DIM, np.float32)
        fp8.quantise(key, a.dim, a.key_scales, h, scales, key_codes)
        fp8.quantise(value, a.dim, a.value_scales, h, scales + 1, value_codes)
        key = key_codes
        value = value_codes
    keys = a.keys + here * a.dim * PAGE
    for d in range(a.dim):
        write_column(panel_row(keys, d), slot, key[d])
    values = a.values + here * ((a.dim + PANEL - 1) // PANEL) * PAGE * PANEL
    for first in range(0, a.dim, PANEL):
        target = panel_row(values + first * PAGE, slot)
        for d in range(min(PANEL, a.dim - first)):
            write_column(target, d, value[first + d])


@entry_point
def _rope_and_cache(arguments: Pointer, task: int) -> None:
    """Adjacent rows write to the same lines of a key panel, so a task takes them, for one head."""
    a = arguments[0]
    block, head = divmod(task, a.kv_heads)
    group = a.query_heads // a.kv_heads
    for row in range(block * a.row_block, min((block + 1) * a.row_block, a.rows)):
        for query in range(head * group, (head + 1) * group):
            _turn_head(a, row, query, a.query_norm)
        if not a.queries_only:
            _turn_head(a, row, a.query_heads + head, a.key_norm)
            _cache_head(a, row, head)


def rope_and_cache(qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: PanelCache) -> Launch:
    row_block = min(max(len(qkv) // 8, 8), 2 * PAGE)
    arguments = _RopeArgs(
        qkv=qkv,
        table=Absent() if rotary.table is None else rotary.table,
        query_norm=rotary.query_norm.weight if rotary.query_norm else Absent(),
        key_norm=rotary.key_norm.weight if rotary.key_norm else Absent(),
        value_norm=rotary.value_norm.weight if rotary.value_norm else Absent(),
        key_scales=Absent() if rotary.key_scales is None else rotary.key_scales,
        value_scales=Absent() if rotary.value_scales is None else rotary.value_scales,
        positions=batch.positions,
        rope_positions=batch.positions if batch.rope_positions is None else batch.rope_positions,
        first_page=batch.first_page,
        pages=batch.pages,
        keys=typed(cache.keys, None, cache.tile),
        values=typed(cache.values, None, cache.tile),
        scales=Absent(SCALE_DTYPE) if cache.scales is None else cache.scales,
        scale_pitch=cache.scale_pitch,
        rows=len(qkv),
        row_block=row_block,
        query_heads=cache.heads.query,
        kv_heads=cache.heads.kv,
        dim=cache.heads.dim,
        rotary_dim=rotary.dim,
        queries_only=int(rotary.queries_only),
        eps=rotary.query_norm.eps if rotary.query_norm else 0.0,
    )
    tasks = -(-len(qkv) // row_block) * cache.heads.kv
    # A key's values each go to a line of their own, so they count for more than a plain pass's.
    grain = row_grain(8 * min(len(qkv), row_block) * cache.heads.dim)
    return Launch(_rope_and_cache, tasks, arguments, grain)
