"""Grouped-query attention over the paged KV cache."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_engine.cache.specs import FullAttentionSpec, LayerSpec, SharedSpec, SlidingWindowSpec
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN, RMSNorm
from dovetail_engine.layers.share import Share, deals_out, rows_of_heads
from dovetail_engine.layers.stored_rows import StoredRows
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface.attention import Heads, KVCache, PagedBatch, Rotary
from dovetail_kernels.interface.blocks import PendingNorm
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.interface.runtime import Bounds


class LayerCache(NamedTuple):
    """One layer's KV buffer, and where this step's sequences have their pages in it."""

    buffer: KVCache
    batch: PagedBatch


class Attention(Module):
    _rotary: Rotary

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        value_norm: bool = False,
        fused: bool = False,
        sinks: bool = False,
        rope: bool = True,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        """`qk_norm` normalises each query and key head. `value_norm` needs it, and has no weight.

        With `fused`, the projections are stored as one. `scale` replaces 1/√dim.
        """
        self._name = name
        self._value_norm = value_norm
        self._has_sinks = sinks
        self._eps = config.norm_eps
        self._heads = heads = config.heads
        """Those that it holds, which `split` makes fewer."""
        self._all_heads = heads
        self._own_queries: Tensor | None = None
        self._own_kv: Tensor | None = None
        self._bounds: Bounds | None = None
        self.rope = config.rope if rope else None
        self._window = window
        self._scale = scale
        self._fused = fused
        width = config.hidden_size
        self.qkv = Linear(width, self._projections(), bias=qkv_bias)
        self.output = Linear(heads.query * heads.dim, {f"{name}.o_proj": width}, bias=output_bias)
        self.query_norm = RMSNorm(f"{name}.q_norm", config, heads.dim) if qk_norm else None
        self.key_norm = RMSNorm(f"{name}.k_norm", config, heads.dim) if qk_norm else None

    def _projections(self) -> list[StoredRows]:
        """Where the queries, the keys and the values are stored."""
        heads = self._heads
        if self._fused:
            return [StoredRows(f"{self._name}.qkv_proj", heads.fused_width)]
        return [
            StoredRows(f"{self._name}.q_proj", heads.query * heads.dim),
            StoredRows(f"{self._name}.k_proj", heads.kv * heads.dim),
            StoredRows(f"{self._name}.v_proj", heads.kv * heads.dim),
        ]

    @property
    def head_dim(self) -> int:
        return self._heads.dim

    @property
    def cache_spec(self) -> LayerSpec:
        if self._window:
            return SlidingWindowSpec(self._heads, self._window)
        return FullAttentionSpec(self._heads)

    def can_split(self, size: int) -> bool:
        return deals_out(size, self._heads.query, self._heads.kv) and super().can_split(size)

    def split(self, share: Share) -> None:
        """A rank takes some query heads, and the KV heads that those read."""
        whole = self._heads
        queries = share.heads(whole.query)
        kv = share.heads(whole.kv)
        fused = torch.cat([queries, whole.query + kv, whole.query + whole.kv + kv])
        rows = rows_of_heads(fused, whole.dim)
        self.qkv.keep_outputs(rows[rows < self.qkv.out_features])  # It may have only queries.
        self.output.split(share)
        self._heads = Heads(len(queries), len(kv), whole.dim)
        self._own_queries = queries
        self._own_kv = kv
        self._bounds = share.even_bounds(len(queries) * whole.dim)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        table = loader.rope_table(self.rope, self._heads.dim) if self.rope else None
        query_norm = self.query_norm.norm if self.query_norm else None
        key_norm = self.key_norm.norm if self.key_norm else None
        value_norm = None
        if self._value_norm and query_norm:
            value_norm = Norm(torch.ones_like(query_norm.weight), self._eps)
        self._rotary = Rotary(
            table,
            query_norm,
            key_norm,
            value_norm,
            key_scales=loader.kv_scales(f"{self._name}.k_scale", self._all_heads.kv, self._own_kv),
            value_scales=loader.kv_scales(
                f"{self._name}.v_scale", self._all_heads.kv, self._own_kv
            ),
        )
        self._sinks = None
        if self._has_sinks:
            sinks = loader.vector(f"{self._name}.sinks", self._all_heads.query)
            self._sinks = loader.keep_some(sinks, self._own_queries)

    def forward(self, context: ForwardContext, x: PendingNorm, cache: LayerCache) -> Tensor:
        return self._project_out(context, self._attend(context, x, cache))

    def _project_out(self, context: ForwardContext, attended: Tensor) -> Tensor:
        return self.output.forward(context, context.gather(attended, self._bounds), HIDDEN)

    def cache_rows(self, context: ForwardContext, x: PendingNorm, cache: LayerCache) -> Tensor:
        """Write the rows' keys and values to their pages, and return the fused projection."""
        qkv = self.qkv.forward(context, x, "qkv")
        rotary = context.rotary(self._rotary)
        context.kernels.attention.rope_and_cache(qkv, rotary, cache.batch, cache.buffer)
        return qkv

    def _attend(self, context: ForwardContext, x: PendingNorm, cache: LayerCache) -> Tensor:
        kernels = context.kernels
        attended = context.buffer("attended", self._heads.query * self._heads.dim)
        qkv = self.cache_rows(context, x, cache)
        kernels.attention.attend(
            qkv, cache.batch, cache.buffer, self._window, attended, self._scale, self._sinks
        )
        return attended


class GatedAttention(Attention):
    """Each head's query is followed by a gate, whose sigmoid scales that head's output."""

    def __init__(self, name: str, config: ModelConfig, *, bias: bool) -> None:
        super().__init__(name, config, qkv_bias=bias, output_bias=bias, qk_norm=True)
        self.gate = Linear(config.hidden_size, [self._half_of_q_proj(1)], bias=bias)

    def _half_of_q_proj(self, half: int) -> StoredRows:
        rows = 2 * self._all_heads.query * self._heads.dim
        selected = torch.arange(rows).view(-1, 2, self._heads.dim)[:, half].flatten()
        return StoredRows(f"{self._name}.q_proj", rows, selected)

    def _projections(self) -> list[StoredRows]:
        _, keys, values = super()._projections()
        return [self._half_of_q_proj(0), keys, values]

    def split(self, share: Share) -> None:
        self.gate.keep_outputs(rows_of_heads(share.heads(self._all_heads.query), self._heads.dim))
        super().split(share)

    def load(self, loader: WeightLoader) -> None:
        stored = self._half_of_q_proj(0)
        with loader.sharing(stored.name, stored.rows, self.qkv.in_features, self.qkv.has_bias):
            super().load(loader)

    def forward(self, context: ForwardContext, x: PendingNorm, cache: LayerCache) -> Tensor:
        attended = self._attend(context, x, cache)
        gates = self.gate.forward(context, x.out, "gates")
        context.kernels.rowwise.sigmoid_gate(attended, gates, attended)
        return self._project_out(context, attended)


class KeysAsValuesAttention(Attention):
    """The values are the keys' projection, before its norm and its rotation."""

    def _projections(self) -> list[StoredRows]:
        queries, keys, _ = super()._projections()
        return [queries, keys, keys]

    def load(self, loader: WeightLoader) -> None:
        _, keys, _ = self.qkv.outputs
        with loader.sharing(keys.name, keys.rows, self.qkv.in_features, self.qkv.has_bias):
            super().load(loader)


class SharingAttention(Attention):
    """It has only queries, and reads the keys and values of the layer `source`."""

    def __init__(
        self, name: str, config: ModelConfig, source: int, *, window: int | None, scale: float
    ) -> None:
        super().__init__(name, config, qk_norm=True, window=window, scale=scale)
        self._source = source
        self.key_norm = None
        self.unused_prefixes = f"{name}.k_", f"{name}.v_"
        """Most checkpoints still hold the tensors that such a layer has no use for."""

    def _projections(self) -> list[StoredRows]:
        return super()._projections()[:1]

    @property
    def cache_spec(self) -> LayerSpec:
        return SharedSpec(self._source)

    def load(self, loader: WeightLoader) -> None:
        loader.source.discard(*self.unused_prefixes)
        super().load(loader)
        self._rotary = replace(self._rotary, queries_only=True)

    def cache_rows(self, context: ForwardContext, x: PendingNorm, cache: LayerCache) -> Tensor:
        qkv = context.buffer("qkv", self._heads.fused_width)
        self.qkv.write(context, x, qkv[:, : self.qkv.out_features])
        rotary = context.rotary(self._rotary)
        context.kernels.attention.rope_and_cache(qkv, rotary, cache.batch, cache.buffer)
        return qkv
