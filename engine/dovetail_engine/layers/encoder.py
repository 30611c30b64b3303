"""A bidirectional encoder with learnt positions, whose norms follow the residual additions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.specs import FullAttentionSpec, LayerSpec
from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.classifier import Classifier, ReplaceableLinear
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.layer_range import LayerRange
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.linear_methods import Matrix
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN, LayerNorm
from dovetail_engine.layers.weights import Projection, TensorSource, WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling
from dovetail_kernels.interface.attention import Rotary

_UPDATE = "update"
_UNUSED = "embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "cls.", "lm_head."
"""These are buffers, and the heads of pretraining."""


class EncoderLayer(Module):
    """`x = norm(x + attention(x))`, then `x = norm(x + mlp(x))`."""

    def __init__(self, name: str, config: ModelConfig) -> None:
        width = config.hidden_size
        inner = config.intermediate_size
        parts = {f"{name}.attention.self.{part}": width for part in ("query", "key", "value")}
        self.qkv = Linear(width, parts, bias=True)
        self.output = Linear(width, {f"{name}.attention.output.dense": width}, bias=True)
        self.attention_norm = LayerNorm(f"{name}.attention.output.LayerNorm", config)
        self.up = Linear(width, {f"{name}.intermediate.dense": inner}, bias=True)
        self.down = Linear(inner, {f"{name}.output.dense": width}, bias=True)
        self.mlp_norm = LayerNorm(f"{name}.output.LayerNorm", config)

    def forward(self, context: ForwardContext, x: Tensor, cache: LayerCache) -> None:
        kernels = context.kernels
        attended = context.buffer("attended", x.shape[1])
        qkv = self.qkv.forward(context, x, "qkv")
        kernels.attention.rope_and_cache(qkv, Rotary(None), cache.batch, cache.buffer)
        kernels.attention.attend(qkv, cache.batch, cache.buffer, None, attended)
        self.attention_norm.forward(context, x, self.output.forward(context, attended, _UPDATE))
        kernels.rowwise.gelu(inner := self.up.forward(context, x, "inner"))
        self.mlp_norm.forward(context, x, self.down.forward(context, inner, _UPDATE))


class Encoder(Model):
    """A text is read in one step, so all the layers take turns with one layer's KV pages."""

    bidirectional = True
    layers: Sequence[EncoderLayer]

    def __init__(
        self,
        config: ModelConfig,
        pooling: Pooling,
        types: int,
        first_position: int,
        classifier: Classifier | None,
    ) -> None:
        """`first_position` is the row of the position table that a text starts from."""
        self.config = config
        self.pooling = pooling
        self.classifier = classifier
        self._types = types
        self._first_position = first_position
        self._norm = LayerNorm("embeddings.LayerNorm", config)
        self.layers = [EncoderLayer(f"encoder.layer.{i}", config) for i in range(config.num_layers)]

    @property
    def cache_specs(self) -> list[LayerSpec]:
        return [FullAttentionSpec(self.config.heads)]

    @property
    def outer_modules(self) -> Sequence[Module]:
        return [self.classifier] if self.classifier else []

    @property
    def replaceable(self) -> Sequence[ReplaceableLinear]:
        return [self.classifier.dense, self.classifier.out] if self.classifier else []

    @property
    def unused_projections(self) -> tuple[str, ...]:
        return () if self.classifier else _UNUSED

    def caches_of(self, layer_range: LayerRange) -> range:
        return range(1)

    def stage(self, index: int, stages: int) -> LayerRange:
        if stages > 1:
            raise ModelError("An encoder cannot be split. Set stages to 1 for this model.")
        return LayerRange.of_stage(0, 1, len(self.layers), 0)

    def weight_bytes(
        self, layer_range: LayerRange, source: TensorSource, dtype: torch.dtype
    ) -> int:
        return source.bytes_of("", dtype)

    def load(self, layer_range: LayerRange, loader: WeightLoader) -> None:
        self.layer_range = layer_range
        config = self.config
        first = self._first_position

        def take_table(kind: str, rows: int) -> Matrix:
            name = f"embeddings.{kind}_embeddings.weight"
            return loader.source.take_matrix(name, rows, config.hidden_size)

        words = take_table("word", config.vocab_size)
        positions = take_table("position", first + config.max_positions)
        types = take_table("token_type", self._types)
        counted = first + torch.arange(config.max_positions)
        padding = torch.tensor([max(first - 1, 0)])
        positions = positions.select(torch.cat([counted, padding]))
        types = types.select(torch.arange(2).clamp(max=self._types - 1))
        self._tables = [loader.pack([Projection(table)]) for table in (words, positions, types)]
        for part in filter(None, (self._norm, *self.layers, self.classifier)):
            part.load(loader)
        loader.source.check_all_taken(ignored=_UNUSED)

    def position_rows(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """RoBERTa gives its padding token a row of its own, and does not count it as a position."""
        is_padding = tokens == self._first_position - 1
        earlier = np.cumsum(is_padding) - is_padding
        text_starts = np.maximum(np.arange(len(tokens)) - positions, 0)
        skipped = earlier - earlier[text_starts]
        return np.where(is_padding, self.config.max_positions, positions - skipped)

    def forward(self, context: ForwardContext, caches: Sequence[LayerCache]) -> None:
        assert context.encoder_rows is not None
        kernels = context.kernels
        words, positions, types = self._tables
        x, update = (context.buffer(name, self.config.hidden_size) for name in (HIDDEN, _UPDATE))
        kernels.linear.embed(context.tokens, words, x)
        kernels.linear.embed(context.encoder_rows.types, types, update)
        kernels.rowwise.scale(x, 1.0, update)
        kernels.linear.embed(context.encoder_rows.positions, positions, update)
        self._norm.forward(context, x, update)
        for layer in self.layers:
            layer.forward(context, x, caches[0])
