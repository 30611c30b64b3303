"""Decodes images on a few threads of its own, and keeps their tiles for a while."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from dovetail_engine import machine
from dovetail_engine.images.layout import ImageLayout
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.images import PromptImage, Size

Tiles = list[np.ndarray]
"""Each is uint8 `[height, width, 3]`."""

_KEPT_BYTES = 256 << 20
_REMEMBERED_IMAGES = 1 << 16
_CORES_PER_DECODE = 4
_MOST_DECODES = 8


class PixelCache:
    """Requests hold only their files, so a long queue takes no memory for pixels.

    Any thread may call it. A `key` names an image with its detail and its request's salt.
    """

    def __init__(self, layout: ImageLayout) -> None:
        self._layout = layout
        threads = min(max(machine.available_cores() // _CORES_PER_DECODE, 2), _MOST_DECODES)
        self._threads = ThreadPoolExecutor(threads, "decode")
        self._lock = threading.Lock()
        self._decoding: dict[bytes, Future[Tiles]] = {}
        self._kept: OrderedDict[bytes, Tiles] = OrderedDict()
        self._kept_bytes = 0
        self._sound: OrderedDict[bytes, None] = OrderedDict()

    def check(self, key: bytes, image: PromptImage) -> None:
        """Raise a `RequestError` if the file is bad. An image of an earlier turn costs nothing."""
        with self._lock:
            if key in self._sound:
                self._sound.move_to_end(key)
                return
        if self.tiles(key, image).exception():
            # The decode may have been another request's, whose error names its own field.
            self._threads.submit(self._decode, image).result()

    def tiles(self, key: bytes, image: PromptImage) -> Future[Tiles]:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                done = Future[Tiles]()
                done.set_result(self._kept[key])
                return done
            if key not in self._decoding:
                self._decoding[key] = self._threads.submit(self._decode_and_keep, key, image)
            return self._decoding[key]

    def _decode_and_keep(self, key: bytes, image: PromptImage) -> Tiles:
        try:
            tiles = self._decode(image)
            self._keep(key, tiles)
            return tiles
        finally:
            with self._lock:
                del self._decoding[key]

    def _decode(self, image: PromptImage) -> Tiles:
        from dovetail_engine.images.files import decode  # A model for text needs no Pillow.

        picture = decode(image.data, image.param)
        grids = self._layout.grids(Size(*picture.size), image.reduction)
        if grids != [run.grid for run in image.runs]:
            raise RequestError.for_field(image.param, "was laid out for another model.")
        return [np.asarray(tile) for tile in self._layout.tiles(picture, image.reduction)]

    def _keep(self, key: bytes, tiles: Tiles) -> None:
        with self._lock:
            self._sound[key] = None
            if len(self._sound) > _REMEMBERED_IMAGES:
                self._sound.popitem(last=False)
            self._kept[key] = tiles
            self._kept_bytes += _bytes_of(tiles)
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= _bytes_of(self._kept.popitem(last=False)[1])


def _bytes_of(tiles: Tiles) -> int:
    return sum(tile.nbytes for tile in tiles)
