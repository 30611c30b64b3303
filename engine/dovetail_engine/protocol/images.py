"""A prompt's images, and what the engine needs to know of a model that reads them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Size(NamedTuple):
    """In pixels, of an image that is upright."""

    width: int
    height: int


class Grid(NamedTuple):
    """The tokens of one tile, which lie in the prompt row by row."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ImageRun(NamedTuple):
    """Adjacent placeholders in a prompt. The features of one tile take their place."""

    start: int
    grid: Grid

    @property
    def end(self) -> int:
        return self.start + self.grid.tokens


@dataclass(frozen=True)
class PromptImage:
    """An image travels as its file, and is decoded only by an engine that lacks its features."""

    data: bytes = field(repr=False)
    digest: bytes
    """The SHA-256 of `data`."""
    reduction: int
    """How many steps its detail is below the model's full detail."""
    runs: tuple[ImageRun, ...]
    param: str
    """Its place in the request, for an error to name."""


class KeyedRun(NamedTuple):
    run: ImageRun
    key: bytes
    """A digest of all that decides the run's features, apart from the weights."""


TwoWayLayers = Literal["none", "sliding", "all"]


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """How a text model's layers treat the rows of an image."""

    longest_run: int
    two_way: TwoWayLayers = "none"
    """The layers in which a run's tokens also see the later ones of that run."""
    mrope_section: tuple[int, ...] = ()
    """Under M-RoPE, how many frequencies follow the time, the row and the column."""
    pad_token: int | None = None
    """What those rows look up in a table of per-layer embeddings."""
