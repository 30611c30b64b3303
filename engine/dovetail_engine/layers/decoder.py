"""The pre-norm decoder layer."""

from dovetail_engine.cache.specs import CacheSpec
from dovetail_engine.layers.attention import Attention, LayerCache
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.moe import SparseMoE
from dovetail_engine.layers.norm import ResidualStream, RMSNorm


class DecoderLayer(Module):
    """`x += attention(norm(x))`, then `x += mlp(norm(x))`, each times `residual_scale`."""

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        attention: Attention,
        mlp: GatedMLP | SparseMoE,
        *,
        residual_scale: float = 1.0,
    ) -> None:
        self.name, self._residual_scale = name, residual_scale
        width, eps = config.hidden_size, config.norm_eps
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.mlp = mlp

    @property
    def cache_spec(self) -> CacheSpec:
        return self.attention.cache_spec

    def forward(self, context: ForwardContext, residual: ResidualStream, cache: LayerCache) -> None:
        x = residual.normalise(self.attention_norm)
        residual.add(self.attention.forward(context, x, cache), self._residual_scale)
        x = residual.normalise(self.mlp_norm)
        residual.add(self.mlp.forward(context, x, cache.batch.positions), self._residual_scale)
