"""What several families read from their checkpoints in the same way."""

from typing import Any, NamedTuple, Protocol, Self

from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.mlp import GatedMLP
from dovetail_engine.layers.moe import Experts, SparseMoE


class GGUFHeader(Protocol):
    """A GGUF file's header. Keys are given without their architecture's prefix."""

    def has_tensor(self, name: str) -> bool: ...

    def number(self, key: str, default: float | None = None) -> float:
        """A float above zero. With no default, a file that lacks the key is refused."""

    def count(self, key: str) -> int:
        """An integer above zero. A file that lacks the key is refused."""

    def optional_count(self, key: str) -> int:
        """`count`, or zero if the file has zero or lacks the key."""

    def counts(self, key: str, length: int) -> list[int]:
        """A count for each layer, from an array or from a single one."""

    def flags(self, key: str, length: int) -> list[bool] | None:
        """An array of booleans, if the file has the key."""


class Biases(NamedTuple):
    """Which projections of a layer have a bias."""

    qkv: bool = False
    output: bool = False
    mlp: bool = False

    @classmethod
    def from_transformers(cls, hf: Any) -> Self:
        return cls(hf.attention_bias, hf.attention_bias, hf.mlp_bias)

    @classmethod
    def from_gguf(cls, header: GGUFHeader) -> Self:
        """GGUF has no key for them, so the first layer's tensors tell."""
        modules = "attn_q", "attn_output", "ffn_up"
        return cls(*(header.has_tensor(f"blk.0.{module}.bias") for module in modules))


def experts_from_transformers(hf: Any, intermediate_size: int, renormalise: bool = True) -> Experts:
    return Experts(hf.num_local_experts, hf.num_experts_per_tok, intermediate_size, renormalise)


def experts_from_gguf(header: GGUFHeader, intermediate_size: int) -> Experts:
    """llama.cpp renormalises the router's weights for these families, so no key says so."""
    count = header.count("expert_count")
    top_k = header.count("expert_used_count")
    return Experts(count, top_k, intermediate_size)


def feed_forward(
    layer: str, config: ModelConfig, experts: Experts | None, bias: bool = False
) -> GatedMLP | SparseMoE:
    if experts:
        return SparseMoE(layer, config, experts)
    return GatedMLP(f"{layer}.mlp", config, bias=bias)


def sliding_windows(hf: Any) -> list[int | None]:
    """Each layer's window, or None where it has full attention."""
    return [hf.sliding_window if "sliding" in kind else None for kind in hf.layer_types]
