"""Gemma 4: one tile of a fixed area, in the image's own shape. The 12B's tower has no blocks."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from dovetail_engine.images.layout import ImageLayout, Spell
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import LayerNorm
from dovetail_engine.layers.vision.clipped import ClippedBlock
from dovetail_engine.layers.vision.patches import Normalisation, Patches, axial_angles
from dovetail_engine.layers.vision.tower import Tower, TowerConfig, add_table_rows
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
from dovetail_kernels.interface.rowwise import Norm

if TYPE_CHECKING:
    from PIL.Image import Image

_TOKEN_BUDGETS = 70, 140, 280, 560, 1120
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class AreaLayout(ImageLayout):
    """An image is scaled to at most `budget` tokens. Each reduction halves that."""

    opener: int
    closer: int
    cell: int
    """The side of a token, in pixels."""
    budget: int

    @property
    def max_reduction(self) -> int:
        return _TOKEN_BUDGETS.index(self.budget)

    def grids(self, size: Size, reduction: int) -> list[Grid]:
        budget = self.budget >> reduction
        factor = math.sqrt(budget * self.cell**2 / (size.width * size.height))
        rows = math.floor(factor * size.height / self.cell)
        columns = math.floor(factor * size.width / self.cell)
        if rows and columns:
            return [Grid(rows, columns)]
        length = min(max(size) // min(size), budget)
        return [Grid(length, 1) if rows else Grid(1, length)]

    def text(self, size: Size, reduction: int, spell: Spell) -> str:
        return f"{spell(self.opener)}{spell(self.token)}{spell(self.closer)}"

    def tiles(self, image: "Image", reduction: int) -> list["Image"]:
        (grid,) = self.grids(Size(*image.size), reduction)
        return [image.resize((grid.columns * self.cell, grid.rows * self.cell), self.resample)]


class _Positions(Module):
    """A table for a patch's column and one for its row, which are stored as one tensor."""

    def __init__(self, name: str, shape: tuple[int, int, int], axis: int) -> None:
        self._name = name
        self._shape = shape
        self._axis = axis

    def load(self, loader: WeightLoader) -> None:
        by_column, by_row = loader.source.take(self._name, *self._shape).unbind(self._axis)
        self._by_column = loader.pack_tensor(by_column)
        self._by_row = loader.pack_tensor(by_row)

    def add(self, context: ForwardContext, patches: Patches, x: Tensor) -> None:
        add_table_rows(context, self._by_column, patches.columns, x)
        add_table_rows(context, self._by_row, patches.rows, x)


class _Embedder(Module):
    """An RMSNorm with no weight, and a matrix."""

    def __init__(self, config: TowerConfig, eps: float) -> None:
        self._eps = eps
        outputs = {"embed_vision.embedding_projection": config.out_size}
        self.linear = Linear(config.hidden_size, outputs, bias=False)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._norm = Norm(loader.ones(self.linear.in_features), self._eps)

    def write(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        context.kernels.rowwise.rms_norm(x, self._norm, x)
        self.linear.write(context, x, out)


class GemmaTower(Tower):
    def __init__(self, config: TowerConfig, hf: Any) -> None:
        self.config = config
        self._theta = rope_theta(hf, 100.0)
        self._standardises = hf.standardize
        width = config.hidden_size
        embedder = "vision_tower.patch_embedder"
        self.input = Linear(config.patch_values, {f"{embedder}.input_proj": width}, bias=False)
        shape = 2, hf.position_embedding_size, width
        self.positions = _Positions(f"{embedder}.position_embedding_table", shape, axis=0)
        self.blocks = [
            ClippedBlock(f"vision_tower.encoder.layers.{index}", config, hf.use_clipped_linears)
            for index in range(hf.num_hidden_layers)
        ]
        # The tokens are to be multiplied by √width. Right before a norm, that only shrinks its eps.
        eps = config.norm_eps if hf.standardize else config.norm_eps / width
        self.projection = _Embedder(config, eps)

    def load(self, loader: WeightLoader) -> None:
        """`(x * √width - std_bias) * std_scale` is one step, as its parts could overflow fp16."""
        super().load(loader)
        width = self.config.hidden_size
        if self._standardises:
            scale = loader.vector("vision_tower.std_scale", width)
            self._shift = loader.vector("vision_tower.std_bias", width).mul_(-scale)
            self._scale = scale.mul_(width**0.5)

    def angles(self, patches: Patches) -> np.ndarray:
        assert self.config.heads is not None
        return axial_angles(patches.columns, patches.rows, self._theta, self.config.heads.dim)

    def embed(self, context: ForwardContext, patches: Patches, x: Tensor) -> None:
        self.input.write(context, self._pixels(context, patches.values), x)
        self.positions.add(context, patches, x)

    def project(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        tokens = self._average(context, x)
        if self._standardises:
            context.kernels.rowwise.affine(tokens, self._scale, self._shift)
        self.projection.write(context, tokens, out)


class BlocklessTower(Tower):
    """A patch is a whole token."""

    def __init__(self, config: TowerConfig, hf: Any) -> None:
        self.config = config
        width = config.hidden_size
        norms = replace(config, norm_eps=_LAYER_NORM_EPS)
        self.pixel_norm = LayerNorm("embed_vision.patch_ln1", norms, config.patch_values)
        self.input = Linear(config.patch_values, {"embed_vision.patch_dense": width}, bias=True)
        self.patch_norm = LayerNorm("embed_vision.patch_ln2", norms)
        shape = hf.mm_posemb_size, 2, width
        self.positions = _Positions("embed_vision.pos_embedding", shape, axis=1)
        self.position_norm = LayerNorm("embed_vision.pos_norm", norms)
        self.projection = _Embedder(config, config.norm_eps)

    def embed(self, context: ForwardContext, patches: Patches, x: Tensor) -> None:
        pixels = self._pixels(context, patches.values)
        self.pixel_norm.forward(context, pixels)
        self.patch_norm.forward(context, self.input.write(context, pixels, x))
        self.positions.add(context, patches, x)
        self.position_norm.forward(context, x)

    def project(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        self.projection.write(context, x, out)


def _centred(pixels: Normalisation) -> Normalisation:
    """The same, followed by `2 * (value - 0.5)`."""
    mean = tuple(mean + std / 2 for mean, std in zip(pixels.mean, pixels.std, strict=True))
    return Normalisation(pixels.rescale, mean, tuple(std / 2 for std in pixels.std))


def _tower(hf: Any, pixels: Normalisation, budget: int) -> Tower:
    tower = hf.vision_config
    blockless = hf.model_type == "gemma4_unified"
    places = tower.mm_posemb_size if blockless else tower.position_embedding_size
    merge_size = 1 if blockless else tower.pooling_kernel_size
    if places < budget * merge_size:
        raise ModelError(f"The tower's tables of positions are too short for {budget} tokens.")
    config = TowerConfig(
        hidden_size=tower.mm_embed_dim if blockless else tower.hidden_size,
        norm_eps=float(tower.rms_norm_eps),
        patch_size=tower.patch_size * tower.pooling_kernel_size // merge_size,
        merge_size=merge_size,
        out_size=hf.text_config.hidden_size,
        normalisation=pixels if blockless else _centred(pixels),
    )
    if blockless:
        return BlocklessTower(config, tower)
    check_activation(tower.hidden_activation)
    heads = axial_heads(tower.num_attention_heads, tower.num_key_value_heads, tower.head_dim)
    return GemmaTower(
        replace(config, heads=heads, intermediate_size=tower.intermediate_size), tower
    )


def from_transformers(hf: Any, settings: Preprocessing) -> Vision:
    if (budget := settings.get("max_soft_tokens", 280)) not in _TOKEN_BUDGETS:
        raise ModelError(f"The processor's max_soft_tokens must be one of {_TOKEN_BUDGETS}.")
    layout = AreaLayout(
        marker=hf.image_token_id,
        token=hf.image_token_id,
        opener=hf.boi_token_id,
        closer=hf.eoi_token_id,
        resample=settings.get("resample", BICUBIC),
        cell=hf.vision_config.patch_size * hf.vision_config.pooling_kernel_size,
        budget=budget,
    )
    spec = ImageSpec(
        longest_run=budget,
        two_way="sliding" if hf.text_config.use_bidirectional_attention == "vision" else "none",
        pad_token=hf.text_config.pad_token_id,
    )
    return Vision(layout, _tower(hf, normalisation(settings, normalises=False), budget), spec)
