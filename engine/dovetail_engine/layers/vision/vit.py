"""The parts of a plain vision transformer, and SigLIP, which is made of them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN, LayerNorm
from dovetail_engine.layers.stored_rows import Outputs
from dovetail_engine.layers.vision.patches import Patches
from dovetail_engine.layers.vision.tower import Tower, TowerBlock, TowerConfig, add_table_rows
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface.attention import Rotary


class PatchConvolution(Module):
    """A convolution whose stride is its size is one matrix."""

    def __init__(self, name: str, config: TowerConfig, frames: int | None = None) -> None:
        """One that was made for video takes the values of several `frames`, side by side."""
        self._name = name
        side = config.patch_size
        self._shape = config.hidden_size, 3, *([frames] if frames else []), side, side

    def load(self, loader: WeightLoader) -> None:
        kernel = loader.source.take(f"{self._name}.weight", *self._shape)
        bias = loader.source.take(f"{self._name}.bias", len(kernel))
        self._weight = loader.pack_tensor(kernel.movedim(1, -1).flatten(1), bias)

    def forward(self, context: ForwardContext, pixels: Tensor, out: Tensor) -> None:
        context.kernels.linear.matmul(pixels, self._weight, out)


class BlockNames(NamedTuple):
    attention_norm: str
    qkv: Outputs
    output: str
    mlp_norm: str
    up: str
    down: str


class ViTBlock(TowerBlock):
    """`x += attention(norm(x))`, then `x += down(gelu(up(norm(x))))`, with biases throughout."""

    def __init__(self, names: BlockNames, config: TowerConfig) -> None:
        width = config.hidden_size
        inner = config.intermediate_size
        self.attention_norm = LayerNorm(names.attention_norm, config)
        self.qkv = Linear(width, names.qkv, bias=True)
        self.output = Linear(width, {names.output: width}, bias=True)
        self.mlp_norm = LayerNorm(names.mlp_norm, config)
        self.up = Linear(width, {names.up: inner}, bias=True)
        self.down = Linear(inner, {names.down: width}, bias=True)

    def cache_rows(
        self,
        context: ForwardContext,
        x: Tensor,
        qkv: Tensor,
        cache: LayerCache,
        angles: Tensor | None,
    ) -> None:
        hidden = context.buffer(HIDDEN, x.shape[1])
        self.attention_norm.forward(context, x, out=hidden)
        self.qkv.write(context, hidden, qkv)
        context.kernels.attention.rope_and_cache(qkv, Rotary(angles), cache.batch, cache.buffer)

    def finish(self, context: ForwardContext, x: Tensor, qkv: Tensor, cache: LayerCache) -> None:
        kernels = context.kernels
        attended = context.buffer("attended", x.shape[1])
        kernels.attention.attend(qkv, cache.batch, cache.buffer, None, attended)
        hidden = self.output.forward(context, attended, HIDDEN)
        self.mlp_norm.forward(context, x, add=hidden, out=hidden)
        inner = self.up.forward(context, hidden, "inner")
        kernels.rowwise.gelu(inner, tanh=True)
        kernels.rowwise.scale(x, 1.0, self.down.forward(context, inner, HIDDEN))


def _siglip_names(layer: str, width: int) -> BlockNames:
    return BlockNames(
        attention_norm=f"{layer}.layer_norm1",
        qkv={f"{layer}.self_attn.{part}_proj": width for part in "qkv"},
        output=f"{layer}.self_attn.out_proj",
        mlp_norm=f"{layer}.layer_norm2",
        up=f"{layer}.mlp.fc1",
        down=f"{layer}.mlp.fc2",
    )


class Siglip(Tower):
    """It reads squares of `side` patches. A family adds the projection, after `norm`."""

    def __init__(self, config: TowerConfig, num_layers: int, side: int) -> None:
        self.config = config
        self._side = side
        self.convolution = PatchConvolution("vision_tower.embeddings.patch_embedding", config)
        layers = (f"vision_tower.encoder.layers.{index}" for index in range(num_layers))
        self.blocks = [ViTBlock(_siglip_names(name, config.hidden_size), config) for name in layers]
        self.norm = LayerNorm("vision_tower.post_layernorm", config)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        name = "vision_tower.embeddings.position_embedding.weight"
        self._positions = loader.pack_floats(name, self._side**2, self.config.hidden_size)
        loader.source.discard("vision_tower.head.", "vision_tower.embeddings.position_ids")

    def embed(self, context: ForwardContext, patches: Patches, x: Tensor) -> None:
        self.convolution.forward(context, self._pixels(context, patches.values), x)
        places = patches.rows * np.int32(self._side) + patches.columns
        add_table_rows(context, self._positions, places, x)
