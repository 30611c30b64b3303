"""The pre-norm decoder layer."""

from typing import Any

from dovetail_engine.cache.specs import LayerSpec
from dovetail_engine.layers.attention import Attention, LayerCache
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.delta_net import GatedDeltaNet, LayerState
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.moe import SharedExpertMoE, SparseMoE
from dovetail_engine.layers.norm import ResidualStream, RMSNorm

FeedForward = GatedMLP | SparseMoE | SharedExpertMoE
Cache = LayerCache | LayerState
"""A layer is given the kind that its cache spec asks for."""


class DecoderLayer(Module):
    """`x += attention(norm(x))`, then `x += mlp(norm(x))`, each times `residual_scale`."""

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        attention: Attention | GatedDeltaNet,
        mlp: FeedForward,
        *,
        residual_scale: float = 1.0,
    ) -> None:
        self.name = name
        self._residual_scale = residual_scale
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", config)
        self.attention = attention
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", config)
        self.mlp = mlp

    @property
    def cache_spec(self) -> LayerSpec:
        return self.attention.cache_spec

    def forward(self, context: ForwardContext, residual: ResidualStream, cache: Any) -> None:
        x = residual.pending_norm(self.attention_norm)
        residual.add(self.attention.forward(context, x, cache), self._residual_scale)
        x = residual.pending_norm(self.mlp_norm)
        residual.add(self.mlp.forward(context, x), self._residual_scale)


class SandwichLayer(DecoderLayer):
    """`x += norm(attention(norm(x)))`, then `x += norm(mlp(norm(x)))`."""

    def __init__(
        self, name: str, config: ModelConfig, attention: Attention, mlp: FeedForward
    ) -> None:
        super().__init__(name, config, attention, mlp)
        self.after_attention = RMSNorm(f"{name}.post_attention_layernorm", config)
        self.mlp_norm = RMSNorm(f"{name}.pre_feedforward_layernorm", config)
        self.after_mlp = RMSNorm(f"{name}.post_feedforward_layernorm", config)

    def forward(self, context: ForwardContext, residual: ResidualStream, cache: Any) -> None:
        update = self.attention.forward(context, residual.pending_norm(self.attention_norm), cache)
        residual.add(self.after_attention.forward(context, update))
        update = self.mlp.forward(context, residual.pending_norm(self.mlp_norm))
        residual.add(self.after_mlp.forward(context, update))
