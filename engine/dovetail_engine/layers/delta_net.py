"""The gated delta net, a layer that keeps a recurrent state in place of keys and values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dovetail_engine.cache.specs import RecurrentSpec
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN
from dovetail_engine.layers.weights import WeightLoader
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.interface.blocks import PendingNorm
from dovetail_kernels.interface.recurrent import (
    MAX_DELTA_DIM,
    TAPS,
    DeltaShape,
    DeltaWeights,
    StateBatch,
)


class LayerState(NamedTuple):
    """One layer's recurrent states, and which of them this step's sequences use."""

    states: Any
    """`DeltaStates` for a `RecurrentSpec`, and a tensor for a `HistorySpec`."""
    batch: StateBatch


def check_shape(shape: DeltaShape, taps: int) -> None:
    if taps != TAPS:
        raise ModelError(f"A delta net's convolution must have {TAPS} taps, not {taps}.")
    if shape.value_heads % shape.key_heads or max(shape.key_dim, shape.value_dim) > MAX_DELTA_DIM:
        raise ModelError(
            f"A delta net with {shape.value_heads} value heads of size {shape.value_dim} on "
            f"{shape.key_heads} key heads of size {shape.key_dim} is not supported: the counts "
            f"must divide, and the sizes must be at most {MAX_DELTA_DIM}."
        )


class GatedDeltaNet(Module):
    _weights: DeltaWeights

    def __init__(
        self, name: str, config: ModelConfig, shape: DeltaShape, inputs: Mapping[str, int]
    ) -> None:
        """`inputs` has the name and width of each stored projection, in the order of `shape`."""
        self._name = name
        self._shape = shape
        self._eps = config.norm_eps
        parts = {f"{name}.{part}": width for part, width in inputs.items()}
        outputs = {f"{name}.out_proj": config.hidden_size}
        # An adapter has the value heads in transformers' order, and not in GGUF's.
        adaptable = not (shape.tiled and shape.value_heads > shape.key_heads)
        self.input = Linear(config.hidden_size, parts, bias=False, adaptable=adaptable)
        self.output = Linear(shape.out_width, outputs, bias=False, adaptable=adaptable)

    @property
    def cache_spec(self) -> RecurrentSpec:
        return RecurrentSpec(self._shape)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        name = self._name
        shape = self._shape
        if f"{name}.rates" in loader.source:  # llama.cpp's converter has worked them out.
            rates = loader.vector(f"{name}.rates", shape.value_heads)
            taps = loader.vector(f"{name}.conv1d.weight", shape.channels, TAPS)
        else:
            # The last bit of torch's fp32 exponential could depend on the processor.
            rates = -loader.vector(f"{name}.A_log", shape.value_heads).double().exp().float()
            taps = loader.vector(f"{name}.conv1d.weight", shape.channels, 1, TAPS)[:, 0]
        biases = loader.vector(f"{name}.dt_bias", shape.value_heads)
        norm = loader.vector(f"{name}.norm.weight", shape.value_dim)
        taps = loader.keep(taps.T.contiguous())
        self._weights = DeltaWeights(taps, loader.keep(rates), biases, norm, self._eps)

    def forward(self, context: ForwardContext, x: PendingNorm, cache: LayerState) -> Tensor:
        projected = self.input.forward(context, x, "delta_inputs")
        scratch = context.buffer("delta_scratch", self._shape.scratch_width, torch.float32)
        out = context.buffer("attended", self._shape.out_width)
        context.kernels.recurrent.delta_net(
            projected, self._weights, cache.batch, cache.states, scratch, out
        )
        return self.output.forward(context, out, HIDDEN)
