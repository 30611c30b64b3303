"""What several families read from their checkpoints in the same way."""

from typing import Any, NamedTuple, Protocol, Self


class GGUFHeader(Protocol):
    """A GGUF file's header. Keys are given without their architecture's prefix."""

    def has_tensor(self, name: str) -> bool: ...

    def number(self, key: str, default: float | None = None) -> float:
        """A float above zero. With no default, a file that lacks the key is refused."""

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


def sliding_windows(hf: Any) -> list[int | None]:
    """Each layer's window, or None where it has full attention."""
    return [hf.sliding_window if "sliding" in kind else None for kind in hf.layer_types]
