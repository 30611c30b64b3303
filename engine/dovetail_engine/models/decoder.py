"""The decoder, written once over the kernels' interface."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dovetail_engine.loader.safetensors import TensorSource
from dovetail_engine.models.config import ModelConfig
from dovetail_engine.models.layer_range import EMBEDDING, HEAD, LayerRange
from dovetail_kernels.interface import Kernels, KVCache, Norm, PagedBatch, Rotary, Weight
from dovetail_kernels.quantised import Quantised, Scheme

Projection = tuple[Weight, ...]
"""Matrices that share an input, side by side. They are one unless they are quantised unalike."""


def _scheme(matrix: Tensor | Quantised) -> Scheme | None:
    return matrix.scheme if isinstance(matrix, Quantised) else None


def _same(a: object, b: object) -> bool:
    if isinstance(a, Quantised) and isinstance(b, Quantised):
        return a.scheme == b.scheme and all(map(_same, a.tensors, b.tensors))
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b))


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    rotary: Rotary
    window: int | None
    output: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class Activations:
    """The buffers that every layer works in, each `[rows, width]`."""

    residual: Tensor
    hidden: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor

    def first(self, rows: int) -> Self:
        return type(self)(*(buffer[:rows] for buffer in vars(self).values()))


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        share: LayerRange,
        source: TensorSource,
        kernels: Kernels,
        positions: int,
    ) -> None:
        self.config, self.share, self.kernels = config, share, kernels
        table = config.rope.table(positions, config.heads.dim).to(kernels.device)
        self._layers = [self._load_layer(source, index, table) for index in share.layers]

        shape = config.vocab_size, config.hidden_size
        embedding = source.take_matrix(EMBEDDING, *shape) if share.first else None
        self._embedding = None if embedding is None else self._pack([embedding])
        self.head: Weight | None = None
        # Before the last stage, the closing norm is run only for its addition to the residual.
        self._final_norm = self._layers[-1].mlp_norm
        if share.last:
            self._final_norm = self._load_norm(source, "model.norm", config.hidden_size)
            name = EMBEDDING if config.tied_head and HEAD not in source else HEAD
            tied = share.first and name == EMBEDDING
            head = embedding if tied else source.take_matrix(name, *shape)
            self.head = self._embedding if _same(head, embedding) else self._pack([head])

    def forward(
        self, tokens: Tensor, batch: PagedBatch, caches: list[KVCache], a: Activations
    ) -> None:
        """Fill the rows' pages, and leave their normalised final states in `a.hidden`.

        Between stages, the rows leave and arrive in `a.residual`.
        """
        k = self.kernels
        if self._embedding:
            k.embed(tokens, self._embedding, a.residual)
        update = None
        for layer, cache in zip(self._layers, caches, strict=True):
            k.rms_norm(a.residual, layer.attention_norm, a.hidden, add=update)
            self._project(a.hidden, layer.qkv, a.qkv)
            k.rope_and_cache(a.qkv, layer.rotary, batch, cache)
            k.attention(a.qkv, batch, cache, layer.window, a.attended)
            self._project(a.attended, layer.output, a.hidden)
            k.rms_norm(a.residual, layer.mlp_norm, a.hidden, add=a.hidden)
            self._project(a.hidden, layer.gate_up, a.gate_up)
            k.silu_gate(a.gate_up, a.gated)
            self._project(a.gated, layer.down, a.hidden)
            update = a.hidden
        k.rms_norm(a.residual, self._final_norm, a.hidden, add=update)

    def new_activations(self, rows: int) -> Activations:
        c, heads = self.config, self.config.heads
        widths = [c.hidden_size, c.hidden_size, heads.fused_width, heads.query * heads.dim]
        widths += [2 * c.intermediate_size, c.intermediate_size]
        dtype, device = self.kernels.activation_dtype(c.dtype), self.kernels.device
        return Activations(*(torch.zeros(rows, n, dtype=dtype, device=device) for n in widths))

    def new_caches(self, pages: int) -> list[KVCache]:
        c = self.config
        return [self.kernels.new_cache(pages, c.heads, c.dtype) for _ in self._layers]

    def _project(self, x: Tensor, projection: Projection, out: Tensor) -> None:
        parts = out.split([weight.out_features for weight in projection], dim=1)
        for weight, part in zip(projection, parts, strict=True):
            self.kernels.linear(x, weight, part)

    def _pack(self, matrices: list[Any], bias: Tensor | None = None) -> Weight:
        stack: Any = Quantised.stack if _scheme(matrices[0]) else torch.cat
        matrix = stack(matrices) if len(matrices) > 1 else matrices[0]
        return self.kernels.pack(matrix if _scheme(matrix) else matrix.to(self.config.dtype), bias)

    def _load_norm(self, source: TensorSource, name: str, width: int) -> Norm:
        weight = source.take(f"{name}.weight", width)
        return Norm(weight.to(self.kernels.device, torch.float32, copy=True), self.config.norm_eps)

    def _load_layer(self, source: TensorSource, index: int, table: Tensor) -> Layer:
        c, heads, prefix = self.config, self.config.heads, f"model.layers.{index}"
        hidden, inner = c.hidden_size, c.intermediate_size
        queries, keys = heads.query * heads.dim, heads.kv * heads.dim

        def norm(name: str, width: int) -> Norm:
            return self._load_norm(source, f"{prefix}.{name}", width)

        def fused(block: str, depth: int, biased: bool, **widths: int) -> Projection:
            names = {f"{prefix}.{block}.{part}_proj": width for part, width in widths.items()}
            matrices = {n: source.take_matrix(f"{n}.weight", w, depth) for n, w in names.items()}
            weights = []
            for _, alike in itertools.groupby(names, lambda name: _scheme(matrices[name])):
                run = list(alike)
                biases = [source.take(f"{name}.bias", names[name]) for name in run if biased]
                bias = torch.cat(biases).to(c.dtype) if biased else None
                weights.append(self._pack([matrices[name] for name in run], bias))
            return tuple(weights)

        head_norms = [norm(f"self_attn.{x}_norm", heads.dim) for x in "qk" if c.qk_norm]
        return Layer(
            attention_norm=norm("input_layernorm", hidden),
            qkv=fused("self_attn", hidden, c.qkv_bias, q=queries, k=keys, v=keys),
            rotary=Rotary(table if c.layers[index].rope else None, *head_norms),
            window=c.layers[index].window,
            output=fused("self_attn", queries, c.output_bias, o=hidden),
            mlp_norm=norm("post_attention_layernorm", hidden),
            gate_up=fused("mlp", hidden, c.mlp_bias, gate=inner, up=inner),
            down=fused("mlp", inner, c.mlp_bias, down=hidden),
        )
