"""Gemma 4's block for a tower: four norms, a gated MLP, and products that may be clipped."""

from dataclasses import replace

import torch
from torch import Tensor

from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN, RMSNorm
from dovetail_engine.layers.share import rows_of_heads
from dovetail_engine.layers.stored_rows import StoredRows
from dovetail_engine.layers.vision.tower import TowerBlock, TowerConfig
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface.attention import Rotary
from dovetail_kernels.interface.rowwise import GELU_TANH, Norm


class ClippedLinear(Module):
    """With `clips`, its input and its output are clamped to bounds that are stored beside it."""

    def __init__(self, in_features: int, stored: StoredRows, clips: bool) -> None:
        self._name = stored.name
        self._clips = clips
        self.linear = Linear(
            in_features, [stored._replace(name=f"{stored.name}.linear")], bias=False
        )

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        if self._clips:
            self._input_bounds = self._bounds(loader, "input")
            self._output_bounds = self._bounds(loader, "output")

    def _bounds(self, loader: WeightLoader, side: str) -> tuple[float, float]:
        name = f"{self._name}.{side}"
        return loader.constant(f"{name}_min", shape=()), loader.constant(f"{name}_max", shape=())

    def write(self, context: ForwardContext, x: Tensor, out: Tensor) -> Tensor:
        if not self._clips:
            return self.linear.write(context, x, out)
        clipped = context.buffer("clipped", x.shape[1])
        context.kernels.rowwise.clamp(x, *self._input_bounds, clipped)
        self.linear.write(context, clipped, out)
        context.kernels.rowwise.clamp(out, *self._output_bounds, out)
        return out


class ClippedBlock(TowerBlock):
    """`x += norm(attention(norm(x)))`, then `x += norm(mlp(norm(x)))`.

    The checkpoint turns each half of a head by itself, and the kernels turn the halves together.
    So queries and keys have their middle quarters swapped, which changes no score.
    """

    def __init__(self, name: str, config: TowerConfig, clips: bool) -> None:
        assert config.heads is not None
        self._heads = heads = config.heads
        self._order = rows_of_heads(torch.tensor([0, 2, 1, 3]), heads.dim // 4)
        width = config.hidden_size
        inner = config.intermediate_size

        def linear(part: str, inputs: int, outputs: int, swapped: bool = False) -> ClippedLinear:
            rows = torch.arange(outputs).view(-1, heads.dim)[:, self._order] if swapped else None
            stored = StoredRows(f"{name}.{part}", outputs, None if rows is None else rows.flatten())
            return ClippedLinear(inputs, stored, clips)

        self.attention_norm = RMSNorm(f"{name}.input_layernorm", config)
        self.query = linear("self_attn.q_proj", width, heads.query * heads.dim, swapped=True)
        self.key = linear("self_attn.k_proj", width, heads.kv * heads.dim, swapped=True)
        self.value = linear("self_attn.v_proj", width, heads.kv * heads.dim)
        self.query_norm = RMSNorm(f"{name}.self_attn.q_norm", config, heads.dim)
        self.key_norm = RMSNorm(f"{name}.self_attn.k_norm", config, heads.dim)
        self.output = linear("self_attn.o_proj", heads.query * heads.dim, width)
        self.after_attention = RMSNorm(f"{name}.post_attention_layernorm", config)
        self.mlp_norm = RMSNorm(f"{name}.pre_feedforward_layernorm", config)
        self.gate = linear("mlp.gate_proj", width, inner)
        self.up = linear("mlp.up_proj", width, inner)
        self.down = linear("mlp.down_proj", inner, width)
        self.after_mlp = RMSNorm(f"{name}.post_feedforward_layernorm", config)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        query_norm, key_norm = (
            replace(each.norm, weight=loader.keep_some(each.norm.weight, self._order))
            for each in (self.query_norm, self.key_norm)
        )
        value_norm = Norm(loader.ones(self._heads.dim), query_norm.eps)
        self._rotary = Rotary(None, query_norm, key_norm, value_norm)

    def cache_rows(
        self,
        context: ForwardContext,
        x: Tensor,
        qkv: Tensor,
        cache: LayerCache,
        angles: Tensor | None,
    ) -> None:
        hidden = context.buffer(HIDDEN, x.shape[1])
        context.kernels.rowwise.rms_norm(x, self.attention_norm.norm, hidden)
        parts = self.query, self.key, self.value
        columns = qkv.split([part.linear.out_features for part in parts], dim=1)
        for part, out in zip(parts, columns, strict=True):
            part.write(context, hidden, out)
        rotary = replace(self._rotary, table=angles)
        context.kernels.attention.rope_and_cache(qkv, rotary, cache.batch, cache.buffer)

    def finish(self, context: ForwardContext, x: Tensor, qkv: Tensor, cache: LayerCache) -> None:
        kernels = context.kernels
        inner = self.gate.linear.out_features
        hidden = context.buffer(HIDDEN, x.shape[1])
        attended = context.buffer("attended", self._heads.query * self._heads.dim)
        gate_up = context.buffer("gate_up", 2 * inner)
        gated = context.buffer("gated", inner)
        kernels.attention.attend(qkv, cache.batch, cache.buffer, None, attended, scale=1.0)
        self.after_attention.forward(context, self.output.write(context, attended, hidden))
        kernels.rowwise.rms_norm(x, self.mlp_norm.norm, hidden, add=hidden)
        self.gate.write(context, hidden, gate_up[:, :inner])
        self.up.write(context, hidden, gate_up[:, inner:])
        kernels.rowwise.glu(gate_up, gated, GELU_TANH)
        self.after_mlp.forward(context, self.down.write(context, gated, hidden))
        kernels.rowwise.scale(x, 1.0, hidden)
