"""Models of named shapes with random weights, for machines that have no checkpoints."""

from typing import Any

import torch
from torch import Tensor

from dovetail_engine.builder import Model
from dovetail_engine.models.config import ModelConfig, parse_config
from dovetail_engine.text.vocabulary import Vocabulary


def _qwen3(hidden: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 151_936,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    } | more


SHAPES = {
    "Qwen3-0.6B": _qwen3(1024, 3072, 28, 16, tie_word_embeddings=True),
    "Qwen3-8B": _qwen3(4096, 12_288, 36, 32),
    "toy": _qwen3(
        32, 48, 1, 2, num_key_value_heads=1, head_dim=16, vocab_size=200, dtype="float16"
    ),
}


class RandomWeights:
    def __init__(self, device: torch.device, config: ModelConfig) -> None:
        self._device, self._dtype, self._config = device, config.dtype, config

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        weights = torch.empty(shape, device=self._device, dtype=self._dtype)
        return weights.fill_(1) if "norm" in name else weights.normal_(std=0.02)

    def take_matrix(self, name: str, rows: int, columns: int) -> Tensor:
        return self.take(name, rows, columns)

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        config = self._config
        return config.weight_bytes // len(config.layers) if "layers" in prefix else 0

    def check_all_taken(self, prefix: str = "") -> None:
        pass


def random_model(shape: str, device: torch.device) -> Model:
    config = parse_config(SHAPES[shape])
    vocabulary = Vocabulary(config.vocab_size, frozenset(), lambda token: b"x")
    return Model(config, RandomWeights(device, config), vocabulary)
