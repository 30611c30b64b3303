"""The decode tail: from a step's final states to tokens, by the path that each row needs."""

import itertools
import operator
import time
from array import array
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SampledToken, SamplingMetadata
from dovetail_engine.protocol.step import (
    NO_TOKEN,
    ModelOutput,
    PromptLogprobsRequest,
    SamplingInput,
)
from dovetail_engine.protocol.timings import SampleTiming
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_engine.sampling.host.paths import HostPaths, SamplerPool
from dovetail_engine.sampling.host.sampler import warm_up_metadata
from dovetail_engine.sampling.host.staging import StagingBuffer
from dovetail_engine.worker.head_selector import HeadSelector
from dovetail_kernels.interface import Kernels, Weight


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        head: Weight,
        vocab_size: int,
        capacity: Capacity,
        options: EngineOptions,
        pool: SamplerPool | None,
    ) -> None:
        self.kernels, self._head, self._size = kernels, head, vocab_size
        self.timings: dict[str, SampleTiming] = {}
        """Those of the last step, by path."""
        self.cancelled: set[str] = set()
        """Requests whose rows need no more host work. Any thread may add to it."""
        rows = capacity.max_sampled_rows
        self.host = HostPaths(kernels, StagingBuffer(rows, vocab_size), options, pool)
        self._selector = HeadSelector()
        self._logits = torch.empty(rows, head.out_features, device=kernels.device)
        self._kept: tuple[list[int], Tensor] | None = None

    def warm_up(self, hidden: Tensor) -> None:
        """Run every variant of every kernel, on as many of these rows as a batch can have."""
        kernels, hidden = self.kernels, hidden[: len(self._logits)]
        batch = SamplingBatch.of([warm_up_metadata(self._size)] * len(hidden))
        raw = self.logits(hidden)
        # The edited copy has another row stride, for which Triton may compile another variant.
        for edited in (raw, drawing.with_edits(kernels, raw, batch)):
            kernels.download(drawing.draw(kernels, raw, edited, batch))
        # On a GPU the fused head is compiled for a few ranges of rows and of k.
        for rows, k in itertools.product((1, 32), (1, 32, 64)) if hidden.is_cuda else [(1, 1)]:
            few = SamplingBatch.of([SamplingMetadata(1.0, 1.0, 0.0, k, 0, 0)] * rows)
            drawing.draw_fused(kernels, hidden[[0] * rows], self._head, self._size, k, few)
        self.host.inline.warm_up()

    def logits(self, hidden: Tensor) -> Tensor:
        """The raw logits of the tokenizer's ids. They are valid until the next call."""
        logits = self._logits[: len(hidden)]
        self.kernels.linear(hidden, self._head, logits)
        return logits[:, : self._size]

    def sample(self, hidden: Tensor, inputs: SamplingInput, settings: np.ndarray) -> ModelOutput:
        """Score the prompt tokens and draw the tokens that a step asks for."""
        self.timings, self._kept = {}, None
        scores = [self._score(hidden, request) for request in inputs.prompt_logprobs]
        output = self._draw(inputs, settings, lambda rows: self._select(hidden, rows), head=True)
        output.prompt_logprobs = scores
        self.cancelled.clear()
        return output

    def resample(
        self, hidden: Tensor, inputs: SamplingInput, settings: np.ndarray, open_rows: list[int]
    ) -> ModelOutput:
        """Draw more from the same step. The head is read once, for all rows that may be asked for.

        The time is added to the step's `timings`.
        """
        if self._kept is None:
            started = self.kernels.mark()
            self._kept = open_rows, self.logits(self._select(hidden, open_rows))
            self._record("device", SampleTiming(self.kernels.seconds(started, self.kernels.mark())))
        kept_rows, logits = self._kept

        def select(rows: list[int]) -> Tensor:
            return self._select(logits, [kept_rows.index(row) for row in rows])

        return self._draw(inputs, settings, select, head=False)

    def _score(self, hidden: Tensor, request: PromptLogprobsRequest) -> list[TokenEvent]:
        """Describe the given next token of each row, a slice of rows at a time."""
        hidden, targets, alternatives = hidden[request.row :], request.targets, request.alternatives
        events = []
        for start in range(0, len(targets), len(self._logits)):
            tokens = targets[start : start + len(self._logits)]
            raw = self.logits(hidden[start : start + len(tokens)])
            described = drawing.describe(self.kernels, raw, self._upload(tokens), alternatives)
            figures = self.kernels.download(described)
            events += [
                drawing.described_event(figures, *at, alternatives) for at in enumerate(tokens)
            ]
        return events

    def _draw(
        self,
        inputs: SamplingInput,
        settings: np.ndarray,
        select: Callable[[list[int]], Tensor],
        head: bool,
    ) -> ModelOutput:
        """`select` gives some rows' final states if `head` is true, and their logits if not."""
        output = ModelOutput(array("i", [NO_TOKEN]) * len(inputs.rows), sample_timings=self.timings)
        on_device, on_host = self._route(inputs, output)
        # Draws are put in the order of their paths, so each path's logits are one block.
        order = on_device + on_host["host"] + on_host["pool"]
        if not order:
            return output
        kernels, started = self.kernels, self.kernels.mark()
        rows = select([inputs.rows[draw] for draw in order])
        metadata = {i: inputs.metadata[d] for i, d in enumerate(on_device) if d in inputs.metadata}
        batch = SamplingBatch(settings.take(on_device), metadata)

        needs = batch.settings["candidates"].tolist()
        shape = (
            (len(needs), max(needs)) if head and len(needs) == len(rows) and all(needs) else None
        )
        fused = shape is not None and self._selector.prefers_fused(shape)
        if fused:
            drawn = drawing.draw_fused(kernels, rows, self._head, self._size, max(needs), batch)
        else:
            rows = self.logits(rows) if head else rows
            raw = rows[: len(on_device)]
            edited = drawing.with_edits(kernels, raw, batch)
            drawn = drawing.draw(kernels, raw, edited, batch) if on_device else []
        # The head has run on the device, even if no row is drawn there.
        self._record("device", SampleTiming(seconds := kernels.seconds(started, kernels.mark())))
        if shape:
            self._selector.record(shape, fused, seconds)
        if on_device:
            self._read_back(drawn, batch, on_device, output)
        if len(order) > len(on_device):
            self._sample_on_host(rows[len(on_device) :], inputs, on_host, output)
        return output

    def _route(
        self, inputs: SamplingInput, output: ModelOutput
    ) -> tuple[list[int], dict[str, list[int]]]:
        """The draws for the device and for each host path. Those that need no logits end here."""
        live = {}
        for draw, row in inputs.metadata.items():
            if row.error:
                output.sampled[draw] = SampledToken(None, row.error)
            elif row.forced is not None and row.logprobs is None and not row.dump:
                output.sampled[draw] = SampledToken(
                    TokenEvent(int(row.forced), forced=True), origin="forced"
                )
            elif row.request_id not in self.cancelled:
                live[draw] = row
        on_host = self.host.choose(live)
        elsewhere = (inputs.metadata.keys() - live).union(*on_host.values())
        return [draw for draw in range(len(inputs.rows)) if draw not in elsewhere], on_host

    def _read_back(
        self, drawn: list[Tensor], batch: SamplingBatch, draws: list[int], output: ModelOutput
    ) -> None:
        started = time.perf_counter()
        arrays = self.kernels.download(drawn)
        copied = sum(each.nbytes for each in arrays)
        self._record("device", SampleTiming(0.0, time.perf_counter() - started, copied, len(draws)))
        sampled = drawing.sampled_tokens(arrays, batch, "device")
        for row, (draw, token) in enumerate(zip(draws, arrays[0].tolist(), strict=True)):
            if row in sampled:
                output.sampled[draw] = sampled[row]
            else:
                output.tokens[draw] = token

    def _sample_on_host(
        self,
        logits: Tensor,
        inputs: SamplingInput,
        paths: dict[str, list[int]],
        output: ModelOutput,
    ) -> None:
        for path, draws in paths.items():
            if draws:
                block, logits = logits[: len(draws)], logits[len(draws) :]
                rows = [inputs.metadata[draw] for draw in draws]
                sampled, timing = self.host.sample(path, block, rows, self.cancelled)
                output.sampled |= {draws[row]: result for row, result in sampled.items()}
                self._record(path, timing)

    def _record(self, path: str, timing: SampleTiming) -> None:
        before = self.timings.get(path)
        self.timings[path] = SampleTiming(*map(operator.add, before, timing)) if before else timing

    def _select(self, rows: Tensor, places: list[int]) -> Tensor:
        if places == list(range(places[0], places[0] + len(places))):
            return rows[places[0] : places[0] + len(places)]
        return rows.index_select(0, self._upload(places))

    def _upload(self, numbers: Sequence[int]) -> Tensor:
        return self.kernels.upload([np.array(numbers, np.int64)])[0]
