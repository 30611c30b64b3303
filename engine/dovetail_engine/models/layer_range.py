"""Which part of a model a pipeline stage holds."""

from dataclasses import dataclass
from typing import Self

from dovetail_engine.loader.safetensors import TensorSource
from dovetail_engine.models.config import ModelConfig
from dovetail_engine.protocol.errors import ModelError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class LayerRange:
    """Adjacent layers. The first share has the embedding too, and the last has the head."""

    layers: range
    first: bool
    last: bool

    @classmethod
    def of_stage(cls, config: ModelConfig, index: int, stages: int) -> Self:
        """Layers are dealt out so that the stages hold about as many weights as each other."""
        count = len(config.layers)
        if stages > count:
            raise ModelError(f"stages is {stages}, but this model has only {count} layers.")
        end = config.vocab_size / config.layer_rows  # The embedding or the head, counted in layers.
        cuts = [0]
        for stage in range(1, stages):
            even = round((count + 2 * end) * stage / stages - end)
            cuts.append(min(max(even, cuts[-1] + 1), count - (stages - stage)))
        return cls(range(*[*cuts, count][index : index + 2]), index == 0, index == stages - 1)

    def weight_bytes(self, source: TensorSource, config: ModelConfig) -> int:
        names = {f"model.layers.{index}." for index in self.layers}
        if self.first:
            names.add(EMBEDDING)
        if self.last:
            names |= {"model.norm.", HEAD if HEAD in source else EMBEDDING}
        return sum(source.bytes_of(name, config.dtype) for name in names)

    def token_bytes(self, config: ModelConfig) -> int:
        """Of the KV cache."""
        return config.kv_bytes_per_token // len(config.layers) * len(self.layers)

    def check_all_taken(self, source: TensorSource) -> None:
        if self.first and self.last:
            source.check_all_taken()
        else:
            for index in range(self.layers.start, self.layers.stop + self.last):
                source.check_all_taken(f"model.layers.{index}.")
