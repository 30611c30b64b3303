"""Runs a vision tower on one tile at a time, in pieces that are short enough to pace."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.module import ForwardContext, Workspace
from dovetail_engine.layers.vision.patches import Patches
from dovetail_engine.layers.vision.tower import Tower
from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY
from dovetail_engine.protocol.step import TowerInput, TowerOutput
from dovetail_engine.worker.device import tower_piece_rows, tower_piece_scores
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.attention import KVCache, plan_batch

_FEATURE_BYTES = 256 << 20
_ROW_ALIGNMENT = 16
_WARM_UP_PATCHES = 64


def feature_rows(tower: Tower, dtype: torch.dtype, longest_run: int) -> int:
    """How many tokens' features a worker keeps, in activations of this type."""
    return max(_FEATURE_BYTES // (tower.config.out_size * dtype.itemsize), longest_run)


class _Piece(NamedTuple):
    rows: slice
    context: ForwardContext
    token_context: ForwardContext


class _AttentionBuffers(NamedTuple):
    """Every block uses them in turn."""

    qkv: Tensor
    cache: KVCache
    pages: Tensor


@dataclass(frozen=True)
class _Pass:
    key: bytes
    features: Tensor
    pieces: Iterator[None]


class TowerRunner:
    """A tile is read alone, in pieces that follow from its size. So no batch changes its bits."""

    def __init__(
        self, tower: Tower, kernels: Kernels, dtype: torch.dtype, longest_run: int
    ) -> None:
        self.tower = tower
        self.features: dict[bytes, Tensor] = {}
        """By the key of their run. The engine says which to drop."""
        self._kernels = kernels
        self._pass: _Pass | None = None
        config = tower.config
        device = kernels.device
        activations = kernels.runtime.activation_dtype(dtype)
        self.feature_rows = feature_rows(tower, activations, longest_run)
        self._longest_run = longest_run
        self._unit = math.lcm(config.patches_per_token, _ROW_ALIGNMENT)
        patches = longest_run * config.patches_per_token
        self._most_rows = min(max(tower_piece_rows(device), self._unit), patches + self._unit)
        self._workspace = Workspace(kernels, dtype, self._most_rows)
        self._adapters = torch.full((self._most_rows,), -1, dtype=torch.int32, device=device)
        self._adapter = -1
        # A CPU commits this memory only as far as a tile uses it.
        self._x = torch.empty(patches, config.hidden_size, dtype=activations, device=device)
        self._buffers: _AttentionBuffers | None = None
        if heads := config.heads:
            pages = -(-patches // kernels.attention.page_size)
            self._buffers = _AttentionBuffers(
                qkv=self._x.new_empty(patches, heads.fused_width),
                cache=kernels.attention.new_cache(pages, heads, dtype, quantised=False),
                pages=torch.arange(pages, dtype=torch.int32, device=device),
            )

    def run(self, inputs: TowerInput) -> TowerOutput:
        for key in inputs.evicted:
            self.features.pop(key, None)
        try:
            if inputs.pixels is not None:
                self._begin(inputs.key, inputs.pixels)
            self._choose_adapter(inputs.adapter)
            return TowerOutput(done=self._advance(inputs.seconds))
        except torch.OutOfMemoryError:
            self._pass = None
            return TowerOutput(done=False, error=OUT_OF_DEVICE_MEMORY)

    def warm_up(self, rows: int) -> None:
        """Run every kernel, on a tile of about so many patches."""
        config = self.tower.config
        patches = max(rows, _WARM_UP_PATCHES)
        tokens = min(-(-patches // config.patches_per_token), self._longest_run)
        side = math.isqrt(tokens) * config.merge_size * config.patch_size
        self._begin(b"", np.zeros((side, side, 3), np.uint8))
        self._advance(math.inf)
        del self.features[b""]

    def _begin(self, key: bytes, pixels: np.ndarray) -> None:
        config = self.tower.config
        patches = Patches.cut(pixels, config.patch_size, config.merge_size)
        tokens = patches.grid.tokens // config.patches_per_token
        features = self._x.new_empty(tokens, config.out_size)
        self._pass = _Pass(key, features, self._run_pieces(patches, features))

    def _choose_adapter(self, adapter: int) -> None:
        if adapter != self._adapter:
            slots = np.full(self._most_rows, adapter, np.int32)
            self._kernels.runtime.upload_into(slots, self._adapters)
            self._adapter = adapter

    def _advance(self, seconds: float) -> bool:
        """Whether the tile is done. The host waits only for the piece before the latest."""
        assert self._pass is not None
        runtime = self._kernels.runtime
        deadline = time.monotonic() + seconds
        start = earlier = runtime.mark()
        for _ in self._pass.pieces:
            latest = runtime.mark()
            runtime.seconds(start, earlier)
            earlier = latest
            if time.monotonic() >= deadline:
                return False
        self.features[self._pass.key] = self._pass.features
        self._pass = None
        return True

    def _run_pieces(self, patches: Patches, features: Tensor) -> Iterator[None]:
        tower = self.tower
        x = self._x
        pieces = self._cut(patches.grid.tokens)
        for piece in pieces:
            tower.embed(piece.context, patches.some(piece.rows), x[piece.rows])
            yield
        if self._buffers:
            yield from self._run_blocks(patches, pieces, self._buffers)
        per_token = tower.config.patches_per_token
        for piece in pieces:
            out = features[piece.rows.start // per_token : piece.rows.stop // per_token]
            tower.project(piece.token_context, x[piece.rows], out)
            yield

    def _run_blocks(
        self, patches: Patches, pieces: list[_Piece], buffers: _AttentionBuffers
    ) -> Iterator[None]:
        x = self._x
        qkv = buffers.qkv
        angles = None
        if (table := self.tower.angles(patches)) is not None:
            (angles,) = self._kernels.runtime.upload([table])
        caches = [self._layer_cache(buffers, piece.rows, patches.grid.tokens) for piece in pieces]
        for block in self.tower.blocks:
            for (rows, context, _), cache in zip(pieces, caches, strict=True):
                block.cache_rows(context, x[rows], qkv[rows], cache, angles)
                yield
            for (rows, context, _), cache in zip(pieces, caches, strict=True):
                block.finish(context, x[rows], qkv[rows], cache)
                yield

    def _layer_cache(self, buffers: _AttentionBuffers, rows: slice, patches: int) -> LayerCache:
        attention = self._kernels.attention
        cache = buffers.cache
        pages = buffers.pages[: -(-patches // attention.page_size)]
        chunks = [(0, range(rows.start, rows.stop))]
        return LayerCache(cache, plan_batch(attention, cache, pages, chunks, horizon=patches - 1))

    def _cut(self, patches: int) -> list[_Piece]:
        """Pieces of nearly one size, each of whole tokens."""
        unit = self._unit
        most = min(self._most_rows, tower_piece_scores(self._kernels.device) // patches)
        units = -(-patches // unit)
        count = -(-units // max(most // unit, 1))
        size = -(-units // count) * unit
        per_token = self.tower.config.patches_per_token
        pieces = []
        for start in range(0, patches, size):
            rows = min(size, patches - start)
            contexts = self._context(rows), self._context(rows // per_token)
            pieces.append(_Piece(slice(start, start + rows), *contexts))
        return pieces

    def _context(self, rows: int) -> ForwardContext:
        """A tower has no tokens, and no row of it is padding."""
        zeros = self._workspace.buffer("zeros", 1, torch.int32).view(-1)[:rows]
        return ForwardContext(self._workspace, zeros, zeros, self._adapters[:rows])
