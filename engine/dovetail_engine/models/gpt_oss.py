"""gpt-oss: experts with biases and a clamped activation, and attention with sinks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dovetail_engine.layers.attention import Attention
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.decoder import DecoderLayer
from dovetail_engine.layers.expert_layouts import find_router
from dovetail_engine.layers.moe import Experts, SparseMoE
from dovetail_engine.layers.stored_rows import StoredRows
from dovetail_engine.layers.weights import Stack, WeightLoader
from dovetail_engine.models.common import (
    GGUFHeader,
    experts_from_gguf,
    experts_from_transformers,
    sliding_windows,
)
from dovetail_kernels.interface.rowwise import Gating

GGUF_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in ("gate", "up", "down")},
}
_GATING = Gating(slope=1.702, limit=7.0, offset=1.0)


class _BiasedMoE(SparseMoE):
    """In safetensors, a gate's row and an up row alternate, and floats are stored transposed."""

    @property
    def _halves(self) -> Tensor:
        """The places of the gate's rows, and those of the up rows."""
        return torch.arange(2 * self.experts.intermediate_size).view(-1, 2).T

    def _gate_and_up(self, expert: str) -> list[StoredRows]:
        rows = 2 * self.experts.intermediate_size
        return [StoredRows(f"{expert}.gate_up_proj", rows, half) for half in self._halves]

    def load(self, loader: WeightLoader) -> None:
        source = loader.source
        count = self.experts.count
        inner = self.experts.intermediate_size
        block, router = find_router(source, self.layer)
        bias = source.take(router.removesuffix("weight") + "bias", count)
        apart = f"{block}.experts.gate_proj" in source

        def take(part: str, rows: int, columns: int, selected: Tensor | None) -> Stack:
            name = f"{block}.experts.{part}_proj"
            transposed = not apart and f"{name}_blocks" not in source
            matrices = source.take_stack(name, count, rows, columns, transposed, selected)
            biases = source.take(f"{name}_bias", count, rows)
            return Stack(matrices, biases if selected is None else biases[:, selected])

        own = self.own_rows
        if apart:
            gate_up = [take(part, inner, self.width, own.inner) for part in ("gate", "up")]
        else:
            halves = self._halves if own.inner is None else self._halves[:, own.inner]
            gate_up = [take("gate_up", 2 * inner, self.width, halves.flatten())]
        down = take("down", self.width, inner, own.outer)
        self._pack(loader, loader.pack_floats(router, count, self.width, bias), gate_up, [down])


def from_transformers(config: ModelConfig, hf: Any) -> CausalLM:
    gating = replace(_GATING, limit=float(getattr(hf, "swiglu_limit", _GATING.limit)))
    gating = replace(gating, slope=float(getattr(hf, "swiglu_alpha", gating.slope)))
    experts = experts_from_transformers(hf, config.intermediate_size)
    return _build(replace(config, gating=gating), experts, sliding_windows(hf), hf.attention_bias)


def from_gguf(config: ModelConfig, header: GGUFHeader) -> CausalLM:
    experts = experts_from_gguf(header, header.count("expert_feed_forward_length"))
    window = header.count("attention.sliding_window")
    windows = [None if index % 2 else window for index in range(config.num_layers)]
    # Older files lack the key that says so.
    rope = replace(config.rope, whole_pairs=False)
    return _build(replace(config, gating=_GATING, rope=rope), experts, windows, bias=True)


def _build(
    config: ModelConfig, experts: Experts, windows: list[int | None], bias: bool
) -> CausalLM:
    def layer(name: str, window: int | None) -> DecoderLayer:
        attention = Attention(
            f"{name}.self_attn", config, qkv_bias=bias, output_bias=bias, window=window, sinks=True
        )
        return DecoderLayer(name, config, attention, _BiasedMoE(name, config, experts))

    return CausalLM(config, [layer(f"model.layers.{i}", each) for i, each in enumerate(windows)])
