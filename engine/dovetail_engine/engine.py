"""The step loop: schedule, run, pick, emit."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dovetail_engine.decoding.plan import Pick
from dovetail_engine.decoding.rulebook import Rulebook
from dovetail_engine.decoding.tail import Tail
from dovetail_engine.errors import OUT_OF_DEVICE_MEMORY
from dovetail_engine.metrics import EngineMetrics
from dovetail_engine.model.runner import Chunk, ModelRunner
from dovetail_engine.options import EngineOptions
from dovetail_engine.request import SAMPLING_DEFAULTS, Output, Request
from dovetail_engine.scheduling.capacity import Capacity
from dovetail_engine.scheduling.scheduler import Scheduler, Slice
from dovetail_engine.scheduling.sequence import Sequence
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.trace import Trace


class Engine:
    """Not thread-safe, but for `prepare`: one thread adds, aborts and steps."""

    def __init__(
        self,
        runner: ModelRunner,
        tail: Tail,
        capacity: Capacity,
        vocabulary: Vocabulary,
        sampling_defaults: Mapping[str, Any],
        options: EngineOptions,
        metrics: EngineMetrics,
    ) -> None:
        self.runner, self.tail = runner, tail
        self._rulebook = Rulebook(vocabulary, options)
        self._prefix_cache = options.prefix_cache
        self.capacity, self.vocabulary, self.metrics = capacity, vocabulary, metrics
        self.scheduler = scheduler = Scheduler(
            capacity, options.prefix_cache, metrics.preemptions.inc
        )
        self._defaults = SAMPLING_DEFAULTS | dict(sampling_defaults)
        self._trace = Trace(options.trace_file) if options.trace_file else None
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.kv_usage.set_function(lambda: scheduler.pool.usage)

    @property
    def load(self) -> int:
        """Sequences running or waiting."""
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def prepare(self, request: Request) -> tuple[Sequence, list[Output]]:
        """Check a request and fold its events, giving the outputs that its client has not had."""
        request.check(self.vocabulary.size, self.capacity.max_model_len)
        self.tail.plugins.check(request.params)
        unset = {k: v for k, v in self._defaults.items() if getattr(request.params, k) is None}
        request = replace(request, params=replace(request.params, **unset))
        sequence = Sequence(request, self._rulebook, self.capacity.max_model_len)
        if sequence.prompt_scores is not None:
            return sequence, []  # Its first output needs the prompt's scores, which no event holds.
        if sequence.max_tokens == 0:
            return sequence, [sequence.end_without_token("length")]
        outputs = [sequence.advance(event) for event in request.events if not sequence.finished]
        return sequence, outputs[request.delivered :]

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.scheduler.waiting.extend(s for s in sequences if not s.finished)

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[Output]:
        slices, outputs = self.scheduler.schedule(), None
        try:
            outputs = self._run(slices) if slices else []
            return outputs
        except torch.OutOfMemoryError:
            return [s.end_without_token("error", OUT_OF_DEVICE_MEMORY) for s, _, _ in slices]
        finally:
            self.scheduler.complete(slices, succeeded=outputs is not None)

    def _run(self, slices: list[Slice]) -> list[Output]:
        self._note_starts(slices)
        kernels = self.tail.kernels
        started = kernels.mark()
        hidden = self.runner.forward([Chunk(s.tokens[a:b], a, s.pages) for s, a, b in slices])
        forwarded = kernels.mark()

        # A sequence that has caught up draws its next token from its last row.
        outputs, ready, rows, row = [], [], [], 0
        for sequence, start, stop in slices:
            if sequence.prompt_scores is not None:
                self._score_prompt(sequence, hidden[row : row + stop - start], start)
            row += stop - start
            if stop == len(sequence.tokens) and sequence.max_tokens == 0:
                outputs.append(self._note_end(sequence, sequence.end_without_token("length")))
            elif stop == len(sequence.tokens):
                ready.append(sequence)
                rows.append(row - 1)
        self._fill_masks(ready)
        picks = self.tail.pick(hidden, rows, ready)

        seconds = kernels.seconds(started, forwarded)
        self.metrics.forward.observe(seconds)
        if self._trace:
            self._trace.write(ready, picks, seconds, self.tail.timings)
        emitted = (self._emit(s, pick) for s, pick in zip(ready, picks, strict=True) if pick)
        return [*outputs, *emitted]

    def _fill_masks(self, sequences: list[Sequence]) -> None:
        """On a GPU this overlaps the forward pass, which has only been queued."""
        rules = [s.grammar for s in sequences if s.grammar and s.grammar.wants_mask]
        if rules:
            masks = self._rulebook.grammars.masks([rule.matcher for rule in rules])
            for rule, mask in zip(rules, masks, strict=True):
                rule.mask = mask

    def _score_prompt(self, sequence: Sequence, hidden: Tensor, start: int) -> None:
        """Score the prompt tokens that follow these rows, but for any scored before preemption."""
        scores, wanted = sequence.prompt_scores, sequence.params.prompt_logprobs
        assert scores is not None and wanted is not None
        targets = sequence.request.prompt[len(scores) + 1 : start + len(hidden) + 1]
        scores += self.tail.score(hidden[len(scores) - start :][: len(targets)], targets, wanted)

    def _emit(self, sequence: Sequence, pick: Pick) -> Output:
        if pick.event is None:
            return sequence.end_without_token("error", pick.error)
        now = time.monotonic()
        self.metrics.generation_tokens.inc()
        if sequence.last_token_at is None:
            self.metrics.first_token.observe(now - sequence.arrived_at)
        else:
            self.metrics.inter_token.observe(now - sequence.last_token_at)
        sequence.last_token_at = now
        return self._note_end(sequence, sequence.advance(pick.event))

    def _note_starts(self, slices: list[Slice]) -> None:
        for sequence, _, _ in slices:
            if not sequence.started:
                sequence.started = True
                self.metrics.queue_time.observe(time.monotonic() - sequence.arrived_at)
                self.metrics.prompt_tokens.inc(len(sequence.request.prompt))
                self.metrics.prefix_queries.inc(len(sequence.request.prompt) * self._prefix_cache)
                self.metrics.prefix_hits.inc(sequence.cached_tokens)

    def _note_end(self, sequence: Sequence, output: Output) -> Output:
        if output.finish_reason:
            self.metrics.end_to_end.observe(time.monotonic() - sequence.arrived_at)
            self.metrics.success["length" if output.finish_reason == "length" else "stop"].inc()
            self.metrics.reasoning_tokens.inc(output.reasoning_tokens)
            if output.thinking_closed_by:
                self.metrics.thinking_closed[output.thinking_closed_by].inc()
        return output
