"""Runs the model on a step's tokens, in buffers that never move, so that steps can be replayed."""

import bisect
import functools
import itertools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.module import ForwardContext, Workspace
from dovetail_engine.layers.norm import HIDDEN, RESIDUAL
from dovetail_engine.protocol.step import SchedulerOutput
from dovetail_engine.worker.slots import RequestSlots, aligned
from dovetail_kernels.interface import Kernels, PagedBatch

log = logging.getLogger(__name__)

_CAPTURED_SHAPES = 128
_SHORT_CHUNK = (
    32  # A chunk up to this length, such as a token and its draft, is run as decode rows.
)


def _buckets(largest: int) -> list[int]:
    return [*(n for n in (1, 2, 4, 8, 16, 24, *range(32, largest, 16)) if n < largest), largest]


def dummy_step(capacity: Capacity, chunks: Sequence[Sequence[int]], start: int) -> SchedulerOutput:
    """A step for warming up, with a slot and pages of its own for each of these runs of tokens."""
    step, pages = SchedulerOutput(), itertools.count()
    for slot, tokens in enumerate(chunks):
        step.slots.append(slot)
        step.starts.append(start)
        step.counts.append(len(tokens))
        step.tokens.extend(tokens)
        indices = range(capacity.pages_for(start + len(tokens)))
        for group, index in itertools.product(range(len(capacity.groups)), indices):
            step.page_updates.extend((group, slot, index, next(pages)))
    return step


class ModelRunner:
    """A step is replayed from a capture of its shape.

    Where captures are cheap, every row count gets one. On a GPU, decode steps are padded to a few
    buckets, each with a CUDA graph, and steps that hold a long chunk run eagerly.
    """

    def __init__(
        self, model: CausalLM, kernels: Kernels, dtype: torch.dtype, capacity: Capacity
    ) -> None:
        self._model, self._kernels = model, kernels
        self.slots = RequestSlots(kernels, capacity)
        layout, layers = CacheLayout(model.cache_specs), model.held.layers
        keys = layout.buffers(layers)
        buffers = {key: kernels.new_cache(capacity.pages, key[0], dtype) for key in {*keys}}
        self._caches = [buffers[key] for key in keys]
        self._groups = [layout.group_of_layer[layer] for layer in layers]
        self._workspace = workspace = Workspace(kernels, dtype, capacity.max_batch_tokens)
        self._residual = workspace.buffer(RESIDUAL, model.config.hidden_size)
        self._hidden = workspace.buffer(HIDDEN, model.config.hidden_size)
        size = 3 * aligned(capacity.max_batch_tokens)
        self._inputs = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        self._captures = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)
        self.buckets: list[int] = []
        if kernels.pads_decode_steps:
            self._capture_buckets(capacity)

    def forward(self, step: SchedulerOutput, incoming: Tensor | None = None) -> Tensor:
        """Every token's state, in order. It is valid until the next call.

        `incoming` holds the bytes of the states that the stage before gave.
        """
        rows = len(step.tokens)
        if incoming is not None:
            self._residual[:rows].view(torch.uint8).copy_(incoming)
        if not self._kernels.pads_decode_steps:
            self._upload(step, rows)
            self._captures(rows)()
        elif self.buckets and rows <= self.buckets[-1] and max(step.counts) <= _SHORT_CHUNK:
            bucket = self.buckets[bisect.bisect_left(self.buckets, rows)]
            self._upload(step, bucket)
            self._captures(bucket)()
        else:
            self._upload(step, rows)
            self._run(rows, len([*itertools.takewhile(lambda count: count == 1, step.counts)]))
        return (self._hidden if self._model.held.last else self._residual)[:rows]

    def _upload(self, step: SchedulerOutput, rows: int) -> None:
        """Update the slots, and lay out tokens, positions and first pages, padded to `rows`."""
        self.slots.update(step)
        starts, slots = np.asarray(step.starts), np.asarray(step.slots)
        if len(step.tokens) > len(slots):
            counts = np.asarray(step.counts)
            first_rows = counts.cumsum() - counts
            starts = (starts - first_rows).repeat(counts) + np.arange(len(step.tokens))
            slots = slots.repeat(counts)
        inputs = np.zeros((3, aligned(rows)), np.int32)
        inputs[1] = -1  # This position marks a row of padding.
        inputs[:, : len(slots)] = step.tokens, starts, slots * self.slots.pages_per_slot
        self._inputs[: inputs.size].copy_(self._kernels.upload([inputs.ravel()])[0])
        self.slots.fill_tokens(inputs[0], self._inputs)

    def _run(self, rows: int, decode_rows: int) -> None:
        tokens, positions, first_page = self._inputs[: 3 * aligned(rows)].view(3, -1)[:, :rows]
        tables = self.slots.page_tables
        batches = [PagedBatch(positions, first_page, table, decode_rows) for table in tables]
        pairs = zip(self._caches, self._groups, strict=True)
        caches = [LayerCache(buffer, batches[group]) for buffer, group in pairs]
        self._model.forward(ForwardContext(self._workspace, rows), tokens, caches)

    def _capture(self, rows: int) -> Callable[[], object]:
        decode_rows = rows if self._kernels.pads_decode_steps else 0
        return self._kernels.capture(functools.partial(self._run, rows, decode_rows))

    def _capture_buckets(self, capacity: Capacity) -> None:
        buckets = _buckets(min(capacity.max_batch_size, capacity.max_batch_tokens))
        self._captures = functools.cache(self._capture)
        try:
            # The largest goes first, so that the others fit in its scratch memory.
            for bucket in reversed(buckets):
                self._check_replay(capacity, bucket)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning("Decode steps will run without CUDA graphs, which is slower: %s", error)
        else:
            self.buckets = buckets

    def _check_replay(self, capacity: Capacity, bucket: int) -> None:
        """Capture a bucket on one step, and compare it with the eager result on the next."""
        rows = min(max(bucket - 1, 1), capacity.pages // len(capacity.groups))
        vocab_size = self._model.config.vocab_size

        def upload(position: int) -> None:
            chunks = [[(position + 2 * row) % vocab_size] for row in range(rows)]
            self._upload(dummy_step(capacity, chunks, position), bucket)
            self._residual.fill_(position + 1)  # This is what a later stage starts from.

        upload(0)
        replay = self._captures(bucket)
        self._run(bucket, bucket)
        upload(1)
        replay()
        replayed = self._hidden[:rows].clone()
        upload(1)
        self._run(bucket, bucket)
        if not torch.allclose(replayed, self._hidden[:rows], rtol=2e-2, atol=2e-2):
            raise RuntimeError(f"a replay of {bucket} rows differs from the eager step.")
