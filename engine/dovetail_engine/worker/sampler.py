"""The decode tail: from a step's final states to tokens, by the path that each row needs.

The head is one product for all rows, whatever their settings, so no row changes how another's
logits are summed. Each row then pays for its own edits, filters and figures.
"""

import operator
import time
from array import array
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dovetail_engine.cache.capacity import Capacity
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent, pack_ids
from dovetail_engine.protocol.sampling import PenaltySettings, SampledToken, SamplingMetadata
from dovetail_engine.protocol.step import (
    NO_TOKEN,
    ModelOutput,
    PromptLogprobsRequest,
    SamplingInput,
)
from dovetail_engine.protocol.timings import SampleTiming
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.sampling import drawing
from dovetail_engine.sampling.drawing import SamplingBatch
from dovetail_engine.sampling.host.paths import HostPaths, SamplerPool
from dovetail_engine.sampling.host.sampler import warm_up_metadata
from dovetail_engine.sampling.host.staging import StagingBuffer
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.head import PlainDraws
from dovetail_engine.worker.slots import RequestSlots, TokenCounts
from dovetail_engine.worker.split_head import new_head
from dovetail_engine.worker.step_tail import StepDraws
from dovetail_engine.worker.suppression import Suppression
from dovetail_kernels.interface import Kernels

Pending = Callable[[], ModelOutput]
"""Waits for draws that have been started. It must be called before the next ones are."""

_NO_METADATA = SamplingBatch.of([])


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        model: CausalLM,
        vocabulary: Vocabulary,
        capacity: Capacity,
        options: EngineOptions,
        pool: SamplerPool | None,
        ranks: RankGroup | None = None,
    ) -> None:
        self.kernels = kernels
        self.vocab_size = vocab_size = vocabulary.size
        self.timings: dict[str, SampleTiming] = {}
        """Those of the last step, by path."""
        self.cancelled: set[str] = set()
        """Requests whose rows need no more host work. Any thread may add to it."""
        rows = capacity.max_sampled_rows
        self.host = HostPaths(kernels, StagingBuffer(rows, vocab_size), options, pool)
        self._counts = TokenCounts(kernels, capacity, vocab_size)
        self._head = new_head(kernels, model, vocab_size, rows, ranks)
        self.logits = self._head.logits
        self._suppression = Suppression(kernels, vocabulary.bans.always, rows)
        self._plain = PlainDraws(kernels, self._head, self._suppression)
        allowed = self._suppression.allowed(vocab_size)
        self.plain_head = None if options.all_on_host else self._head.for_steps(allowed)
        """With this, a step of plain rows can draw them by itself."""
        self._no_logits = torch.empty(0, vocab_size)
        self._kept: tuple[list[int], Tensor] | None = None
        """Once a step is drawn from again: its open rows, and their logits."""

    def warm_up(self, hidden: Tensor) -> None:
        """Run every kernel, on one of these rows and on as many as a batch can have."""
        metadata = warm_up_metadata(self.vocab_size)
        metadata.penalties = PenaltySettings()
        for rows in (1, min(len(hidden), self._head.max_rows)):
            batch = SamplingBatch.of([metadata] * rows)
            no_slots = np.full(rows, -1)
            batch = batch._replace(penalties=self._counts.penalties(no_slots, batch.settings))
            drawn = drawing.draw(self.kernels, self.logits(hidden[:rows]), None, batch)
            self.kernels.runtime.download(drawn)
        greedy = SamplingMetadata(temperature=0.0, top_p=1.0, min_p=0.0, top_k=0, seed=0, counter=0)
        self.logits(hidden[:1], SamplingBatch.of([greedy]))
        self.host.inline.warm_up()

    def sample(
        self, hidden: Tensor, inputs: SamplingInput, slots: RequestSlots, draws: StepDraws | None
    ) -> Pending:
        """Score the prompt tokens and start the draws that a step asks for, or take its `draws`."""
        self.timings = {}
        self._kept = None
        scores = [self._score(hidden, request) for request in inputs.prompt_logprobs]
        if draws and (places := draws.places_of(inputs)) is not None:
            pending = self._take(draws.tokens, places)
        else:
            pending = self._draw(hidden, inputs, slots)

        def finish() -> ModelOutput:
            output = pending()
            output.prompt_logprobs = scores
            self.cancelled.clear()
            return output

        return finish

    def resample(
        self, hidden: Tensor, inputs: SamplingInput, slots: RequestSlots, open_rows: list[int]
    ) -> Pending:
        """Draw more from the same step. The head is read once, for all rows that may be asked for.

        The time is added to the step's `timings`.
        """
        if self._kept is None:
            runtime = self.kernels.runtime
            started = runtime.mark()
            self._kept = open_rows, self.logits(self._select(hidden, np.array(open_rows)))
            self._record("device", SampleTiming(runtime.seconds(started, runtime.mark())))
        return self._draw(hidden, inputs, slots)

    def _score(self, hidden: Tensor, request: PromptLogprobsRequest) -> list[TokenEvent]:
        """Describe the given next token of each row, a slice of rows at a time."""
        hidden = hidden[request.row :]
        targets = request.targets
        alternatives = request.alternatives
        events = []
        for start in range(0, len(targets), self._head.max_rows):
            tokens = targets[start : start + self._head.max_rows]
            raw = self.logits(hidden[start : start + len(tokens)])
            described = drawing.describe(self.kernels, raw, self._upload(tokens), alternatives)
            figures = self.kernels.runtime.download(described)
            events += [
                drawing.described_event(figures, row, token, alternatives)
                for row, token in enumerate(tokens)
            ]
        return events

    def _take(self, tokens: Tensor, places: np.ndarray) -> Pending:
        """These tokens are already in their slots, and their time is part of the forward pass."""
        output = ModelOutput(array("i", [NO_TOKEN]) * len(places), sample_timings=self.timings)
        download = self.kernels.runtime.start_download([tokens])
        copied = self.kernels.runtime.mark()

        def finish() -> ModelOutput:
            self.kernels.runtime.seconds(copied, copied)  # Waiting for the step is not copying.
            draws = np.arange(len(places))
            self._read_back(lambda: [download()[0][places]], _NO_METADATA, draws, output)
            return output

        return finish

    def _draw(self, hidden: Tensor, inputs: SamplingInput, slots: RequestSlots) -> Pending:
        output = ModelOutput(array("i", [NO_TOKEN]) * len(inputs.rows), sample_timings=self.timings)
        self._counts.update(inputs)
        on_device, on_host = self._route(inputs, output)
        kept_in = inputs.cells or inputs.slots
        if inputs.keep_tokens and output.sampled:
            forced = {kept_in[d]: s.event.token for d, s in output.sampled.items() if s.event}
            slots.keep_tokens(np.array([*forced]), self._upload([*forced.values()]))
        # Draws are put in the order of their paths, so each path's logits are one block.
        host_draws = [draw for draws in on_host.values() for draw in draws]
        order = np.append(on_device, host_draws) if host_draws else on_device
        if not len(order):
            return lambda: output
        kernels = self.kernels
        started = self.kernels.runtime.mark()
        batch = self._batch(inputs, slots, on_device)
        drawn, for_host = self._draw_on_device(hidden, np.asarray(inputs.rows)[order], batch)
        if drawn and inputs.keep_tokens:
            slots.keep_tokens(np.asarray(kept_in)[on_device], drawn[0])
        ended = kernels.runtime.mark()
        download = kernels.runtime.start_download(drawn) if drawn else None
        finish_host = self._start_on_host(for_host, inputs, on_host, output)

        def finish() -> ModelOutput:
            # The head has run on the device, even if no row is drawn there.
            self._record("device", SampleTiming(kernels.runtime.seconds(started, ended)))
            if download:
                self._read_back(download, batch, on_device, output)
            finish_host()
            return output

        return finish

    def _draw_on_device(
        self, hidden: Tensor, rows: np.ndarray, batch: SamplingBatch
    ) -> tuple[list[Tensor], Tensor]:
        """Draw `batch` from the first of the rows, and return the others' logits as well."""
        count = len(batch.settings)
        if self._kept:
            kept_rows, kept = self._kept
            logits = drawing.copy_rows(self.kernels, kept, [kept_rows.index(row) for row in rows])
        elif count == len(rows) and self._plain.takes(batch) and _are_adjacent(rows):
            return self._plain.draw(hidden, int(rows[0]), batch), self._no_logits
        else:
            logits = self.logits(self._select(hidden, rows), batch if count == len(rows) else None)
        drawn = drawing.draw(self.kernels, logits[:count], None, batch) if count else []
        return drawn, logits[count:]

    def _route(
        self, inputs: SamplingInput, output: ModelOutput
    ) -> tuple[np.ndarray, dict[str, list[int]]]:
        """The draws for the device and for each host path. Those that need no logits end here."""
        live = {}
        for draw, row in inputs.metadata.items():
            if row.error:
                output.sampled[draw] = SampledToken(None, row.error)
            elif row.forced is not None and row.logprobs is None and not row.dump:
                token = int(row.forced)
                mask = pack_ids([token]) if row.sampling_mask else None
                event = TokenEvent(token, forced=True, sampling_mask=mask)
                output.sampled[draw] = SampledToken(event, origin="forced")
            elif row.request_id not in self.cancelled:
                live[draw] = row
        on_host = self.host.choose(live)
        draws = np.arange(len(inputs.rows))
        elsewhere = (inputs.metadata.keys() - live).union(*on_host.values())
        return np.delete(draws, [*elsewhere]) if elsewhere else draws, on_host

    def _batch(
        self, inputs: SamplingInput, slots: RequestSlots, draws: np.ndarray
    ) -> SamplingBatch:
        settings = slots.settings(inputs).take(draws)
        known = inputs.metadata
        metadata = {}
        if known:
            rows = np.isin(draws, [*known]).nonzero()[0]
            metadata = dict(zip(rows.tolist(), map(known.__getitem__, draws[rows]), strict=True))
        penalties = self._counts.penalties(np.asarray(inputs.slots)[draws], settings)
        return SamplingBatch(settings, metadata, penalties, self._suppression.changes(len(draws)))

    def _read_back(
        self,
        download: Callable[[], list[np.ndarray]],
        batch: SamplingBatch,
        draws: np.ndarray,
        output: ModelOutput,
    ) -> None:
        started = time.perf_counter()
        arrays = download()
        copied = sum(each.nbytes for each in arrays)
        seconds = time.perf_counter() - started
        self._record(
            "device", SampleTiming(copy_seconds=seconds, copy_bytes=copied, sampled_rows=len(draws))
        )
        np.asarray(output.tokens)[draws] = arrays[0]
        for row, sampled in drawing.sampled_tokens(arrays, batch, "device").items():
            draw = int(draws[row])
            output.tokens[draw] = NO_TOKEN
            output.sampled[draw] = sampled

    def _start_on_host(
        self,
        logits: Tensor,
        inputs: SamplingInput,
        paths: dict[str, list[int]],
        output: ModelOutput,
    ) -> Callable[[], None]:
        started = {}
        first = 0
        for path, draws in paths.items():
            if rows := [inputs.metadata[draw] for draw in draws]:
                for row in rows:
                    row.ban(self._suppression.tokens)
                block = logits[first : first + len(rows)]
                started[path] = self.host.start(path, block, first, rows)
                first = first + len(rows)

        def finish() -> None:
            for path, pending in started.items():
                sampled, timing = pending(self.cancelled)
                output.sampled |= {paths[path][row]: result for row, result in sampled.items()}
                self._record(path, timing)

        return finish

    def _record(self, path: str, timing: SampleTiming) -> None:
        before = self.timings.get(path)
        self.timings[path] = SampleTiming(*map(operator.add, before, timing)) if before else timing

    def _select(self, rows: Tensor, places: np.ndarray) -> Tensor:
        if _are_adjacent(places):
            return rows[int(places[0]) : int(places[-1]) + 1]
        return rows.index_select(0, self._upload(places))

    def _upload(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        return self.kernels.runtime.upload([np.array(numbers, np.int64)])[0]


def _are_adjacent(places: np.ndarray) -> bool:
    return len(places) == 1 or bool((places[1:] - places[:-1] == 1).all())
