"""Which layers of a model a pipeline stage holds."""

from dataclasses import dataclass
from typing import Self

from dovetail_engine.protocol.errors import ModelError


@dataclass(frozen=True)
class LayerRange:
    """Adjacent layers. The first stage also has the embedding, and the last has the head."""

    layers: range
    first: bool
    last: bool

    @classmethod
    def of_stage(cls, index: int, stages: int, layers: int, head_size: float) -> Self:
        """Deal out the layers so that the stages hold about as many weights as each other.

        `head_size` is the size of the embedding or of the head, counted in layers.
        """
        if stages > layers:
            raise ModelError(f"stages is {stages}, but this model has only {layers} layers.")
        cuts = [0]
        for stage in range(1, stages):
            even = round((layers + 2 * head_size) * stage / stages - head_size)
            cuts.append(min(max(even, cuts[-1] + 1), layers - (stages - stage)))
        cuts.append(layers)
        return cls(range(cuts[index], cuts[index + 1]), first=index == 0, last=index == stages - 1)
