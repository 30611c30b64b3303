"""The decoder, written once over the kernels' interface."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dovetail_engine.model.config import ModelConfig
from dovetail_engine.model.weights import TensorSource
from dovetail_kernels.interface import Kernels, KVCache, Norm, PagedBatch, Rotary, Weight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Weight
    rotary: Rotary
    window: int | None
    output: Weight
    mlp_norm: Norm
    gate_up: Weight
    down: Weight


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
        self, config: ModelConfig, source: TensorSource, kernels: Kernels, positions: int
    ) -> None:
        self.config, self.kernels = config, kernels
        table = config.rope.table(positions, config.heads.dim).to(kernels.device)
        self._layers = [self._load_layer(source, i, table) for i in range(len(config.layers))]
        self._final_norm = self._load_norm(source, "model.norm", config.hidden_size)

        shape = config.vocab_size, config.hidden_size
        embedding = head = source.take("model.embed_tokens.weight", *shape)
        if not config.tied_head or "lm_head.weight" in source:
            head = source.take("lm_head.weight", *shape)
        self._embedding = self.head = kernels.pack(embedding.to(config.dtype))
        if head is not embedding and not torch.equal(head, embedding):
            self.head = kernels.pack(head.to(config.dtype))

    def forward(
        self, tokens: Tensor, batch: PagedBatch, caches: list[KVCache], a: Activations
    ) -> None:
        """Fill the rows' pages, and leave their normalised final states in `a.hidden`."""
        k = self.kernels
        k.embed(tokens, self._embedding, a.residual)
        update = None
        for layer, cache in zip(self._layers, caches, strict=True):
            k.rms_norm(a.residual, layer.attention_norm, a.hidden, add=update)
            k.linear(a.hidden, layer.qkv, a.qkv)
            k.rope_and_cache(a.qkv, layer.rotary, batch, cache)
            k.attention(a.qkv, batch, cache, layer.window, a.attended)
            k.linear(a.attended, layer.output, a.hidden)
            k.rms_norm(a.residual, layer.mlp_norm, a.hidden, add=a.hidden)
            k.linear(a.hidden, layer.gate_up, a.gate_up)
            k.silu_gate(a.gate_up, a.gated)
            k.linear(a.gated, layer.down, a.hidden)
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

    def _load_norm(self, source: TensorSource, name: str, width: int) -> Norm:
        weight = source.take(f"{name}.weight", width)
        return Norm(weight.to(self.kernels.device, torch.float32, copy=True), self.config.norm_eps)

    def _load_layer(self, source: TensorSource, index: int, table: Tensor) -> Layer:
        c, heads, prefix = self.config, self.config.heads, f"model.layers.{index}"
        hidden, inner = c.hidden_size, c.intermediate_size
        queries, keys = heads.query * heads.dim, heads.kv * heads.dim

        def norm(name: str, width: int) -> Norm:
            return self._load_norm(source, f"{prefix}.{name}", width)

        def fused(block: str, depth: int, biased: bool, **widths: int) -> Weight:
            names = {f"{prefix}.{block}.{part}_proj": width for part, width in widths.items()}
            matrix = torch.cat([source.take(f"{n}.weight", w, depth) for n, w in names.items()])
            biases = [source.take(f"{n}.bias", w) for n, w in names.items() if biased]
            bias = torch.cat(biases).to(c.dtype) if biased else None
            return self.kernels.pack(matrix.to(c.dtype), bias)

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
