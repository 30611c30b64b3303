"""Idefics3 and SmolVLM: square tiles and an overview, each read by SigLIP on its own."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dovetail_engine.images.layout import ImageLayout, Spell
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext
from dovetail_engine.layers.vision.tower import TowerConfig
from dovetail_engine.layers.vision.vit import Siglip
from dovetail_engine.models.vision.common import LANCZOS, Preprocessing, Vision, siglip_config
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.images import Grid, ImageSpec, Size

if TYPE_CHECKING:
    from PIL.Image import Image

_BORDER = "<fake_token_around_image>"
_LONGEST_EDGE = 4096


@dataclass(frozen=True, kw_only=True)
class TiledLayout(ImageLayout):
    """Each reduction takes one tile off the longer side."""

    longest_edge: int
    tile: int
    grid: Grid
    splits: bool

    @property
    def max_reduction(self) -> int:
        return math.ceil(self.longest_edge / self.tile) - 1 if self.splits else 0

    def grids(self, size: Size, reduction: int) -> list[Grid]:
        return [self.grid] * (self._cuts(size, reduction).tokens + 1)

    def text(self, size: Size, reduction: int, spell: Spell) -> str:
        cuts = self._cuts(size, reduction)
        placeholder = spell(self.token)
        lines = [
            "".join(
                f"{_BORDER}<row_{row + 1}_col_{column + 1}>{placeholder}"
                for column in range(cuts.columns)
            )
            for row in range(cuts.rows)
        ]
        overview = f"{_BORDER}<global-img>{placeholder}{_BORDER}"
        return "\n".join([*lines, "", overview]) if lines else overview

    def tiles(self, image: "Image", reduction: int) -> list["Image"]:
        side = self.tile
        size = Size(*image.size)
        cuts = self._cuts(size, reduction)
        image = image.resize(self._scaled(size, reduction), self.resample)
        if cuts.tokens:
            image = image.resize((cuts.columns * side, cuts.rows * side), self.resample)
        pieces = [
            image.crop((left, top, left + side, top + side))
            for top in range(0, cuts.rows * side, side)
            for left in range(0, cuts.columns * side, side)
        ]
        return [*pieces, image.resize((side, side), self.resample)]

    def _scaled(self, size: Size, reduction: int) -> Size:
        """The longer side gets the longest edge, and the other is made even."""
        edge = max(self.longest_edge - reduction * self.tile, min(self.tile, self.longest_edge))
        width, height = _with_longer_side(size, edge)
        if size.width >= size.height:
            return Size(width, max(height + height % 2, 1))
        return Size(max(width + width % 2, 1), height)

    def _cuts(self, size: Size, reduction: int) -> Grid:
        """The rows and columns of tiles. There are none if the overview shows it all."""
        scaled = self._scaled(size, reduction)
        stretched = _with_longer_side(scaled, math.ceil(max(scaled) / self.tile) * self.tile)
        columns, rows = (max(math.ceil(side / self.tile), 1) for side in stretched)
        return Grid(rows, columns) if self.splits and rows * columns > 1 else Grid(0, 0)


def _with_longer_side(size: Size, edge: int) -> Size:
    aspect = size.width / size.height
    return Size(edge, int(edge / aspect)) if aspect >= 1 else Size(int(edge * aspect), edge)


class JoiningSiglip(Siglip):
    """The patches of a token are joined into one vector, which one matrix projects."""

    def __init__(self, config: TowerConfig, num_layers: int, side: int) -> None:
        super().__init__(config, num_layers, side)
        joined = config.patches_per_token * config.hidden_size
        outputs = {"connector.modality_projection.proj": config.out_size}
        self.projection = Linear(joined, outputs, bias=False)

    def project(self, context: ForwardContext, x: Tensor, out: Tensor) -> None:
        self.norm.forward(context, x)
        self.projection.write(context, x.view(len(out), -1), out)


def from_transformers(hf: Any, settings: Preprocessing) -> Vision:
    tile = hf.vision_config.image_size
    side = tile // hf.vision_config.patch_size
    edge = settings.get("size", {}).get("longest_edge", 4 * tile)
    if settings.get("max_image_size", {}).get("longest_edge", tile) != tile:
        raise ModelError("The processor's max_image_size is not the tower's image_size.")
    if not 0 < edge <= _LONGEST_EDGE:
        raise ModelError(f"The processor's longest_edge must be from 1 to {_LONGEST_EDGE}.")
    layout = TiledLayout(
        marker=hf.image_token_id,
        token=hf.image_token_id,
        resample=settings.get("resample", LANCZOS),
        longest_edge=edge,
        tile=tile,
        grid=Grid(side // hf.scale_factor, side // hf.scale_factor),
        splits=settings.get("do_image_splitting", True),
    )
    config = siglip_config(hf, settings, hf.scale_factor)
    tower = JoiningSiglip(config, hf.vision_config.num_hidden_layers, side)
    return Vision(layout, tower, ImageSpec(longest_run=layout.grid.tokens))
