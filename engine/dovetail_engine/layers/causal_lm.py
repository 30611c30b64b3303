"""A causal language model: an embedding, a stack of layers, a final norm and a head."""

from collections.abc import Sequence

import torch

from dovetail_engine.cache.specs import LayerSpec, SharedSpec
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import Cache, DecoderLayer
from dovetail_engine.layers.layer_range import LayerRange
from dovetail_engine.layers.linear_methods import Matrix
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.mtp import MTP_PREFIX, MultiTokenHead
from dovetail_engine.layers.norm import ResidualStream, RMSNorm
from dovetail_engine.layers.per_layer_inputs import PerLayerEmbedding
from dovetail_engine.layers.weights import Projection, TensorSource, WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface import Screen, Weight

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class CausalLM(Model):
    layers: Sequence[DecoderLayer]

    def __init__(
        self,
        config: ModelConfig,
        layers: Sequence[DecoderLayer],
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        per_layer: PerLayerEmbedding | None = None,
        mtp: MultiTokenHead | None = None,
    ) -> None:
        self.config = config
        self.layers = layers
        self._embedding_scale = embedding_scale
        # The head is linear, so scaling its input scales the logits at no cost.
        self._norm = RMSNorm("model.norm", config, scale=logit_scale)
        self.logit_cap = logit_cap or None
        self._per_layer = per_layer
        self.mtp = mtp
        """Set it to None before loading, unless it is to draft. It needs a single stage."""
        self._embedding: Weight | None = None
        self.head: Weight | None = None
        """The sampler multiplies by it, for just the rows that need logits."""
        self.screened = False
        """Set it before loading, to give a float head a `screen`."""
        self.screen: Screen | None = None

    @property
    def cache_specs(self) -> list[LayerSpec]:
        """Each layer's, and then those of the multi-token head."""
        own = [layer.cache_spec for layer in self.layers]
        return own + self.mtp.cache_specs if self.mtp else own

    @property
    def outer_modules(self) -> Sequence[Module]:
        return [self._per_layer] if self._per_layer else []

    def caches_of(self, held: LayerRange) -> range:
        return range(held.layers.start, len(self.cache_specs) if held.last else held.layers.stop)

    def stage(self, index: int, stages: int) -> LayerRange:
        shares = any(isinstance(spec, SharedSpec) for spec in self.cache_specs)
        if stages > 1 and (shares or self._per_layer):
            raise ModelError(
                "A model with per-layer embeddings, or with layers that share keys and values, "
                "cannot be split. Set stages to 1."
            )
        head_size = self.head_weights * len(self.layers) / self.layer_weights
        return LayerRange.of_stage(index, stages, len(self.layers), head_size)

    def weight_bytes(self, held: LayerRange, source: TensorSource, dtype: torch.dtype) -> int:
        names = {f"{self.layers[index].name}." for index in held.layers}
        if held.first:
            names.add(_EMBEDDING)
        if held.last:
            names |= {f"{self._norm.name}.", *[self._head_name(source)] * (not self.pooling)}
        names |= {MTP_PREFIX} if self.mtp else set()
        names |= set(self._per_layer.PREFIXES if self._per_layer else ())
        screen = 0
        if held.last and self.screened:
            is_float = source.bytes_of(self._head_name(source), dtype) >= 2 * self.head_weights
            screen = is_float * self.head_weights * 9 // 8  # Its codes, scales and radii.
        return sum(source.bytes_of(name, dtype) for name in names) + screen

    def load(self, held: LayerRange, loader: WeightLoader) -> None:
        self.held = held
        source = loader.source
        for index in held.layers:
            self.layers[index].load(loader)
        shape = self.config.vocab_size, self.config.hidden_size
        embedding = source.take_matrix(_EMBEDDING, *shape) if held.first else None
        self._embedding = embedding and loader.pack([Projection(embedding)])
        if held.last:
            self._norm.load(loader)
            self._load_head(loader, embedding)
        for part in filter(None, (self._per_layer, self.mtp)):
            part.load(loader)
        others = [f"{layer.name}." for i, layer in enumerate(self.layers) if i not in held.layers]
        others += [] if held.first else [_EMBEDDING]
        others += [] if held.last else [f"{self._norm.name}.", _HEAD]
        others += [_HEAD, _EMBEDDING] if self.pooling else []
        others += [] if self.mtp else [MTP_PREFIX]
        source.check_all_taken(ignored=tuple(others))

    def forward(self, context: ForwardContext, caches: Sequence[Cache]) -> None:
        residual = ResidualStream(context, self.config.hidden_size)
        if self._embedding:
            context.kernels.embed(context.tokens, self._embedding, residual.values)
            if self._embedding_scale != 1:
                context.kernels.scale(residual.values, self._embedding_scale)
        if self._per_layer:
            self._per_layer.forward(context, residual.values)
        layers = [self.layers[index] for index in self.held.layers]
        for layer, cache in zip(layers, caches, strict=not self.mtp):
            layer.forward(context, residual, cache)
        # Before the last stage, a norm is run only for its addition to the residual stream.
        residual.normalise(self._norm if self.held.last else layers[-1].mlp_norm)
        if self.mtp and self._embedding:
            self.mtp.follow(context, self._embedding, *caches[len(layers) :])

    def draft(self, context: ForwardContext, caches: Sequence[Cache]) -> None:
        """`forward` for the multi-token head alone."""
        assert self.mtp and self._embedding
        self.mtp.draft(context, self._embedding, *caches[len(self.layers) :])

    def _load_head(self, loader: WeightLoader, embedding: Matrix | None) -> None:
        """An embedder has no head, and a reranker keeps only the rows of its labels."""
        if self.pooling and not self.pooling.label_tokens:
            return
        name = self._head_name(loader.source)
        shape = self.config.vocab_size, self.config.hidden_size
        head = (name == _EMBEDDING and embedding) or loader.source.take_matrix(name, *shape)
        if self.pooling:
            labels = head.select(torch.tensor(self.pooling.label_tokens))
            self.head = loader.pack([Projection(labels)])
            return
        # Some checkpoints store a tied head a second time. One copy is kept.
        same = embedding and head.equals(embedding)
        self.head = self._embedding if same else loader.pack([Projection(head)])
        self.screen = loader.pack_screen(head) if self.screened else None

    def _head_name(self, source: TensorSource) -> str:
        return _EMBEDDING if self.config.tied_head and _HEAD not in source else _HEAD
