"""A causal language model: an embedding, a stack of layers, a final norm and a head."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from dovetail_engine import machine
from dovetail_engine.cache.specs import LayerSpec, SharedSpec
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import Cache, DecoderLayer
from dovetail_engine.layers.embedding import TokenRows, TokenTable
from dovetail_engine.layers.layer_range import LayerRange
from dovetail_engine.layers.linear_methods import Matrix
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.mtp import MTP_PREFIX, MultiTokenHead
from dovetail_engine.layers.norm import ResidualStream, RMSNorm
from dovetail_engine.layers.per_layer_inputs import PerLayerEmbedding
from dovetail_engine.layers.share import ALIGNMENT, Share
from dovetail_engine.layers.weights import Projection, TensorSource, WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.sampling import Screen

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclass(eq=False)
class CausalLM(Model):
    """Until it is loaded, `dataclasses.replace` gives the same layers under another head."""

    config: ModelConfig
    layers: Sequence[DecoderLayer]
    _: KW_ONLY
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    per_layer: PerLayerEmbedding | None = None
    mtp: MultiTokenHead | None = None
    """A model that has one loads it, and then needs a single stage."""
    pooling: Pooling | None = None
    screened: bool = False
    """Whether a float head gets a `screen`."""
    share: Share | None = None

    def __post_init__(self) -> None:
        # The head is linear, so scaling its input scales the logits at no cost.
        self._norm = RMSNorm("model.norm", self.config, scale=self.logit_scale)
        self._embedding: TokenTable | None = None
        self.head: Weight | None = None
        """The sampler multiplies by it, for just the rows that need logits."""
        self.screen: Screen | None = None

    @property
    def cache_specs(self) -> list[LayerSpec]:
        """Each layer's, and then those of the multi-token head."""
        specs = [layer.cache_spec for layer in self.layers]
        return specs + self.mtp.cache_specs if self.mtp else specs

    @property
    def outer_modules(self) -> Sequence[Module]:
        return [self.per_layer] if self.per_layer else []

    @property
    def token_rows(self) -> TokenRows:
        """Those of its embedding and its head."""
        return TokenRows(self.config.vocab_size, self.config.hidden_size, self.share)

    @property
    def _modules(self) -> list[Module]:
        return [*self.layers, *filter(None, (self.per_layer, self.mtp))]

    def can_split(self, size: int) -> bool:
        if self.pooling or self.config.vocab_size < ALIGNMENT * size:
            return False
        return all(module.can_split(size) for module in self._modules)

    def split(self, share: Share) -> None:
        self.share = share
        for module in self._modules:
            module.split(share)

    def caches_of(self, layer_range: LayerRange) -> range:
        return range(
            layer_range.layers.start,
            len(self.cache_specs) if layer_range.last else layer_range.layers.stop,
        )

    def stage(self, index: int, stages: int) -> LayerRange:
        shares = any(isinstance(spec, SharedSpec) for spec in self.cache_specs)
        if stages > 1 and (shares or self.per_layer):
            raise ModelError(
                "A model with per-layer embeddings, or with layers that share keys and values, "
                "cannot be split. Set stages to 1."
            )
        head_size = self.head_weights * len(self.layers) / self.layer_weights
        return LayerRange.of_stage(index, stages, len(self.layers), head_size)

    def weight_bytes(
        self, layer_range: LayerRange, source: TensorSource, dtype: torch.dtype
    ) -> int:
        names = {f"{self.layers[index].name}." for index in layer_range.layers}
        if layer_range.first:
            names.add(_EMBEDDING)
        if layer_range.last:
            names |= {f"{self._norm.name}.", *[self._head_name(source)] * (not self.pooling)}
        names |= {MTP_PREFIX} if self.mtp else set()
        names |= set(self.per_layer.PREFIXES if self.per_layer else ())
        screen = 0
        if layer_range.last and self.screened:
            is_float = source.bytes_of(self._head_name(source), dtype) >= 2 * self.head_weights
            screen = is_float * self.head_weights * 9 // 8  # Its codes, scales and radii.
        whole = sum(source.bytes_of(name, dtype) for name in names) + screen
        return whole // self.share.size if self.share else whole

    def load(self, layer_range: LayerRange, loader: WeightLoader) -> None:
        self.layer_range = layer_range
        if self.share:
            # A rank keeps its peak low. The largest matrices come while it holds the least.
            self._load_outer_parts(loader)
            for index in layer_range.layers:
                machine.release_freed_memory()
                self.layers[index].load(loader)
        else:
            for index in layer_range.layers:
                self.layers[index].load(loader)
            self._load_outer_parts(loader)
        others = [
            f"{layer.name}." for i, layer in enumerate(self.layers) if i not in layer_range.layers
        ]
        others += [] if layer_range.first else [_EMBEDDING]
        others += [] if layer_range.last else [f"{self._norm.name}.", _HEAD]
        others += [_HEAD, _EMBEDDING] if self.pooling else []
        others += [] if self.mtp else [MTP_PREFIX]
        loader.source.check_all_taken(ignored=tuple(others))

    def forward(self, context: ForwardContext, caches: Sequence[Cache]) -> None:
        residual = ResidualStream(context, self.config.hidden_size)
        if self._embedding:
            self._embedding.look_up(context, residual.values)
            if self.embedding_scale != 1:
                context.kernels.rowwise.scale(residual.values, self.embedding_scale)
            if images := context.images:
                rowwise = context.kernels.rowwise
                rowwise.take_rows(images.features, images.feature_rows, residual.values)
        if self.per_layer:
            self.per_layer.forward(context, residual.values)
        layers = [self.layers[index] for index in self.layer_range.layers]
        for layer, cache in zip(layers, caches, strict=not self.mtp):
            layer.forward(context, residual, cache)
        # Before the last stage, a norm is run only for its addition to the residual stream.
        residual.normalise(self._norm if self.layer_range.last else layers[-1].mlp_norm)
        if self.mtp and self._embedding:
            self.mtp.follow(context, self._embedding, *caches[len(layers) :])

    def draft(self, context: ForwardContext, caches: Sequence[Cache]) -> None:
        """`forward` for the multi-token head alone."""
        assert self.mtp and self._embedding
        self.mtp.draft(context, self._embedding, *caches[len(self.layers) :])

    def _load_outer_parts(self, loader: WeightLoader) -> None:
        rows = self.token_rows
        embedding = rows.take(loader.source, _EMBEDDING) if self.layer_range.first else None
        self._embedding = embedding and TokenTable(rows.pack(loader, embedding), rows.bounds)
        if self.layer_range.last:
            self._norm.load(loader)
            self._load_head(loader, embedding)
        for part in filter(None, (self.per_layer, self.mtp)):
            part.load(loader)

    def _load_head(self, loader: WeightLoader, embedding: Matrix | None) -> None:
        """An embedder has no head, and a reranker keeps only the rows of its labels."""
        if self.pooling and not self.pooling.label_tokens:
            return
        name = self._head_name(loader.source)
        head = (name == _EMBEDDING and embedding) or self.token_rows.take(loader.source, name)
        if self.pooling:
            labels = head.select(torch.tensor(self.pooling.label_tokens))
            self.head = loader.pack([Projection(labels)])
            return
        # Some checkpoints store a tied head a second time. One copy is kept.
        same = self.config.tied_head and embedding is not None and head.equals(embedding)
        if loader.packer.ties_head(same) and self._embedding:
            self.head = self._embedding.weight
        else:
            self.head = self.token_rows.pack(loader, head)
        self.screen = loader.pack_screen(head) if self.screened else None

    def _head_name(self, source: TensorSource) -> str:
        return _EMBEDDING if self.config.tied_head and _HEAD not in source else _HEAD
