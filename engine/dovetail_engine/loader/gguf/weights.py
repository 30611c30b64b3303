"""A GGUF file's tensors, under their names in transformers and with its order of rows."""

import logging
import math
import re

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.layers.linear_methods import BlockMethod, FloatMethod, Matrix
from dovetail_engine.loader.gguf.blocks import (
    FLOATS,
    GGUF_SCHEMES,
    can_widen,
    to_floats,
    to_quantised,
)
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.loader.gguf.header import GGUFTensor
from dovetail_engine.loader.gguf.names import ROPE_TENSORS, renamed
from dovetail_engine.protocol.errors import ModelError

log = logging.getLogger(__name__)

_ROTATED = re.compile(r"\.[qk]_proj\.")


def _stays_quantised(stored: GGUFTensor) -> bool:
    return stored.kind in GGUF_SCHEMES and len(stored.shape) > 1


def _matrix(stored: GGUFTensor, rows: np.ndarray, selected: Tensor | None) -> Matrix:
    """From the bytes of its rows, of which only those selected are decoded."""
    if selected is not None:
        rows = rows[selected.numpy()]
    if not _stays_quantised(stored):
        return Matrix(FloatMethod(), to_floats(stored.kind, rows))
    return Matrix(BlockMethod(GGUF_SCHEMES[stored.kind]), to_quantised(stored.kind, rows))


class GGUFWeights:
    def __init__(self, files: GGUFFiles, head_dim: int) -> None:
        self._path = files.path
        self._head_dim = head_dim
        self._interleaved = files.family.gguf_permutes_qk
        self._unread = {renamed(name, files): stored for name, stored in files.tensors.items()}
        self.discard(*ROPE_TENSORS)
        others = sorted(
            {s.kind for s in self._unread.values()} - FLOATS.keys() - GGUF_SCHEMES.keys()
        )
        if unreadable := [kind for kind in others if not can_widen(kind)]:
            raise ModelError(f"{self._path} has {unreadable[0]} tensors, which cannot be decoded.")
        if others:
            log.warning(
                "The %s tensors of %s are widened to floats, which take more memory than the file. "
                "These types stay quantised: %s.",
                ", ".join(others),
                self._path.name,
                ", ".join(GGUF_SCHEMES),
            )

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self._claim(name, shape)
        return to_floats(stored.kind, self._rows(name, stored)).view(shape)

    def take_matrix(
        self, name: str, rows: int, columns: int, selected: Tensor | None = None
    ) -> Matrix:
        stored = self._claim(name, (rows, columns))
        return _matrix(stored, self._rows(name, stored), selected)

    def take_stack(
        self,
        name: str,
        count: int,
        rows: int,
        columns: int,
        transposed: bool = False,
        selected: Tensor | None = None,
    ) -> list[Matrix]:
        assert not transposed
        stored = self._claim(name, (count, rows, columns))
        return [_matrix(stored, part, selected) for part in np.split(stored.map(), count)]

    def discard(self, *prefixes: str) -> None:
        self._unread = {n: s for n, s in self._unread.items() if not n.startswith(prefixes)}

    def float_shapes(self, prefix: str) -> list[tuple[int, ...]]:
        return [s.shape for s in self._under(prefix).values() if not _stays_quantised(s)]

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        total = sum(map(math.prod, self.float_shapes(prefix))) * dtype.itemsize
        for stored in filter(_stays_quantised, self._under(prefix).values()):
            scheme = GGUF_SCHEMES[stored.kind]
            total += math.prod(stored.shape) // scheme.block * scheme.block_bytes
        return total

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        if left := sorted(name for name in self._unread if not name.startswith(ignored)):
            raise ModelError(
                f"{self._path} has {len(left)} tensors that its architecture has no place for, "
                f"such as {left[0]}."
            )

    def _under(self, prefix: str) -> dict[str, GGUFTensor]:
        return {name: stored for name, stored in self._unread.items() if name.startswith(prefix)}

    def _claim(self, name: str, shape: tuple[int, ...]) -> GGUFTensor:
        if name not in self._unread:
            raise ModelError(f"{self._path} lacks the tensor for {name}.")
        stored = self._unread.pop(name)
        if shape not in (stored.shape, (1, *stored.shape)):  # A single row is stored as a vector.
            raise ModelError(
                f"In {self._path}, {name} is {stored.shape}, but the metadata implies {shape}."
            )
        return stored

    def _rows(self, name: str, stored: GGUFTensor) -> np.ndarray:
        rows = stored.map()
        if not (self._interleaved and _ROTATED.search(name)):
            return rows
        if len(stored.shape) == 1 and stored.kind not in FLOATS:
            raise ModelError(f"In {self._path}, {name} is {stored.kind}, but it must be floats.")
        # The outputs that rotate together are neighbours in the file, and half a head apart here.
        pairs = rows.reshape(-1, self._head_dim // 2, 2, stored.size // stored.shape[0])
        return pairs.swapaxes(1, 2).reshape(rows.shape)
