"""Models of named shapes with random weights, for machines that have no checkpoints."""

from typing import Any

import torch
from torch import Tensor

from dovetail_engine.cache.specs import CacheSpec
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.linear_methods import BlockMethod, FloatMethod, Matrix
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.loading import ModelSource
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised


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
    "Qwen3-30B-A3B": _qwen3(
        *(2048, 6144, 48, 32),
        model_type="qwen3_moe",
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "Qwen3.5-0.8B": _qwen3(
        *(1024, 3584, 24, 8),
        model_type="qwen3_5_text",
        vocab_size=248_320,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "Qwen3.5-35B-A3B": _qwen3(
        *(2048, 512, 40, 16),
        model_type="qwen3_5_moe_text",
        vocab_size=248_320,
        num_key_value_heads=2,
        head_dim=256,
        full_attention_interval=4,
    ),
    "gpt-oss-20b": _qwen3(
        *(2880, 2880, 24, 64),
        model_type="gpt_oss",
        vocab_size=201_088,
        head_dim=64,
        num_local_experts=32,
        max_position_embeddings=131_072,
    ),
    "Gemma4-26B-A4B": _qwen3(
        *(2816, 2112, 30, 16),
        model_type="gemma4_text",
        vocab_size=262_144,
        head_dim=256,
        sliding_window=1024,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
    ),
    "toy": _qwen3(
        32, 48, 1, 2, num_key_value_heads=1, head_dim=16, vocab_size=200, dtype="float16"
    ),
}

_TOY_SIZES = {
    "vocab_size": 307,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts": 8,
    "num_local_experts": 8,
}


def toy_sized(config: dict[str, Any]) -> dict[str, Any]:
    """The same family, small enough for Triton's interpreter, with rows that can be quantised."""
    return {name: _TOY_SIZES.get(name, value) for name, value in config.items()}


def weight_bytes(model: CausalLM, scheme: str | None = None) -> int:
    """The size of a model's matrices in their stored float type, or with its layers in `scheme`."""
    float_bytes = model.config.dtype.itemsize
    each = SCHEMES[scheme].block_bytes / SCHEMES[scheme].block if scheme else float_bytes
    heads = 1 if model.config.tied_head else 2
    return int(model.layer_weights * each) + heads * model.head_weights * float_bytes


def read_bytes(model: CausalLM) -> int:
    """What a step reads of them. An untied embedding is only looked up."""
    return (model.layer_weights + model.head_weights) * model.config.dtype.itemsize


def kv_bytes(model: CausalLM) -> int:
    """The keys and values of one token."""
    paged = (spec for spec in model.cache_specs if isinstance(spec, CacheSpec))
    return sum(2 * spec.heads.kv * spec.heads.dim * model.config.dtype.itemsize for spec in paged)


class RandomWeights:
    def __init__(
        self, device: torch.device, model: CausalLM, scheme: str | None = None, only: str = ""
    ) -> None:
        """`scheme` is for matrices that have `only` in their names, and rows of whole blocks."""
        self.scheme = scheme
        self._only = only
        self._device = device
        self._dtype = model.config.dtype
        self._model = model

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        weights = torch.empty(shape, device=self._device, dtype=self._dtype)
        return weights.fill_(1) if "norm" in name else weights.normal_(std=0.02)

    def take_matrix(
        self, name: str, rows: int, columns: int, selected: Tensor | None = None
    ) -> Matrix:
        scheme = SCHEMES[self.scheme] if self.scheme and self._only in name else None
        if scheme and columns % scheme.block == 0:
            matrix = random_quantised(scheme, rows, columns, self._device)
            return Matrix(BlockMethod(scheme), matrix).select(selected)
        return Matrix(FloatMethod(), self.take(name, rows, columns)).select(selected)

    def take_stack(
        self,
        name: str,
        count: int,
        rows: int,
        columns: int,
        transposed: bool = False,
        selected: Tensor | None = None,
    ) -> list[Matrix]:
        return [self.take_matrix(name, rows, columns, selected) for _ in range(count)]

    def discard(self, *prefixes: str) -> None:
        pass

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        if "layers" not in prefix:
            return 0
        return weight_bytes(self._model, self.scheme) // len(self._model.layers)

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        pass


def random_source(
    config: dict[str, Any], device: torch.device, scheme: str | None = None, only: str = ""
) -> ModelSource:
    model = model_from_config(config)
    vocabulary = Vocabulary(model.config.vocab_size, frozenset(), lambda token: b"x")
    return ModelSource(model, RandomWeights(device, model, scheme, only), vocabulary)


def random_model(
    shape: str, device: torch.device, scheme: str | None = None, **changes: Any
) -> ModelSource:
    return random_source(SHAPES[shape] | changes, device, scheme)
