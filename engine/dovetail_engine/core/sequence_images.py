"""Where a sequence's images lie, and the keys under which their parts are cached."""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from dovetail_engine.protocol.images import ImageRun, KeyedRun, PromptImage
from dovetail_engine.protocol.request import Request


class PromptTile(NamedTuple):
    run: ImageRun
    key: bytes
    """That of its features."""
    image: PromptImage
    image_key: bytes
    """That of its image's pixels."""
    number: int
    """Its place among its image's tiles."""


def _digest(parent: bytes, *values: object) -> bytes:
    return hashlib.sha256(parent + json.dumps(values).encode()).digest()


def image_key(request: Request, image: PromptImage) -> bytes:
    """It has the salt, so no request can tell by its speed what another tenant has sent."""
    grids = [run.grid for run in image.runs]
    return _digest(image.digest, request.params.cache_salt or "", image.reduction, grids)


class SequenceImages:
    def __init__(self, request: Request, tower_adapter: str = "") -> None:
        """`tower_adapter` is the digest of the request's adapter, if that changes the tower."""
        self._tiles: list[PromptTile] = []
        for image in request.images:
            pixels = image_key(request, image)
            for index, run in enumerate(image.runs):
                key = _digest(pixels, index, tower_adapter)
                self._tiles.append(PromptTile(run, key, image, pixels, index))
        self._ends = [tile.run.end for tile in self._tiles]
        self.end = max(self._ends, default=0)
        self.runs = [KeyedRun(tile.run, tile.key) for tile in self._tiles]

    def __bool__(self) -> bool:
        return bool(self._tiles)

    def between(self, start: int, end: int) -> Iterator[PromptTile]:
        """The tiles that have a token at any of these positions."""
        later = range(bisect.bisect_right(self._ends, start), len(self._tiles))
        tiles = map(self._tiles.__getitem__, later)
        return itertools.takewhile(lambda tile: tile.run.start < end, tiles)

    def run_at(self, position: int) -> ImageRun | None:
        return next((tile.run for tile in self.between(position, position + 1)), None)

    def keys_between(self, start: int, end: int) -> bytes:
        """What a page's hash needs beside its tokens, which are the same for every image."""
        tiles = self.between(start, end)
        return b"".join(tile.key + tile.run.start.to_bytes(8) for tile in tiles)
