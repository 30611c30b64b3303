"""A LoRA adapter, as a request names it and as the workers get it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # A process that only handles requests imports this module, and needs no torch.
    from torch import Tensor

    from dovetail_kernels.interface.lora import LoraPair

BAD_ADAPTER = "bad_adapter"
"""The code of a `RequestError` for an adapter that cannot be loaded."""

ADAPTER_CHANGING = "adapter_changing"
"""The code of a `RequestError` that asks for the request to be made again from the new files."""


@dataclass(frozen=True)
class AdapterRef:
    """Where an adapter is, and what it held when its request arrived."""

    name: str
    source: str
    """A folder, or an id on the hub."""
    revision: str | None
    digest: str
    """A hash of its config and its weights."""
    text_digest: str = ""
    """A hash of the tokenizer's files beside them. It is empty if there are none."""


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """An adapter that has been checked against its model. Its content never changes."""

    digest: str
    pairs: dict[str, "LoraPair"]
    """By the projection's name in transformers."""
    whole: dict[str, "Tensor"]
    """The weights and biases that take the place of the model's, by their names."""
    adapts_tower: bool = False
    """Whether some of `pairs` are for the vision tower."""
    why_no_images: str = ""
    """Why a part of it that only images pass through cannot be applied, if one cannot."""

    def __reduce__(self) -> tuple[Any, ...]:
        from dovetail_kernels.interface.lora import LoraPair

        # The tensors are views of one file, all of which pickle would write for each.
        pairs = {n: LoraPair(p.down.clone(), p.up.clone(), p.scale) for n, p in self.pairs.items()}
        whole = {name: tensor.clone() for name, tensor in self.whole.items()}
        return type(self), (self.digest, pairs, whole, self.adapts_tower, self.why_no_images)
