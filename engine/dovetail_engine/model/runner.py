"""Running the decoder on a step's chunks, in buffers that never move."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.model.decoder import Decoder
from dovetail_engine.scheduling.capacity import Capacity
from dovetail_kernels.interface import PagedBatch

_CAPTURED_SHAPES = 128


class Chunk(NamedTuple):
    """Adjacent tokens of one sequence, from position `start`."""

    tokens: Sequence[int]
    start: int
    pages: "array[int]"


class ModelRunner:
    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        self._decoder = decoder
        self._rows = capacity.max_batch_tokens
        self._caches = decoder.new_caches(capacity.pages)
        self._activations = decoder.new_activations(self._rows)
        listed_pages = capacity.max_batch_size * capacity.pages_for(capacity.max_model_len)
        self._inputs = torch.zeros(3 * self._rows + listed_pages, dtype=torch.int32)
        self._replay = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """The final state of every token, in order. It is valid until the next call."""
        tokens: list[int] = []
        positions: list[int] = []
        first_page: list[int] = []
        pages = array("i")
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            first_page += [len(pages)] * len(chunk.tokens)
            pages += chunk.pages
        rows, inputs = len(tokens), self._inputs.numpy()
        inputs[: 3 * self._rows].reshape(3, -1)[:, :rows] = tokens, positions, first_page
        inputs[3 * self._rows :][: len(pages)] = np.frombuffer(pages, np.int32)
        self._replay(rows)()
        return self._activations.hidden[:rows]

    def _capture(self, rows: int) -> Callable[[], None]:
        tokens, positions, first_page = self._inputs[: 3 * self._rows].view(3, -1)[:, :rows]
        batch = PagedBatch(positions, first_page, self._inputs[3 * self._rows :])
        activations = self._activations.first(rows)
        return self._decoder.kernels.capture(
            lambda: self._decoder.forward(tokens, batch, self._caches, activations)
        )
