"""Gemma 3: one square for SigLIP, whose tokens see each other in every layer of the text model."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dovetail_engine.images.layout import ImageLayout, Spell
from dovetail_engine.layers.module import ForwardContext
from dovetail_engine.layers.norm import RMSNorm
from dovetail_engine.layers.vision.tower import TowerConfig
from dovetail_engine.layers.vision.vit import Siglip
from dovetail_engine.layers.weights import WeightLoader
from dovetail_engine.models.vision.common import BILINEAR, Preprocessing, Vision, siglip_config
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.images import Grid, ImageSpec, Size

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class SquareLayout(ImageLayout):
    """Every image is stretched to one square. The marker is also the token that opens it."""

    closer: int
    side: int
    grid: Grid

    @property
    def max_reduction(self) -> int:
        return 0

    def grids(self, size: Size, reduction: int) -> list[Grid]:
        return [self.grid]

    def text(self, size: Size, reduction: int, spell: Spell) -> str:
        return f"\n\n{spell(self.marker)}{spell(self.token)}{spell(self.closer)}\n\n"

    def tiles(self, image: "Image", reduction: int) -> list["Image"]:
        return [image.resize((self.side, self.side), self.resample)]


class AveragingSiglip(Siglip):
    def __init__(self, config: TowerConfig, num_layers: int, side: int) -> None:
        super().__init__(config, num_layers, side)
        name = "multi_modal_projector.mm_soft_emb_norm"
        self.token_norm = RMSNorm(name, replace(config, norm_offset=1.0))

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        name = "multi_modal_projector.mm_input_projection_weight"
        stored = loader.source.take(name, self.config.hidden_size, self.config.out_size)
        self._projection = loader.pack_tensor(stored.T)

    def project(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        self.norm.forward(context, x)
        tokens = self.token_norm.forward(context, self._average(context, x))
        context.kernels.linear.matmul(tokens, self._projection, out)


def from_transformers(hf: Any, settings: Preprocessing) -> Vision:
    pixels = hf.vision_config.image_size
    side = pixels // hf.vision_config.patch_size
    tokens = math.isqrt(hf.mm_tokens_per_image)
    if settings.get("do_pan_and_scan"):
        raise ModelError("The processor's do_pan_and_scan is not supported.")
    if any(settings.get("size", {}).get(name, pixels) != pixels for name in ("width", "height")):
        raise ModelError("The processor's size is not the tower's image_size.")
    if tokens**2 != hf.mm_tokens_per_image or side % tokens:
        raise ModelError("mm_tokens_per_image is not a square that divides the tower's patches.")
    layout = SquareLayout(
        marker=hf.boi_token_index,
        token=hf.image_token_index,
        closer=hf.eoi_token_index,
        resample=settings.get("resample", BILINEAR),
        side=pixels,
        grid=Grid(tokens, tokens),
    )
    config = siglip_config(hf, settings, side // tokens)
    tower = AveragingSiglip(config, hf.vision_config.num_hidden_layers, side)
    return Vision(layout, tower, ImageSpec(longest_run=layout.grid.tokens, two_way="all"))
