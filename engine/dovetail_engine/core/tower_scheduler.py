"""Decides which tile the vision tower reads next, and which features the worker keeps."""

import concurrent.futures
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from dovetail_engine.core.pacing import PREFILL_SECONDS
from dovetail_engine.core.sequence import Sequence, priority_of
from dovetail_engine.core.sequence_images import PromptTile
from dovetail_engine.images.pixels import PixelCache, Tiles
from dovetail_engine.protocol.step import TowerInput, TowerOutput
from dovetail_engine.telemetry.metrics import EngineMetrics

_DECODED_AHEAD = 4
"""So many of the sequences that are next for the tower hold their images' pixels."""
_IDLE_SECONDS = 0.02


class Failure(NamedTuple):
    sequence: Sequence
    message: str


class TowerScheduler:
    """A tile is read once a step could reach it. Until then, its sequence stops short of it.

    The tower runs for `PREFILL_SECONDS` between two steps. Sequences of one priority take turns
    with it, an image at a time.
    """

    def __init__(
        self,
        run_tower: Callable[[TowerInput], TowerOutput],
        pixels: PixelCache,
        *,
        feature_rows: int,
        lookahead: int,
        metrics: EngineMetrics,
    ) -> None:
        self._run_tower = run_tower
        self._pixels = pixels
        self._feature_rows = feature_rows
        self._lookahead = lookahead
        self._metrics = metrics
        self.readers: dict[Sequence, None] = {}
        """The running sequences that have an image ahead of them, in the order of their turns."""
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # Each one's rows, oldest first.
        self._cached_rows = 0
        self._evicted: list[bytes] = []  # The worker has yet to hear of these.
        self._reading: bytes | None = None  # The tile that the worker has begun.
        self._decodes: dict[bytes, Future[Tiles]] = {}

    def add(self, sequence: Sequence) -> None:
        if sequence.images:
            self.readers[sequence] = None

    def release(self, sequence: Sequence) -> None:
        self.readers.pop(sequence, None)
        if not self.readers:
            self._decodes = {}

    def forget_features(self) -> None:
        self._evicted += self._cached
        self._cached.clear()
        self._cached_rows = 0
        self._reading = None

    def limit(self, sequence: Sequence) -> int:
        """How many more of its tokens can be computed with the features that there are."""
        missing = self._first_missing(sequence)
        if missing is None:
            return sequence.behind
        return max(missing.run.start - sequence.progress.scheduled, 0)

    def note_use(self, chosen: Mapping[Sequence, int]) -> None:
        """A step is about to compute these tokens, so their features are the last to be dropped."""
        for sequence in self.readers:
            start = sequence.progress.scheduled
            if count := chosen.get(sequence):
                for tile in sequence.images.between(start, start + count):
                    self._cached.move_to_end(tile.key)

    def run(self, adapter_slot: Callable[[Sequence], int | None]) -> Iterator[Failure]:
        """Give the tower its turn. `adapter_slot` gives -1 for no adapter, or None if that failed.

        The caller must end each sequence that has failed before it takes the next.
        """
        deadline = time.monotonic() + PREFILL_SECONDS
        while (seconds := deadline - time.monotonic()) > 0 and (chosen := self._choose()):
            sequence, tile = chosen
            if (adapter := adapter_slot(sequence)) is None:
                continue
            pixels = None
            if tile.key != self._reading:
                try:
                    pixels = self._begin(tile)
                except Exception as error:  # It was decoded once, so memory must have run out.
                    yield Failure(sequence, f"An image could not be decoded: {error!r:.200}")
                    continue
            evicted = self._evicted
            self._evicted = []
            output = self._run_tower(TowerInput(tile.key, pixels, adapter, seconds, evicted))
            if output.error:
                self._reading = None
                yield Failure(sequence, output.error)
            elif output.done:
                self._finish(sequence, tile)

    def wait(self) -> None:
        """With no step to run, wait a moment for an image that is being decoded."""
        if self._reading is None:
            decoding = [future for future in self._decodes.values() if not future.done()]
            concurrent.futures.wait(decoding, _IDLE_SECONDS, concurrent.futures.FIRST_COMPLETED)

    def _upcoming(self, sequence: Sequence) -> Iterator[PromptTile]:
        start = sequence.progress.scheduled
        return sequence.images.between(start, start + self._lookahead)

    def _first_missing(self, sequence: Sequence) -> PromptTile | None:
        return next((t for t in self._upcoming(sequence) if t.key not in self._cached), None)

    def _choose(self) -> tuple[Sequence, PromptTile] | None:
        for sequence in [s for s in self.readers if s.progress.scheduled >= s.images.end]:
            self.release(sequence)
        wanted = [
            (sequence, tile)
            for sequence in sorted(self.readers, key=priority_of)
            if not sequence.finished and (tile := self._first_missing(sequence))
        ]
        for sequence, tile in wanted:
            if tile.key == self._reading:
                return sequence, tile
        self._reading = None
        if not (foremost := wanted[:_DECODED_AHEAD]):
            return None
        self._decodes = {
            tile.image_key: self._decodes.get(tile.image_key)
            or self._pixels.tiles(tile.image_key, tile.image)
            for _, tile in foremost
        }
        for sequence, tile in foremost:
            if self._decodes[tile.image_key].done():
                return (sequence, tile) if self._make_room(tile.run.grid.tokens) else None
        return None

    def _make_room(self, rows: int) -> bool:
        """Features that a step could read now stay. Their sequences need nothing more to go on."""
        if self._cached_rows + rows <= self._feature_rows:
            return True
        in_use = {
            tile.key
            for sequence in self.readers
            for tile in itertools.takewhile(self._is_cached, self._upcoming(sequence))
        }
        for key in [key for key in self._cached if key not in in_use]:
            self._cached_rows -= self._cached.pop(key)
            self._evicted.append(key)
            if self._cached_rows + rows <= self._feature_rows:
                return True
        return False

    def _is_cached(self, tile: PromptTile) -> bool:
        return tile.key in self._cached

    def _begin(self, tile: PromptTile) -> np.ndarray:
        decode = self._decodes[tile.image_key]
        if decode.exception():
            del self._decodes[tile.image_key]
        pixels = decode.result()[tile.number]
        self._reading = tile.key
        return pixels

    def _finish(self, sequence: Sequence, tile: PromptTile) -> None:
        self._reading = None
        self._cached[tile.key] = tile.run.grid.tokens
        self._cached_rows += tile.run.grid.tokens
        self._metrics.image_tokens.inc(tile.run.grid.tokens)
        if tile.number == len(tile.image.runs) - 1:
            self.readers[sequence] = self.readers.pop(sequence)
