"""The gated delta net, a layer that keeps a recurrent state in place of keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dovetail_engine.cache.specs import RecurrentSpec
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN
from dovetail_engine.layers.share import Share, deals_out, rows_of_heads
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
from dovetail_kernels.interface.runtime import Bounds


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


class _OwnHeads(NamedTuple):
    """A rank's heads, by their numbers in the whole layer."""

    keys: Tensor
    values: Tensor
    runs: int = 1
    """The value heads are so many runs, each of which is gathered with the other ranks'."""

    @classmethod
    def of(cls, shape: DeltaShape, share: Share) -> "_OwnHeads":
        keys = share.heads(shape.key_heads)
        values = share.heads(shape.value_heads)
        if not shape.tiled:
            return cls(keys, values)
        if shape.key_heads % share.size:  # Each value head gets a copy of its key head.
            return cls(values % shape.key_heads, values)
        tiles = torch.arange(shape.value_heads).view(-1, shape.key_heads)
        return cls(keys, tiles[:, keys].flatten(), runs=len(tiles))

    def channels(self, shape: DeltaShape) -> Tensor:
        """Their queries, keys and values among the convolution's channels."""
        queries_and_keys = torch.cat([self.keys, shape.key_heads + self.keys])
        values = rows_of_heads(self.values, shape.value_dim, shape.channels - shape.out_width)
        return torch.cat([rows_of_heads(queries_and_keys, shape.key_dim), values])

    def fused_rows(self, shape: DeltaShape) -> Tensor:
        gates = rows_of_heads(self.values, shape.value_dim, shape.channels)
        b = shape.channels + shape.out_width + self.values
        return torch.cat([self.channels(shape), gates, b, shape.value_heads + b])


class GatedDeltaNet(Module):
    _weights: DeltaWeights

    def __init__(
        self, name: str, config: ModelConfig, shape: DeltaShape, inputs: Mapping[str, int]
    ) -> None:
        """`inputs` has the name and width of each stored projection, in the order of `shape`."""
        self._name = name
        self._whole_shape = shape
        self._shape = shape
        """That of the heads that it holds, which `split` makes fewer."""
        self._own: _OwnHeads | None = None
        self._bounds: Bounds | None = None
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

    def can_split(self, size: int) -> bool:
        shape = self._shape
        return deals_out(size, shape.value_heads, shape.key_heads) and super().can_split(size)

    def split(self, share: Share) -> None:
        whole = self._whole_shape
        self._own = own = _OwnHeads.of(whole, share)
        self._shape = replace(whole, key_heads=len(own.keys), value_heads=len(own.values))
        self._bounds = share.even_bounds(self._shape.out_width // own.runs)
        self.input.keep_outputs(own.fused_rows(whole))
        self.output.split(share)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        name = self._name
        shape = self._whole_shape
        if f"{name}.rates" in loader.source:  # llama.cpp's converter has worked them out.
            rates = loader.vector(f"{name}.rates", shape.value_heads)
            taps = loader.vector(f"{name}.conv1d.weight", shape.channels, TAPS)
        else:
            # The last bit of torch's fp32 exponential could depend on the processor.
            rates = -loader.vector(f"{name}.A_log", shape.value_heads).double().exp().float()
            taps = loader.vector(f"{name}.conv1d.weight", shape.channels, 1, TAPS)[:, 0]
        biases = loader.vector(f"{name}.dt_bias", shape.value_heads)
        if own := self._own:
            taps = taps[own.channels(shape)]
            rates = rates[own.values]
            biases = loader.keep_some(biases, own.values)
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
        if own := self._own:
            runs = out.view(len(out) * own.runs, -1)
            out = context.gather(runs, self._bounds).view(len(out), -1)
        return self.output.forward(context, out, HIDDEN)
