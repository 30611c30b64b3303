"""What a worker needs of a model, be it a decoder or an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dovetail_engine.cache.specs import LayerSpec
from dovetail_engine.layers.attention import Attention, SharingAttention
from dovetail_engine.layers.classifier import ReplaceableLinear
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.layer_range import LayerRange
from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.rope import Rope
from dovetail_engine.layers.share import Share
from dovetail_engine.layers.weights import TensorSource, WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling


class Model(ABC):
    """It describes the whole model, and `load` gives weights to the part that one worker holds."""

    config: ModelConfig
    layers: Sequence[Module]
    layer_range: LayerRange
    """The layers whose weights it has loaded."""
    pooling: Pooling | None
    """With this, the model gives a vector or a score, and has no head over the vocabulary."""
    share: Share | None = None
    """Its part of each matrix, once it is `split`."""
    bidirectional = False

    @property
    @abstractmethod
    def cache_specs(self) -> list[LayerSpec]: ...

    @abstractmethod
    def caches_of(self, layer_range: LayerRange) -> range:
        """Which of `cache_specs` a stage has."""

    @abstractmethod
    def stage(self, index: int, stages: int) -> LayerRange: ...

    @abstractmethod
    def weight_bytes(
        self, layer_range: LayerRange, source: TensorSource, dtype: torch.dtype
    ) -> int:
        """What `load` would put in memory."""

    @abstractmethod
    def load(self, layer_range: LayerRange, loader: WeightLoader) -> None:
        """Load one stage's weights, and refuse a tensor that no stage has a place for."""

    @abstractmethod
    def forward(self, context: ForwardContext, caches: Sequence[Any]) -> None:
        """Fill the rows' pages, and leave their normalised final states in the `HIDDEN` buffer.

        Between pipeline stages, the rows leave and arrive in the `RESIDUAL` buffer.
        """

    def can_split(self, size: int) -> bool:
        """Whether so many tensor-parallel ranks, which are more than one, can share it."""
        return False

    def split(self, share: Share) -> None:
        """Have `load` take one rank's share. Its cache specs become those of its own heads."""
        raise NotImplementedError

    def check_ranks(self, size: int) -> None:
        """Refuse a `tensor_parallel_size` that the model does not allow."""
        if size == 1 or self.can_split(size):
            return
        if self.pooling:
            raise ModelError(
                f"tensor_parallel_size is {size}, but only a model that generates text can be "
                "split over ranks. Set it to 1, and add replicas."
            )
        allowed = [1, *filter(self.can_split, range(2, self.config.heads.query + 1))]
        raise ModelError(
            f"tensor_parallel_size is {size}, but this model's heads cannot be dealt out evenly to "
            f"{size} ranks. These sizes would do: {', '.join(map(str, allowed))}."
        )

    @property
    def window(self) -> int:
        """The default of `max_model_len`."""
        positions = self.config.max_positions
        return min((self.pooling and self.pooling.window) or positions, positions)

    @property
    def ropes(self) -> list[tuple[Rope, int]]:
        """The rope and the head size of each attention layer that has a rope."""
        modules = (module for layer in self.layers for module in layer.descendants())
        layers = (module for module in modules if isinstance(module, Attention))
        return [(layer.rope, layer.head_dim) for layer in layers if layer.rope]

    def short_window(self, max_model_len: int) -> int:
        """The length past which longrope changes its factors, or 0 if no sequence can pass it."""
        lengths = {rope.trained_length for rope, _ in self.ropes if rope.long_divisors}
        if len(lengths) > 1:
            raise ModelError("Layers with longrope must have the same original window.")
        return next((length for length in lengths if length < max_model_len), 0)

    @property
    def layer_weights(self) -> int:
        return sum(layer.num_weights for layer in self.layers)

    @property
    def head_weights(self) -> int:
        return 0 if self.pooling else self.config.vocab_size * self.config.hidden_size

    def weights_read(self, rows: int) -> float:
        """What a step of `rows` rows reads of the layers' weights, which experts make less."""
        return sum(layer.weights_read(rows) for layer in self.layers)

    @property
    def outer_modules(self) -> Sequence[Module]:
        """Those outside `layers` that can take an adapter. A model with any has a single stage."""
        return ()

    @property
    def replaceable(self) -> Sequence[ReplaceableLinear]:
        """Those of their layers that an adapter can bring whole."""
        return ()

    @property
    def unused_projections(self) -> tuple[str, ...]:
        """Prefixes of modules that no result depends on, so that their adapters can be left out."""
        modules = (module for layer in self.layers for module in layer.descendants())
        sharing = (module for module in modules if isinstance(module, SharingAttention))
        return tuple(prefix for module in sharing for prefix in module.unused_prefixes)

    def adaptable(self, layer_range: LayerRange | None = None) -> Iterator[Lora]:
        """The places where a LoRA adapter can add to the model, in one stage or in all."""
        layers = (
            [self.layers[index] for index in layer_range.layers] if layer_range else self.layers
        )
        for module in (*layers, *self.outer_modules):
            yield from module.loras()
