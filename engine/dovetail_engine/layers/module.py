"""The base of all layers, and what they are given for a forward pass."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.layers.lora import Lora
from dovetail_engine.layers.share import Share
from dovetail_engine.layers.weights import WeightLoader
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.attention import Rotary
from dovetail_kernels.interface.blocks import PackedLinear, PendingNorm
from dovetail_kernels.interface.runtime import Bounds


class Module:
    """A layer is built from names and sizes alone, and gets its weights from `load`.

    So a model can be sized, and split into stages or ranks, before anything is read.
    """

    @property
    def num_weights(self) -> int:
        """The values in its matrices. Norms and biases are too small to count."""
        return sum(child.num_weights for child in self.children())

    def weights_read(self, rows: int) -> float:
        """How many of them a step of `rows` rows is expected to read."""
        children = [child.weights_read(rows) for child in self.children()]
        return sum(children) if children else self.num_weights

    def can_split(self, size: int) -> bool:
        """Whether so many tensor-parallel ranks can share it."""
        return all(child.can_split(size) for child in self.children())

    def split(self, share: Share) -> None:
        """Have `load` take only this share. `forward` still takes and gives whole rows."""
        for child in self.children():
            child.split(share)

    def load(self, loader: WeightLoader) -> None:
        for child in self.children():
            child.load(loader)

    def children(self) -> Iterator["Module"]:
        return (value for value in vars(self).values() if isinstance(value, Module))

    def descendants(self) -> Iterator["Module"]:
        for child in self.children():
            yield child
            yield from child.descendants()

    def loras(self) -> Iterator[Lora]:
        """The places where an adapter can add to it, or to its descendants."""
        for module in (self, *self.descendants()):
            values = vars(module).values()
            yield from (value for value in values if isinstance(value, Lora) and value.targets)


class Workspace:
    """The activation buffers that all layers share. Once made they never move, as graphs need."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, max_rows: int) -> None:
        self.kernels = kernels
        self._max_rows = max_rows
        self.dtype = kernels.runtime.activation_dtype(dtype)
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        if (name, width) not in self._buffers:
            shape = (self._max_rows, width)
            dtype = dtype or self.dtype
            self._buffers[name, width] = torch.zeros(shape, dtype=dtype, device=self.kernels.device)
        return self._buffers[name, width]


class EncoderRows(NamedTuple):
    """Each row's entries in an encoder's tables of positions and of token types."""

    positions: Tensor
    types: Tensor


class ImageInputs(NamedTuple):
    """What a step has of images. A step with none has the same tensors, so it can be replayed."""

    features: Tensor
    feature_rows: Tensor
    """The row of `features` that replaces each row's embedding, or -1."""
    mrope_positions: Tensor | None
    """`[3, rows]`, under M-RoPE."""
    mrope_axes: Tensor | None


class ForwardContext:
    """The kernels and the buffers of one forward pass. It is the kernels' `ForwardBatch`."""

    def __init__(
        self,
        workspace: Workspace,
        tokens: Tensor,
        positions: Tensor,
        adapters: Tensor | None = None,
        encoder_rows: EncoderRows | None = None,
        images: ImageInputs | None = None,
    ) -> None:
        """A row of padding has the position -1. `adapters` has each row's adapter slot, or -1."""
        self.adapters = adapters
        self.encoder_rows = encoder_rows
        self.images = images
        self._angles: Tensor | None = None
        self.kernels = workspace.kernels
        self.tokens = tokens
        self.positions = positions
        self._workspace = workspace
        self._rows = len(tokens)
        self._views: dict[tuple[str, int], Tensor] = {}

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """`[rows, width]`. It holds its values until the next layer writes to the same name.

        A name has one `dtype`, which is that of the activations unless it is given.
        """
        if (name, width) not in self._views:
            self._views[name, width] = self._workspace.buffer(name, width, dtype)[: self._rows]
        return self._views[name, width]

    def upload_rows(self, rows: np.ndarray) -> Tensor:
        """These fp32 values as activations."""
        return self.kernels.runtime.upload([rows])[0].to(self._workspace.dtype)

    def rotary(self, rotary: Rotary) -> Rotary:
        """Under M-RoPE, the table becomes one with a row for each row. All layers share it."""
        images = self.images
        if images is None or images.mrope_positions is None or rotary.table is None:
            return rotary
        if self._angles is None:
            self._angles = angles = self.buffer("angles", rotary.dim, torch.float32)
            positions = images.mrope_positions
            self.kernels.rowwise.take_rows(rotary.table, positions, angles, images.mrope_axes)
        return replace(rotary, table=self._angles)

    def own_columns(self, out: Tensor, width: int) -> Tensor:
        """Room for a rank's part of `out`, which is `out` itself if the rank has all of it."""
        return out if width == out.shape[1] else self.buffer("own_columns", width)

    def gather(self, part: Tensor, bounds: Bounds | None, out: Tensor | None = None) -> Tensor:
        """Every rank's columns side by side. Without `bounds`, `part` has them all already.

        `part` may have several rows for each row of the batch.
        """
        if bounds is None:
            return part
        if out is None:
            out = self.buffer("gathered", len(part) // self._rows * bounds[-1]).view(len(part), -1)
        assert self.kernels.collectives is not None
        self.kernels.collectives.gather(part, bounds, out)
        return out

    def project(self, x: Tensor | PendingNorm, linear: PackedLinear, out: Tensor) -> None:
        """Multiply these rows, after their norm if that is still pending."""
        if isinstance(x, PendingNorm):
            self.kernels.blocks.norm_project(x, linear, self, out)
        else:
            self.kernels.blocks.project(x, linear, self, out)
