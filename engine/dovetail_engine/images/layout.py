"""How a family cuts an image into tiles, and writes them in a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dovetail_engine.protocol.images import Grid, Size

if TYPE_CHECKING:
    from PIL.Image import Image

Spell = Callable[[int], str]
"""Gives the text of a token."""


@dataclass(frozen=True, kw_only=True)
class ImageLayout(ABC):
    """A tile is what a tower reads at once. Tokens are counted from an image's size alone.

    A `reduction` of 0 is what transformers' processor does. Each further step gives fewer tokens.
    """

    marker: int
    """The token that the chat template writes for an image, and that `text` replaces."""
    token: int
    """The placeholder, whose embedding the features replace."""
    resample: int
    """Pillow's filter."""

    @property
    @abstractmethod
    def max_reduction(self) -> int: ...

    @abstractmethod
    def grids(self, size: Size, reduction: int) -> list[Grid]:
        """Each tile's tokens. A `ValueError` has a phrase for a size that cannot be read."""

    @abstractmethod
    def text(self, size: Size, reduction: int, spell: Spell) -> str:
        """The image's part of the prompt, with a single placeholder for each tile."""

    @abstractmethod
    def tiles(self, image: "Image", reduction: int) -> list["Image"]:
        """The pixels of each of `grids`."""
