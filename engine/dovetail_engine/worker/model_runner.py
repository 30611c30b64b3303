"""Running the decoder on a step's chunks, in buffers that never move."""

import bisect
import functools
import itertools
import logging
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.models.decoder import Decoder
from dovetail_kernels.interface import PagedBatch

log = logging.getLogger(__name__)

_CAPTURED_SHAPES = 128
_SHORT_CHUNK = (
    32  # Up to this length a chunk is run as a decode step, as a token and its draft are.
)


class Chunk(NamedTuple):
    """Adjacent tokens of one sequence, from position `start`."""

    tokens: Sequence[int]
    start: int
    pages: "array[int]"


def _buckets(largest: int) -> list[int]:
    return [*(n for n in (1, 2, 4, 8, 16, 24, *range(32, largest, 16)) if n < largest), largest]


def _aligned(rows: int) -> int:
    """Each input starts on 16 bytes, or Triton would compile a variant for it."""
    return -(-rows // 4) * 4


class ModelRunner:
    """A step is replayed from a capture of its shape.

    Where captures are cheap, every row count gets one. On a GPU, decode steps are padded to a few
    buckets, each with a CUDA graph, and steps that hold a long chunk run eagerly.
    """

    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        self._decoder, self._kernels = decoder, decoder.kernels
        self._caches = decoder.new_caches(capacity.pages)
        self._activations = decoder.new_activations(capacity.max_batch_tokens)
        listed_pages = capacity.max_batch_size * capacity.pages_for(capacity.max_model_len)
        size = 3 * _aligned(capacity.max_batch_tokens) + listed_pages
        self._inputs = torch.zeros(size, dtype=torch.int32, device=self._kernels.device)
        self._captures = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)
        self.buckets: list[int] = []
        if self._kernels.pads_decode_steps:
            self._capture_buckets(capacity)

    def forward(self, chunks: Sequence[Chunk], incoming: Tensor | None = None) -> Tensor:
        """Every token's state, in order, valid until the next call.

        `incoming` holds the bytes of the states that the stage before gave.
        """
        lengths = [len(chunk.tokens) for chunk in chunks]
        rows = sum(lengths)
        if incoming is not None:
            self._activations.residual[:rows].view(torch.uint8).copy_(incoming)
        if not self._kernels.pads_decode_steps:
            self._upload(chunks, rows)
            self._captures(rows)()
        elif self.buckets and rows <= self.buckets[-1] and max(lengths) <= _SHORT_CHUNK:
            bucket = self.buckets[bisect.bisect_left(self.buckets, rows)]
            self._upload(chunks, bucket)
            self._captures(bucket)()
        else:
            self._upload(chunks, rows)
            self._run(rows, len([*itertools.takewhile(lambda c: len(c.tokens) == 1, chunks)]))
        activations = self._activations
        return (activations.hidden if self._decoder.share.last else activations.residual)[:rows]

    def _upload(self, chunks: Sequence[Chunk], rows: int) -> None:
        """Lay out tokens, positions and first pages, each padded to `rows`, then the page lists."""
        tokens, positions, first_page, pages = (array("i") for _ in range(4))
        for chunk in chunks:
            tokens.extend(chunk.tokens)
            positions.extend(range(chunk.start, chunk.start + len(chunk.tokens)))
            first_page.extend([len(pages)] * len(chunk.tokens))
            pages.extend(chunk.pages)
        padding = _aligned(rows) - len(tokens)
        for column, filler in [(tokens, 0), (positions, -1), (first_page, 0)]:
            column.extend([filler] * padding)
        inputs = np.frombuffer(tokens + positions + first_page + pages, np.int32)
        self._inputs[: len(inputs)].copy_(self._kernels.upload([inputs])[0])

    def _run(self, rows: int, singles: int) -> None:
        columns = 3 * _aligned(rows)
        tokens, positions, first_page = self._inputs[:columns].view(3, -1)[:, :rows]
        batch = PagedBatch(positions, first_page, self._inputs[columns:], singles)
        self._decoder.forward(tokens, batch, self._caches, self._activations.first(rows))

    def _capture(self, rows: int) -> Callable[[], object]:
        singles = rows if self._kernels.pads_decode_steps else 0
        return self._kernels.capture(functools.partial(self._run, rows, singles))

    def _capture_buckets(self, capacity: Capacity) -> None:
        buckets = _buckets(min(capacity.max_batch_size, capacity.max_batch_tokens))
        self._captures = functools.cache(self._capture)
        try:
            # The largest goes first, so that the others fit in its scratch memory.
            for bucket in reversed(buckets):
                self._check_replay(bucket, min(max(bucket - 1, 1), capacity.pages))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning("Decode steps will run without CUDA graphs, which is slower: %s", error)
        else:
            self.buckets = buckets

    def _check_replay(self, bucket: int, rows: int) -> None:
        """Capture a bucket on one step, and compare it with the eager result on the next."""
        vocab_size = self._decoder.config.vocab_size

        def upload(position: int) -> None:
            tokens = [(position + 2 * row) % vocab_size for row in range(rows)]
            chunks = [Chunk([t], position, array("i", [row])) for row, t in enumerate(tokens)]
            self._upload(chunks, bucket)
            self._activations.residual.fill_(position + 1)  # What a later stage starts from.

        upload(0)
        replay = self._captures(bucket)
        self._run(bucket, bucket)
        upload(1)
        replay()
        hidden = self._activations.hidden[:rows]
        replayed = hidden.clone()
        upload(1)
        self._run(bucket, bucket)
        if not torch.allclose(replayed, hidden, rtol=2e-2, atol=2e-2):
            raise RuntimeError(f"a replay of {bucket} rows differs from the eager step.")
