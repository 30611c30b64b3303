"""Qwen3.5 and its MoE: one tile of nearly the image's own size, with M-RoPE in the text model."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from dovetail_engine.images.layout import ImageLayout, Spell
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext
from dovetail_engine.layers.norm import HIDDEN, LayerNorm
from dovetail_engine.layers.vision.patches import Patches, axial_angles
from dovetail_engine.layers.vision.tower import Tower, TowerConfig
from dovetail_engine.layers.vision.vit import BlockNames, PatchConvolution, ViTBlock
from dovetail_engine.layers.weights import WeightLoader
from dovetail_engine.models.vision.common import (
    BICUBIC,
    Preprocessing,
    Vision,
    axial_heads,
    check_activation,
    normalisation,
    rope_theta,
)
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.images import Grid, ImageSpec, Size

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_ASPECT = 200
_USUAL_PIXELS = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
_LOW_DETAIL_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class NativeLayout(ImageLayout):
    """Sides are rounded to whole tokens. Each reduction halves the most pixels that it keeps."""

    cell: int
    """The side of a token, in pixels."""
    min_pixels: int
    max_pixels: int

    @property
    def max_reduction(self) -> int:
        lowest = max(self.min_pixels, min(_LOW_DETAIL_TOKENS * self.cell**2, self.max_pixels // 4))
        return max((self.max_pixels // lowest).bit_length() - 1, 0)

    @property
    def most_tokens(self) -> int:
        """Sides that are rounded up can take an image past `max_pixels`."""
        grown = self.min_pixels / self.cell**2
        thinnest = math.sqrt(self.max_pixels / self.cell**2 * _MAX_ASPECT)
        rounded_up = grown + math.sqrt(grown * _MAX_ASPECT) + math.sqrt(grown) + 1
        return math.ceil(max(self.max_pixels / self.cell**2, thinnest, rounded_up))

    def grids(self, size: Size, reduction: int) -> list[Grid]:
        if max(size) / min(size) > _MAX_ASPECT:
            raise ValueError(f"is over {_MAX_ASPECT} times as long as it is wide")
        cell = self.cell
        sides = size.height, size.width
        area = size.width * size.height
        most = self.max_pixels >> reduction
        grid = Grid(*(round(side / cell) for side in sides))
        if grid.tokens * cell**2 > most:
            shrink = math.sqrt(area / most)
            grid = Grid(*(max(math.floor(side / shrink / cell), 1) for side in sides))
        elif grid.tokens * cell**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            grid = Grid(*(math.ceil(side * grow / cell) for side in sides))
        return [grid]

    def text(self, size: Size, reduction: int, spell: Spell) -> str:
        return spell(self.token)

    def tiles(self, image: "Image", reduction: int) -> list["Image"]:
        (grid,) = self.grids(Size(*image.size), reduction)
        return [image.resize((grid.columns * self.cell, grid.rows * self.cell), self.resample)]


def _names(block: str, width: int) -> BlockNames:
    return BlockNames(
        attention_norm=f"{block}.norm1",
        qkv={f"{block}.attn.qkv": 3 * width},
        output=f"{block}.attn.proj",
        mlp_norm=f"{block}.norm2",
        up=f"{block}.mlp.linear_fc1",
        down=f"{block}.mlp.linear_fc2",
    )


def _linear_weights(places: np.ndarray, count: int, side: int) -> np.ndarray:
    """What each of `side` entries adds to these of `count` places, with the ends aligned."""
    source = places.astype(np.float32) * (side - 1) / np.float32(max(count - 1, 1))
    return np.maximum(1 - np.abs(source[:, None] - np.arange(side, dtype=np.float32)), 0)


class QwenTower(Tower):
    def __init__(self, config: TowerConfig, hf: Any) -> None:
        self.config = config
        self._frames = hf.temporal_patch_size
        self._side = math.isqrt(hf.num_position_embeddings)
        self._theta = rope_theta(hf, 10_000.0)
        width = config.hidden_size
        joined = config.patches_per_token * width
        self.convolution = PatchConvolution("visual.patch_embed.proj", config, self._frames)
        self.blocks = [
            ViTBlock(_names(f"visual.blocks.{index}", width), config) for index in range(hf.depth)
        ]
        self.norm = LayerNorm("visual.merger.norm", config)
        self.up = Linear(joined, {"visual.merger.linear_fc1": joined}, bias=True)
        self.down = Linear(joined, {"visual.merger.linear_fc2": config.out_size}, bias=True)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        table = loader.source.take(
            "visual.pos_embed.weight", self._side**2, self.config.hidden_size
        )
        self._positions = loader.pack_tensor(table.T)

    def angles(self, patches: Patches) -> np.ndarray:
        assert self.config.heads is not None
        return axial_angles(patches.rows, patches.columns, self._theta, self.config.heads.dim)

    def embed(self, context: ForwardContext, patches: Patches, x: Tensor) -> None:
        """Resizing the table of positions is a product too, with four weights in each row."""
        frames = np.tile(patches.values, self._frames)
        self.convolution.forward(context, self._pixels(context, frames), x)
        by_row = _linear_weights(patches.rows, patches.grid.rows, self._side)
        by_column = _linear_weights(patches.columns, patches.grid.columns, self._side)
        weights = (by_row[:, :, None] * by_column[:, None, :]).reshape(len(x), -1)
        positions = context.buffer(HIDDEN, x.shape[1])
        context.kernels.linear.matmul(context.upload_rows(weights), self._positions, positions)
        context.kernels.rowwise.scale(x, 1.0, positions)

    def project(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        self.norm.forward(context, x)
        inner = self.up.forward(context, x.view(len(out), -1), "inner")
        context.kernels.rowwise.gelu(inner)
        self.down.write(context, inner, out)


def from_transformers(hf: Any, settings: Preprocessing) -> Vision:
    tower = hf.vision_config
    check_activation(tower.hidden_act)
    if tower.out_hidden_size != hf.text_config.hidden_size:
        raise ModelError("The tower's out_hidden_size is not the text model's hidden_size.")
    pixels = _USUAL_PIXELS | settings.get("size", {})
    layout = NativeLayout(
        marker=hf.image_token_id,
        token=hf.image_token_id,
        resample=settings.get("resample", BICUBIC),
        cell=tower.patch_size * tower.spatial_merge_size,
        min_pixels=max(settings.get("min_pixels", pixels["shortest_edge"]), 1),
        max_pixels=settings.get("max_pixels", pixels["longest_edge"]),
    )
    config = TowerConfig(
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        heads=axial_heads(tower.num_heads, tower.num_heads, tower.hidden_size // tower.num_heads),
        norm_eps=1e-6,
        patch_size=tower.patch_size,
        merge_size=tower.spatial_merge_size,
        out_size=tower.out_hidden_size,
        normalisation=normalisation(settings),
    )
    time, rows, columns = hf.text_config.rope_parameters.get("mrope_section", (11, 11, 10))
    spec = ImageSpec(longest_run=layout.most_tokens, mrope_section=(time, rows, columns))
    return Vision(layout, QwenTower(config, tower), spec)
