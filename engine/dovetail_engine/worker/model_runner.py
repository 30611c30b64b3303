"""Runs the model on a step's tokens, in buffers that never move, so that steps can be replayed."""

import bisect
import functools
import itertools
import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.encoder import Encoder
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.module import ForwardContext, Workspace
from dovetail_engine.layers.norm import HIDDEN, RESIDUAL
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.step import SchedulerOutput
from dovetail_engine.worker.caches import LayerCaches
from dovetail_engine.worker.slots import RequestSlots
from dovetail_engine.worker.step_inputs import StepInputs
from dovetail_kernels.interface import Kernels

log = logging.getLogger(__name__)

_CAPTURED_SHAPES = 128
_GRAPH_ROWS = 1024  # A larger step hides its launches, so padding it would only add work.


def graph_buckets(capacity: Capacity) -> list[int]:
    """The row counts that get a graph. From 128 rows on, padding adds at most an eighth."""
    largest = min(max(_GRAPH_ROWS, capacity.max_sampled_rows), capacity.max_batch_tokens)
    sizes = [1, 2, 4, 8, 16, 24, 32]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + max(16, 1 << (sizes[-1].bit_length() - 4)))
    return [*(size for size in sizes if size < largest), largest]


def dummy_step(capacity: Capacity, chunks: Sequence[Sequence[int]], start: int) -> SchedulerOutput:
    """A step for warming up, with a slot and pages of its own for each of these runs of tokens."""
    step = SchedulerOutput()
    pages = itertools.count()
    for slot, tokens in enumerate(chunks):
        step.slots.append(slot)
        step.starts.append(start)
        step.counts.append(len(tokens))
        step.tokens.extend(tokens)
        if capacity.states:
            step.states.extend((start, start + len(tokens) - 1, slot, slot))
        indices = range(capacity.pages_for(start + len(tokens)))
        for group, index in itertools.product(range(len(capacity.groups)), indices):
            step.page_updates.extend((group, slot, index, next(pages)))
    return step


def _mixed_step(capacity: Capacity, rows: int, vocab_size: int) -> SchedulerOutput:
    """A prompt and some single tokens, as many as fit in the cache and in `rows`."""
    prompt = min(rows - rows // 4, capacity.longest_chunk)
    spare_pages = capacity.pages // len(capacity.groups) - capacity.pages_for(prompt)
    sequences = min(capacity.max_batch_size, capacity.states or capacity.max_batch_size)
    singles = min(rows - prompt, sequences - 1, spare_pages)
    tokens = [(1 + row) % vocab_size for row in range(prompt + singles)]
    return dummy_step(capacity, [tokens[:prompt], *([token] for token in tokens[prompt:])], 0)


class ModelRunner:
    """A step is replayed from a capture of its row count.

    Where captures are cheap, every row count gets one. On a GPU, a step is padded to one of a few
    `buckets`, each with a CUDA graph that serves any mix of prompts, drafts and decode rows. A step
    that is larger than them all runs eagerly.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        dtype: torch.dtype,
        capacity: Capacity,
        drafts_for: "ModelRunner | None" = None,
    ) -> None:
        """With `drafts_for`, it runs the multi-token head on that runner's slots and caches."""
        self.model = model
        self._kernels = kernels
        self.capacity = capacity
        self._forward = model.draft if drafts_for and isinstance(model, CausalLM) else model.forward
        self.slots: RequestSlots = (
            drafts_for.slots if drafts_for else RequestSlots(kernels, capacity)
        )
        self._caches: LayerCaches = (
            drafts_for._caches
            if drafts_for
            else LayerCaches(
                kernels, model.cache_specs, model.caches_of(model.layer_range), capacity, dtype
            )
        )
        self._workspace = workspace = Workspace(kernels, dtype, capacity.max_batch_tokens)
        self._residual = workspace.buffer(RESIDUAL, model.config.hidden_size)
        self._hidden = workspace.buffer(HIDDEN, model.config.hidden_size)
        encoder = model if isinstance(model, Encoder) else None
        self._inputs = StepInputs(kernels, capacity, self.slots, self._caches.by_group, encoder)
        self._captures = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)
        self.buckets: list[int] = []
        self._graphs: list[Callable[[], object]] = []
        if kernels.runtime.pads_steps:
            self._capture_buckets(capacity)

    def forward(self, step: SchedulerOutput, incoming: Tensor | None = None) -> Tensor:
        """Every token's state, in order. It is valid until the next call.

        `incoming` holds the bytes of the states that the stage before gave.
        """
        rows = len(step.tokens)
        if incoming is not None:
            self._residual[:rows].view(torch.uint8).copy_(incoming)
        if not self._kernels.runtime.pads_steps:
            self._inputs.upload(step, rows)
            self._captures(rows)()
        elif (index := bisect.bisect_left(self.buckets, rows)) < len(self.buckets):
            self._inputs.upload(step, self.buckets[index])
            self._graphs[index]()
        else:
            self._inputs.upload(step, rows)
            self._run(rows)
        return (self._hidden if self.model.layer_range.last else self._residual)[:rows]

    def drop_graphs(self) -> None:
        """From now on, its steps run eagerly."""
        self.buckets = []
        self._graphs = []

    def _run(self, rows: int) -> None:
        views = self._inputs.views(rows)
        context = ForwardContext(
            self._workspace,
            tokens=views.tokens,
            positions=views.paged[0].positions,
            adapters=views.adapters,
            encoder_rows=views.encoder_rows,
        )
        self._forward(context, self._caches.bind(views))

    def _capture(self, rows: int) -> Callable[[], object]:
        return self._kernels.runtime.capture(functools.partial(self._run, rows))

    def _capture_buckets(self, capacity: Capacity) -> None:
        buckets = graph_buckets(capacity)
        try:
            # The largest goes first, so that the others fit in its scratch memory.
            graphs = [self._checked_graph(capacity, bucket) for bucket in reversed(buckets)]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            failure = str(error)  # The error itself would keep its frames, and their graphs.
        else:
            self.buckets = buckets
            self._graphs = graphs[::-1]
            return
        # A CUDA error can be fatal to the process, so the engine goes on only if eager steps work.
        # They also compile the kernels that the captures would have.
        try:
            for bucket in buckets:
                self._trial(capacity, bucket, functools.partial(self._run, bucket))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ModelError(
                f"The GPU cannot run a step. Capturing a CUDA graph failed ({failure}), and so did "
                f"a step without one ({error})."
            ) from error
        log.warning("Steps will run without CUDA graphs, which is slower: %s", failure)

    def _checked_graph(self, capacity: Capacity, bucket: int) -> Callable[[], object]:
        """Capture a bucket on one token, and compare it with the eager result on a mixed step."""
        self._inputs.upload(dummy_step(capacity, [[0]], 0), bucket)
        self._residual[:bucket].zero_()
        eager = functools.partial(self._run, bucket)
        replay = self._kernels.runtime.capture(eager)
        if replay is not eager:
            replayed, expected = (self._trial(capacity, bucket, run) for run in (replay, eager))
            if not torch.allclose(replayed, expected, rtol=2e-2, atol=2e-2):
                raise RuntimeError(f"a replay of {bucket} rows differs from the eager step.")
        return replay

    def _trial(self, capacity: Capacity, bucket: int, run: Callable[[], object]) -> Tensor:
        """Run a mixed step, and wait for the device, so that any error of its own is raised."""
        step = _mixed_step(capacity, bucket, self.model.config.vocab_size)
        self._inputs.upload(step, bucket)
        self._residual[:bucket].fill_(1)  # This is what a later stage starts from.
        self._hidden[:bucket].zero_()
        started = self._kernels.runtime.mark()
        run()
        self._kernels.runtime.seconds(started, self._kernels.runtime.mark())
        return self._hidden[: len(step.tokens)].clone()
