"""Runs the model on a step's tokens, in buffers that never move, so that steps can be replayed."""

import bisect
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.encoder import Encoder
from dovetail_engine.layers.model import Model
from dovetail_engine.layers.module import ForwardContext, Workspace
from dovetail_engine.layers.norm import HIDDEN, RESIDUAL
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.protocol.step import FirstDraw, SchedulerOutput
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.ranks.orders import RunLayers
from dovetail_engine.worker.caches import LayerCaches
from dovetail_engine.worker.image_inputs import ImageStaging
from dovetail_engine.worker.slots import RequestSlots
from dovetail_engine.worker.step_inputs import StepInputs, StepViews
from dovetail_engine.worker.step_tail import DraftTail, StepDraws, StepTail
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.step import OutputHead

log = logging.getLogger(__name__)

_CAPTURED_SHAPES = 128
_GRAPH_ROWS = 1024  # A larger step hides its launches, so padding it would only add work.
_TRIAL_FILTERS = [(1.0, 0), (0.95, 20), (0.9, 0), (1.0, 1)]
"""A top-p and a top-k for each way in which the tail draws."""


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
    step = dummy_step(capacity, [tokens[:prompt], *([token] for token in tokens[prompt:])], 0)
    for slot, count in enumerate(step.counts):
        top_p, top_k = _TRIAL_FILTERS[slot % len(_TRIAL_FILTERS)]
        step.new_requests[slot] = SamplingMetadata(
            temperature=1.0, top_p=top_p, min_p=0.0, top_k=top_k, seed=slot, counter=rows
        )
        step.first_draws[slot] = FirstDraw(position=count - 1, prompt_length=count, plain=True)
    return step


class ModelRunner:
    """A step is replayed from a capture of its row count.

    Where captures are cheap, every row count gets one. On a GPU, a step is padded to one of a few
    `buckets`, each with a CUDA graph that serves any mix of prompts, drafts and decode rows. A step
    that is larger than them all runs eagerly. The graph of a step of plain rows also draws them.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        dtype: torch.dtype,
        capacity: Capacity,
        drafts_for: "ModelRunner | None" = None,
        head: OutputHead | None = None,
        ranks: RankGroup | None = None,
        features: Mapping[bytes, Tensor] | None = None,
    ) -> None:
        """With `drafts_for`, it drafts for that runner. If they have one model, it runs that
        model's multi-token head, on that runner's slots and caches.

        With `head`, its steps end in a `StepTail`, if the back end has the kernels for one.

        With `ranks`, the model is split, and all ranks make their runners together.

        `features` are those that the worker's vision tower keeps, if it has one.
        """
        self.model = model
        self._kernels = kernels
        self.capacity = capacity
        self.ranks = ranks
        self._drafts = drafts_for is not None
        shared = drafts_for if drafts_for and drafts_for.model is model else None
        self._forward = model.draft if shared and isinstance(model, CausalLM) else model.forward
        last_tokens = drafts_for.slots.last_tokens if drafts_for else None
        self.slots: RequestSlots = (
            shared.slots if shared else RequestSlots(kernels, capacity, last_tokens)
        )
        self._caches: LayerCaches = (
            shared._caches
            if shared
            else LayerCaches(
                kernels, model.cache_specs, model.caches_of(model.layer_range), capacity, dtype
            )
        )
        self._workspace = workspace = Workspace(kernels, dtype, capacity.max_batch_tokens)
        self._residual = workspace.buffer(RESIDUAL, model.config.hidden_size)
        self._hidden = workspace.buffer(HIDDEN, model.config.hidden_size)
        self._images: ImageStaging | None = None
        if capacity.images:
            self._images = ImageStaging(model, workspace, capacity, features)
        encoder = model if isinstance(model, Encoder) else None
        tail = DraftTail if drafts_for else StepTail
        self._tail = tail(kernels.step, head, self.slots) if kernels.step and head else None
        sections = [self._tail] if self._tail else []
        self._inputs = StepInputs(
            kernels, capacity, self.slots, self._caches.by_group, encoder, sections
        )
        self._captures = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)
        self.buckets: list[int] = []
        self._graphs: list[Callable[[], object]] = []
        if kernels.runtime.pads_steps:
            self._capture_buckets(capacity)

    def forward(
        self, step: SchedulerOutput, incoming: Tensor | None = None, overlap: bool = False
    ) -> Tensor:
        """Every token's state, in order. It is valid until the next call.

        `incoming` holds the bytes of the states that the stage before gave. With `overlap`, even a
        CPU may still be working when this returns: see `Runtime.start`.
        """
        if not (self.ranks and self.ranks.leads):
            return self._start(step, incoming, overlap)
        activations = None if incoming is None else incoming.numpy()
        with self.ranks.ordering(RunLayers(step, activations, self._drafts)):
            return self._start(step, incoming, overlap)

    def _start(self, step: SchedulerOutput, incoming: Tensor | None, overlap: bool) -> Tensor:
        rows = len(step.tokens)
        if self.ranks and (step.inexact or min(step.tokens) < 0):
            # The step reads tokens that the host has not seen, and only the first rank draws.
            assert self._kernels.collectives is not None
            self._kernels.collectives.broadcast(self.slots.last_tokens[None])
        if incoming is not None:
            self._residual[:rows].view(torch.uint8).copy_(incoming)
        if not self._kernels.runtime.pads_steps:
            self._upload(step, rows)
            replay = self._captures(rows)
            if overlap:
                self._kernels.runtime.start(replay)
            else:
                replay()
        elif (index := bisect.bisect_left(self.buckets, rows)) < len(self.buckets):
            self._upload(step, self.buckets[index])
            self._graphs[index]()
        else:
            self._upload(step, rows)
            self._run(rows)
        return (self._hidden if self.model.layer_range.last else self._residual)[:rows]

    def _upload(self, step: SchedulerOutput, rows: int) -> None:
        features = self._inputs.upload(step, rows)
        if features and self._images and self.model.layer_range.first:
            self._images.stage(features)

    @property
    def draws(self) -> StepDraws | None:
        """What the last step has drawn by itself."""
        return self._tail.draws if self._tail else None

    @property
    def positions(self) -> Tensor:
        """Those of the last step's rows, as the device has corrected them."""
        return self._inputs.positions

    def drop_graphs(self) -> None:
        """From now on, its steps run eagerly."""
        self.buckets = []
        self._graphs = []

    def _run(self, rows: int) -> None:
        views = self._inputs.views(rows)
        self._inputs.begin(views)
        context = ForwardContext(
            self._workspace,
            tokens=views.tokens,
            positions=views.paged[0].positions,
            adapters=views.adapters,
            encoder_rows=views.encoder_rows,
            images=self._images.inputs(views) if self._images else None,
        )
        self._forward(context, self._caches.bind(views))
        self._run_tail(views)

    def _run_tail(self, views: StepViews) -> None:
        if tail := self._tail:
            hidden = self._hidden[: len(views.tokens)]
            tail.run(hidden, views.paged[0].positions, views.sections[tail])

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
            if self._kernels.collectives:  # Ranks that pad a step differently could not gather.
                raise ModelError(
                    f"Ranks need CUDA graphs, and a capture failed: {error}"
                ) from error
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
            replayed = self._trial(capacity, bucket, replay)
            drew_the_same = self._draws_again_the_same(bucket)
            expected = self._trial(capacity, bucket, eager)
            if not (drew_the_same and torch.allclose(replayed, expected, rtol=2e-2, atol=2e-2)):
                raise RuntimeError(f"a replay of {bucket} rows differs from the eager step.")
        return replay

    def _draws_again_the_same(self, bucket: int) -> bool:
        """Whether an eager tail gives the last step's tokens, from that step's own final states."""
        if not (draws := self.draws):
            return True
        tokens = draws.tokens.clone()
        self._run_tail(self._inputs.views(bucket))
        return tokens.equal(draws.tokens)

    def _trial(self, capacity: Capacity, bucket: int, run: Callable[[], object]) -> Tensor:
        """Run a mixed step, and wait for the device, so that any error of its own is raised."""
        step = _mixed_step(capacity, bucket, self.model.config.vocab_size)
        self._inputs.upload(step, bucket)
        self._residual[:bucket].fill_(1)  # This is what a later stage starts from.
        self._hidden[:bucket].zero_()
        if draws := self.draws:
            draws.tokens.zero_()
        started = self._kernels.runtime.mark()
        run()
        self._kernels.runtime.seconds(started, self._kernels.runtime.mark())
        return self._hidden[: len(step.tokens)].clone()
