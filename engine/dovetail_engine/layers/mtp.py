"""A multi-token prediction (MTP) head: one more decoder layer, which drafts the token after next.

Its input at a position pairs that token with the model's final state at the position before. So
its keys and values depend only on the tokens so far, and are paged and cached like any layer's.
"""

from typing import Any

from torch import Tensor

from dovetail_engine.cache.specs import HistorySpec, LayerSpec
from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.delta_net import LayerState
from dovetail_engine.layers.embedding import TokenTable
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN, RESIDUAL, ResidualStream, RMSNorm
from dovetail_kernels.interface.blocks import PendingNorm

MTP_PREFIX = "mtp."
MTP_LAYER = "mtp.layers.0"
MTP_MARK = "mtp.pre_fc_norm_hidden.weight"
"""A checkpoint that has this tensor has a head."""


class MultiTokenHead(Module):
    """Its methods take the caches of its `cache_specs`."""

    def __init__(self, config: ModelConfig, layer: DecoderLayer) -> None:
        self._width = width = config.hidden_size
        self.token_norm = RMSNorm("mtp.pre_fc_norm_embedding", config)
        self.state_norm = RMSNorm("mtp.pre_fc_norm_hidden", config)
        self.projection = Linear(2 * width, {"mtp.fc": width}, bias=False)
        self.layer = layer
        self.norm = RMSNorm("mtp.norm", config)

    @property
    def cache_specs(self) -> list[LayerSpec]:
        return [self.layer.cache_spec, HistorySpec(self._width)]

    def follow(self, context: ForwardContext, embedding: TokenTable, *caches: Any) -> None:
        """Cache the keys and values of rows whose final states are in `HIDDEN`, and stay there."""
        pages, history = caches
        assert isinstance(self.layer.attention, Attention)
        x = self._project(context, embedding, history)
        normed = PendingNorm(x, self.layer.attention_norm.norm, self._spare(context))
        self.layer.attention.cache_rows(context, normed, pages)

    def draft(self, context: ForwardContext, embedding: TokenTable, *caches: Any) -> None:
        """Leave each sequence's one row in `HIDDEN`. It stands for the model's in the next call."""
        pages, history = caches
        self._project(context, embedding, history)
        self.layer.forward(context, residual := ResidualStream(context, self._width), pages)
        self._shift(context, residual.normalise(self.norm), history)

    def _project(
        self, context: ForwardContext, embedding: TokenTable, history: LayerState
    ) -> Tensor:
        kernels = context.kernels
        width = self._width
        pair = context.buffer("mtp_pair", 2 * width)
        previous = self._shift(context, context.buffer(HIDDEN, width), history)
        kernels.rowwise.rms_norm(previous, self.state_norm.norm, pair[:, width:])
        embedding.look_up(context, embedded := self._spare(context))
        kernels.rowwise.rms_norm(embedded, self.token_norm.norm, pair[:, :width])
        return self.projection.forward(context, pair, RESIDUAL)

    def _shift(self, context: ForwardContext, states: Tensor, history: LayerState) -> Tensor:
        context.kernels.recurrent.shift(
            states, history.batch, history.states, out := self._spare(context)
        )
        return out

    def _spare(self, context: ForwardContext) -> Tensor:
        return context.buffer("mtp_spare", self._width)
